"""A search gives the verdict of the program's own timeouts, on either clock."""

import pytest

from faultlab.report.searches import describe_search
from faultlab.runner import machine
from faultlab.runner.case import Case
from faultlab.scenario import Scenario, load
from tests.search.searching import case_of, swept

SUBGROUP = """
from datetime import timedelta
import torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=timedelta(seconds=5))
dist.all_reduce(torch.ones(1), group=dist.new_group({}))
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True, params=["virtual clock", pytest.param("real clock", marks=pytest.mark.slow)])
def _either_clock(request, monkeypatch):
    if request.param == "real clock":
        monkeypatch.setattr(machine, "no_virtual_clock", lambda: "there is no library")


def script(folder, text, **keys):
    (folder / "job.py").write_text(text)
    return Case(Scenario(run=str(folder / "job.py"), **keys), out=folder / "out")


def checks_of(sweep):
    return [failure.symptom.findings[0].check for failure in sweep.bugs]


def replayed(sweep):
    (failure,) = sweep.bugs
    return Case(load(failure.reproducer)[0], out=sweep.folder).run()


def test_a_wait_with_the_default_timeout_is_a_hang_and_the_reproducer_shows_it(tmp_path):
    sweep = swept(script(tmp_path, SUBGROUP.format("")), "hang", "all_reduce", share=(0, 4))
    assert checks_of(sweep) == ["hang"]
    assert "beyond the time limit" in describe_search(sweep).plain
    run = replayed(sweep)
    assert (run.scenario.comm_timeout, run.findings[0].check) == (None, "hang")


@pytest.mark.parametrize(
    ("arguments", "keys"), [("timeout=timedelta(seconds=20)", {}), ("", {"comm_timeout": 2})]
)
def test_a_timeout_within_the_time_limit_passes(tmp_path, arguments, keys):
    sweep = swept(script(tmp_path, SUBGROUP.format(arguments), **keys), "hang", "all_reduce", share=(0, 4))
    assert sweep.counts == {"pass": 1}


@pytest.mark.slow
def test_a_timeout_beyond_the_time_limit_is_a_hang_as_in_a_plain_run(tmp_path):
    sweep = swept(case_of("reduce", tmp_path, comm_timeout=100), "hang", "start", share=(0, 2))
    assert checks_of(sweep) == ["hang"]


@pytest.mark.slow
def test_an_operation_that_is_polled_is_judged_by_its_own_timeout_too(tmp_path):
    sweep = swept(case_of("polls", tmp_path, time_limit=6), "hang", "start", share=(0, 2))
    assert checks_of(sweep) == ["hang"]


@pytest.mark.slow
def test_a_watchdog_gets_its_turn_before_the_timeout(tmp_path):
    sweep = swept(case_of("broken_watchdog", tmp_path), "hang", "start", share=(0, 2))
    assert checks_of(sweep) == ["cleanup"]
    assert replayed(sweep).findings[0].check == "cleanup"
