import itertools

import pytest

from faultlab.report.searches import describe_search, publish_search
from faultlab.runner.case import Case
from faultlab.scenario import load
from faultlab.search.arrivals import Scope
from faultlab.search.sweep import sweep as sweep_of
from tests.search.searching import case_of, cells, run_folders, swept


@pytest.fixture
def state(tmp_path):
    """The keys that let a program keep files from one run of a search to the next."""
    (folder := tmp_path / "state").mkdir()
    return {"env": {"STATE": str(folder)}, "sandbox": {"write": [str(folder)]}}


def test_it_finds_the_point_maps_it_and_prunes_the_rest(tmp_path):
    sweep = swept(case_of("bad_handler", tmp_path, name="<b>x"), "kill", "barrier")
    publish_search(sweep)
    assert {(cell.point, cell.rank): cell.failure for cell in cells(sweep) if "before" in cell.point} == {
        ("before barrier #1", "0"): 1,
        ("before barrier #1", "1"): 1,
    }
    (failure,) = sweep.bugs
    assert run_folders(sweep.folder) == [sweep.job.fault_free.dir, failure.run.dir]
    assert "before barrier #1  programs.py:" in describe_search(sweep).plain
    page = (sweep.folder / "map.html").read_text()
    assert "&lt;b&gt;x" in page
    assert f'href="./b-x/{failure.run.dir.name}/report.html"' in page
    replayed = Case(load(failure.reproducer)[0], out=tmp_path).run()
    assert replayed.findings[0].signature == failure.symptom.signature


def test_dying_of_a_communication_error_is_no_failure_even_with_values_to_show(tmp_path):
    expect = {"values": {"result": {"equals": 2}}, "ranks": {"all": {"exit": 0}}}
    sweep = swept(case_of("reduce", tmp_path, expect=expect), "kill", "all_reduce")
    assert (sweep.outcome, sweep.counts) == ("pass", {"pass": 4})


def test_what_is_asked_of_survivors_is_held_to(tmp_path):
    sweep = swept(case_of("reduce", tmp_path, expect={"ranks": {"survivors": {"exit": 0}}}), "kill", "start")
    assert sweep.counts == {"fail": 2}


def test_a_hang_ends_by_the_timeout_that_the_scenario_has(tmp_path):
    sweep = swept(case_of("reduce", tmp_path), "hang", "start", share=(0, 2))
    assert (sweep.counts, sweep.notes()) == ({"pass": 1}, [])


def test_a_timeout_does_not_hide_a_missed_deadline(tmp_path):
    case = case_of("reduce", tmp_path, expect={"unblocked_within": "1.2s"}, time_limit=12)
    sweep = swept(case, "hang", "start", share=(0, 2))
    assert [failure.symptom.findings[0].check for failure in sweep.bugs] == ["unblock"]


def test_a_step_that_is_slower_than_in_the_fault_free_run_is_no_failure(tmp_path, state):
    sweep = swept(case_of("slow_but_once", tmp_path, **state), "kill", "barrier", share=(0, 4))
    assert sweep.counts == {"pass": 1}


def test_faults_that_never_fire_prove_nothing(tmp_path, state):
    sweep = swept(case_of("shorter_after_the_first_run", tmp_path, **state), "kill", "barrier", share=(0, 2))
    assert (sweep.outcome, sweep.counts, sweep.bugs) == ("invalid", {"invalid": 2}, [])
    assert "never fired" in describe_search(sweep).plain


def test_no_reachable_point_is_said_at_once(tmp_path):
    sweep = swept(case_of("healthy", tmp_path), "kill", "send")
    assert (sweep.outcome, sweep.counts.total()) == ("invalid", 0)
    assert "reaches no point at send" in sweep.untested()[0].message


def test_a_failing_fault_free_run_stops_it(tmp_path):
    sweep = swept(case_of("broken", tmp_path), "kill", confirm=True)
    assert (sweep.outcome, sweep.counts.total()) == ("fail", 0)
    assert "the fault-free run did not pass" in describe_search(sweep).plain


