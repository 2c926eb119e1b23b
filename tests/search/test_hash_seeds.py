"""Every search makes one run in which each rank has a hash seed of its own."""

import os
from dataclasses import replace

import pytest

import faultlab
from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.findings import Judgement, Untested
from faultlab.harness.processes import process_tree
from faultlab.report.terminal.flakes import describe_failure
from faultlab.runner.case import Case
from faultlab.scenario import Scenario, load
from faultlab.search import hash_seeds
from faultlab.search.repeat import Tally
from tests.flakes.scripted import searched
from tests.history.builder import Story
from tests.search.scripted import Script
from tests.search.searching import hunted, swept

SET_ORDER = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
metrics = {f"metric {size}": torch.ones(size) for size in range(1, 30)}
for name in set(metrics):
    dist.all_reduce(metrics[name])
dist.destroy_process_group()
"""


class SeedScript(Script):
    """A launch fails at once if `fails(scenario)` is true."""

    def __init__(self, monkeypatch, fails):
        super().__init__(monkeypatch)
        self._fails = fails

    def _launch(self, scenario, number, fired, has_bug):
        if not self._fails(scenario):
            return super()._launch(scenario, number, fired, has_bug)
        story = Story(scenario.ranks, number=number)
        story.crash(0, "KeyError", "'loss'", line=5)
        return story.launch()

    @property
    def cold_runs(self):
        return [made for made in self.scenarios if made.start_method == "cold"]


def with_own_seeds(scenario):
    return scenario.start_method == "cold" and not hash_seeds.is_fixed(scenario)


def failures(search):
    return [bug for bug in search.bugs if bug.is_failure]


def audited(case, only=("clean",)):
    audit = Audit(AuditedJob(case.scenario, out=case.out, seed=0), only=only)
    audit.run()
    return audit


def repeated(case):
    tally = Tally(case, 3)
    tally.run()
    return tally


SEARCHES = {
    "audit": audited,
    "audit of another question": lambda case: audited(case, ["crash"]),
    "sweep": lambda case: swept(case, "kill", "barrier", confirm=True),
    "hunt": lambda case: hunted(case, "kill", "barrier", runs=1, confirm=True),
    "repeat": repeated,
}
each_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


@pytest.fixture(autouse=True)
def _no_fixed_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")


@pytest.fixture
def case_with(tmp_path):
    (tmp_path / "job.py").write_text(SET_ORDER)
    return lambda **keys: Case(Scenario(run=[str(tmp_path / "job.py")], **keys), out=tmp_path / "out")


@each_search
def test_a_sound_job_costs_one_cold_run(monkeypatch, case_with, search):
    script = SeedScript(monkeypatch, lambda _: False)
    assert (search(case_with()).outcome, len(script.cold_runs)) == ("pass", 1)


@each_search
def test_a_failure_that_depends_on_the_seeds_says_so(monkeypatch, case_with, search):
    SeedScript(monkeypatch, with_own_seeds)
    result = search(case_with())
    (bug,) = failures(result)
    assert (result.outcome, bug.symptom.hint) == ("fail", hash_seeds.SORT_THE_SET)
    assert "it passed with PYTHONHASHSEED=0" in bug.symptom.message
    if search is not repeated:
        (reproducer,) = load(bug.reproducer)
        assert (with_own_seeds(reproducer), reproducer.repeat) == (True, 5)


def test_the_seeds_are_not_blamed_if_one_seed_fails_too(monkeypatch, case_with):
    SeedScript(monkeypatch, lambda scenario: scenario.start_method == "cold")
    (bug,) = failures(audited(case_with()))
    assert bug.symptom.message.endswith(hash_seeds.ONLY_COLD)


@each_search
@pytest.mark.parametrize("keys", [{"env": {"PYTHONHASHSEED": "7"}}, {"start_method": "warm"}], ids=str)
def test_a_seed_or_a_start_method_that_the_user_chose_is_respected(monkeypatch, case_with, search, keys):
    script = SeedScript(monkeypatch, with_own_seeds)
    assert (search(case_with(**keys)).outcome, script.cold_runs) == ("pass", [])


@each_search
def test_no_pass_rests_on_a_cold_run_that_proved_nothing(monkeypatch, case_with, search):
    Script(monkeypatch)
    scripted, slow = Case.run, Untested("real-time-limit", "it was slow")

    def run(case, seed, *, variant, **options):
        made = scripted(case, seed, variant=variant, **options)
        invalid = {"verdict": "invalid", "reasons": (slow.message,)}
        unproved = replace(made, judgement=Judgement("invalid", untested=(slow,)), **invalid)
        return unproved if variant.start_method == "cold" else made

    monkeypatch.setattr(Case, "run", run)
    assert search(case_with()).outcome == "invalid"


def test_the_cold_run_is_compared_with_no_warm_one():
    expect = {"same_as_baseline": ["loss"], "complete_on_success": True, "finite": True}
    scenario = Scenario(run="job.py", expect=expect, then=[{"expect": {"resumes": True}}])
    first, second = (launch.expect for launch in hash_seeds.with_own_seeds(scenario).launches())
    assert (first.finite, first.same_as_baseline) == (True, ())
    assert (first.compares_final_state, second.compares_final_state) == (False, False)


def test_an_existing_test_that_passes_only_on_forks_fails(tmp_path):
    search = searched(tmp_path, lambda _, mode, __: not mode.warm)
    assert (search.verdict, "whatever the hash seeds" in describe_failure(search)[1]) == ("failing", True)


def test_an_existing_test_that_is_sound_gets_four_cold_runs(tmp_path):
    modes = []
    search = searched(tmp_path, lambda _, mode, __: modes.append(mode.warm))
    assert (search.verdict, modes.count(False), search.planner.progress.is_whole) == ("searched", 4, True)


@pytest.mark.slow
def test_collectives_in_the_order_of_a_set_fail_a_sweep_and_its_reproducer(case_with, tmp_path):
    (bug,) = swept(case_with(), "kill", "exit").bugs
    assert (bug.symptom.findings[0].check, bug.symptom.hint) == ("mismatch", hash_seeds.SORT_THE_SET)
    (reproducer,) = load(bug.reproducer)
    assert Case(reproducer, out=tmp_path / "again").run().verdict == "fail"


def report_hash():
    return {"hash": hash("loss"), "seed": os.environ.get("PYTHONHASHSEED")}


@pytest.mark.slow
def test_the_warm_parents_of_concurrent_runs_share_a_seed_that_the_program_does_not_see(tmp_path):
    first = faultlab.run(report_hash, ranks=1, out=tmp_path).ranks[0].values["result"]
    with process_tree.borrowed():
        second = faultlab.run(report_hash, ranks=1, out=tmp_path).ranks[0].values["result"]
    assert (first, first["seed"]) == (second, None)