def test_it_reaches_callables_that_it_is_told_of(tmp_path):
    sweep = swept(case_of("reduce", tmp_path), "raise", "call:torch.ones", share=(0, 4))
    assert [(cell.point, cell.outcome) for cell in cells(sweep)] == [("before call:torch.ones #1", "pass")]


def test_shares_make_up_the_whole(tmp_path):
    case = case_of("reduce", tmp_path)
    joined = [cell for i in range(3) for cell in cells(swept(case, "kill", "all_reduce", share=(i, 3)))]
    assert sorted(cell.order for cell in joined) == [0, 1, 2, 3]


def test_a_run_that_breaks_the_harness_loses_no_other(tmp_path, monkeypatch):
    record, numbers = Case._record, itertools.count()

    def break_the_second(*args, **keys):
        if next(numbers) == 1:
            raise RuntimeError("a bug of faultlab's")
        record(*args, **keys)

    monkeypatch.setattr(Case, "_record", break_the_second)
    sweep = swept(case_of("always_bad_handler", tmp_path), "kill", "start")
    assert (sweep.outcome, sweep.counts, len(sweep.bugs)) == ("error", {"error": 1, "fail": 1}, 1)


def test_an_interruption_keeps_what_was_found(tmp_path):
    def interrupt_once_found(*_):
        if sweep.bugs:
            raise KeyboardInterrupt

    sweep = sweep_of(case_of("always_bad_handler", tmp_path), Scope(("kill",)), seed=1)
    sweep.on_progress = interrupt_once_found
    with pytest.raises(KeyboardInterrupt):
        sweep.run()
    assert "interrupted" in describe_search(sweep).plain
    assert [len(load(failure.reproducer)[0].faults) for failure in sweep.bugs] == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "do", ["partition", "reset", "latency", "throttle", "timeout", "freeze", "exit", "signal"]
)
def test_no_action_raises_an_alarm_in_a_healthy_program(tmp_path, do):
    sweep = swept(case_of("healthy", tmp_path), do, "all_reduce", share=(0, 9))
    assert set(sweep.counts) == {"pass"}, describe_search(sweep).plain


def test_one_named_point_that_is_never_reached_makes_it_invalid(tmp_path):
    sweep = swept(case_of("reduce", tmp_path), "kill", "all_reduce,send")
    assert (sweep.outcome, sweep.counts) == ("invalid", {"pass": 4})
    assert "no fault could be injected at send;" in describe_search(sweep).plain


@pytest.mark.slow
def test_points_that_later_runs_do_not_get_to_make_it_invalid(tmp_path, state):
    case = case_of("shorter_after_the_first_run", tmp_path, **state)
    sweep = swept(case, "kill", "start,barrier")
    assert (sweep.outcome, sweep.counts) == ("invalid", {"pass": 2, "invalid": 4})
    assert "such as barrier #1 on rank" in describe_search(sweep).plain


def test_what_is_asked_of_all_ranks_holds_where_the_victim_survived(tmp_path):
    case = case_of("swallows_errors", tmp_path, expect={"ranks": {"all": {"exit": 0, "output": "done"}}})
    sweep = swept(case, "raise", "point:work,point:unguarded")
    assert {cell.point: cell.outcome for cell in cells(sweep)} == {
        "before point:work #1": "fail",
        "before point:unguarded #1": "pass",
    }
    (failure,) = sweep.bugs
    assert Case(load(failure.reproducer)[0], out=tmp_path).run().verdict == "fail"


def test_neither_baselines_nor_passing_runs_keep_their_files(tmp_path):
    case = case_of("saves", tmp_path, expect={"same_as_baseline": ["result"]})
    assert swept(case, "delay", "start").outcome == "pass"
    assert list(tmp_path.rglob("state-*")) == []
    run = case.run()
    assert {path.parent for path in tmp_path.rglob("state-*")} == {run.dir / "work"}
