"""The engine's phases, on scripted runs: planning, budgets, grouping, shrinking and confirming."""

from dataclasses import replace

import pytest

from faultlab.findings import Untested
from faultlab.runner.case import Case
from faultlab.scenario import Fault, Scenario, load
from faultlab.search import scenario_search
from faultlab.search.arrivals import scope_of
from faultlab.search.engine import Budget, Planner, Search
from faultlab.search.examples import Examples
from faultlab.search.expectations import Expectations
from faultlab.search.experiments import Experiment, LaunchPlan, Priority
from faultlab.search.hunt import hunt
from faultlab.search.job import FixedPorts, Job
from tests.search.scripted import Script, at_barrier, scenario
from tests.search.searching import cells, hunted, swept

KILL = Fault(do="kill", rank=1, at="barrier")


@pytest.fixture
def case(tmp_path):
    (tmp_path / "job.py").touch()
    return Case(scenario(ranks=4).replace(run=[str(tmp_path / "job.py")]), out=tmp_path / "out")


def test_runs_with_one_signature_are_one_bug_which_is_confirmed_warm_and_cold(monkeypatch, case):
    script = Script(monkeypatch, at_barrier)
    search = swept(case, "kill", "collective", confirm=True, jobs=2)
    (bug,) = search.bugs
    assert {cell.point for cell in cells(search) if cell.failure} == {"before barrier #1", "after barrier #1"}
    assert (bug.seen, bug.rate.failures, bug.rate.runs, bug.cold) == (search.counts["fail"], 10, 10, True)
    assert [made.start_method for made in script.scenarios].count("cold") == 1
    (reproducer,) = load(bug.reproducer)
    assert (reproducer.faults, reproducer.repeat) == (bug.experiment.faults, 1)
    assert [path.name for path in search.folder.iterdir() if path.is_dir()] == [
        path.name for path in search.folder.iterdir() if path in (search.job.fault_free.dir, bug.run.dir)
    ]


def test_a_sound_program_passes_and_nothing_is_confirmed(monkeypatch, case):
    Script(monkeypatch)
    search = swept(case, "kill", "collective", confirm=True)
    assert (search.outcome, search.runs) == ("pass", 1 + search.counts["pass"])


def test_an_unreliable_reproducer_repeats(monkeypatch, case):
    Script(monkeypatch, lambda faults, _, number: at_barrier(faults) and number % 2)
    (bug,) = swept(case, "kill", "barrier", confirm=True).bugs
    assert 1 < bug.rate.failures < bug.rate.runs
    assert load(bug.reproducer)[0].repeat == 10


def test_a_bug_that_only_warm_starts_show_is_replayed_warm(monkeypatch, case):
    Script(monkeypatch, lambda _, made, __: made.start_method == "warm")
    (bug,) = swept(case, "kill", "barrier", confirm=True).bugs
    assert (bug.cold, "start_method: warm" in bug.reproducer.read_text()) == (False, True)


@pytest.mark.parametrize("period", [1, 2], ids=["always", "every other run"])
def test_a_hunt_shrinks_faults_ranks_and_points_and_stores_the_result(monkeypatch, case, period):
    Script(monkeypatch, lambda _, __, number: number % period == 0)
    delay = Fault(do="delay", rank=0, at="all_reduce", duration=0.01)
    examples = Examples(case.out, "job")
    examples.save(Experiment.of(delay, Fault(do="kill", rank=3, at="all_reduce", nth=4, when="after")))
    (bug,) = hunted(case, "kill,delay", "collective", runs=1, confirm=True).bugs
    smallest = LaunchPlan((Fault(do="kill", rank=1, at="all_reduce"),), ranks=2)
    assert bug.experiment.launches == (smallest,)
    assert [stored.launches for stored in examples.load()] == [(smallest,)]
    assert load(bug.reproducer)[0].ranks == 2


def test_shrinking_keeps_a_fault_that_the_bug_needs(monkeypatch, case):
    Script(monkeypatch, lambda faults, *_: len(faults) == 2)
    delay = Fault(do="delay", rank=0, at="all_reduce", duration=0.01)
    Examples(case.out, "job").save(Experiment.of(delay, KILL))
    (bug,) = hunted(case, "kill,delay", "collective", runs=1, confirm=True).bugs
    assert [fault.do for fault in bug.experiment.faults] == ["delay", "kill"]


def test_ctrl_c_while_shrinking_leaves_a_bug_whose_run_exists(monkeypatch, case):
    Script(monkeypatch, lambda *_: True)
    search, discard = hunt(case, scope_of("kill", "barrier", ()), seed=1, runs=1), Case.discard
    found_in = []
    search.on_bug = lambda bug: found_in.append(bug.run)

    def discard_and_interrupt(case, run):
        discard(case, run)
        if run in found_in:
            raise KeyboardInterrupt

    monkeypatch.setattr(Case, "discard", discard_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        search.run()
    (bug,) = search.bugs
    assert bug.run.dir.exists()
    assert load(bug.reproducer)[0].ranks == bug.run.scenario.ranks


def test_a_shrunk_bug_has_the_findings_of_its_new_run_even_if_another_comes_first(monkeypatch, case):
    Script(monkeypatch, lambda *_: True)

    def findings_of(_, run):
        other = [replace(run.findings[0], signature="other")] if run.scenario.ranks == 2 else []
        return [*other, *run.findings]

    monkeypatch.setattr(Expectations, "findings_of", findings_of)
    (bug,) = hunted(case, "kill", "barrier", runs=1, confirm=True).bugs
    assert (bug.experiment.ranks, bug.rate.failures) == (2, 10)
    assert bug.symptom.findings[-1] is bug.run.findings[-1]


def test_a_command_that_fails_only_warm_keeps_just_the_run_that_its_note_names(monkeypatch, tmp_path):
    Script(monkeypatch)
    outcomes = {"warm": "fail", "cold": "pass"}
    monkeypatch.setattr(scenario_search, "outcome_of", lambda run: outcomes[run.scenario.start_method])
    case = Case(Scenario(command="job", start_method="warm"), out=tmp_path / "out")
    job = scenario_search.ScenarioJob("sweep", case, scope_of("kill", (), ()), 0)
    job.profile(1)
    (failed,) = set(job.folder.iterdir()) - {job.fault_free.dir}
    assert f"all runs start cold, as the job fails when it starts warm ({failed})" in job.notes()


class Listed(Planner):
    def __init__(self, job, name, *priorities):
        super().__init__(job)
        self.name, self._priorities = name, priorities

    def plan(self):
        return (Experiment(priority=priority) for priority in self._priorities)

    def judge(self, experiment, run):
        return [Untested("broken", "it broke")] if run.verdict == "error" else []


def order_of(case, budget):
    job, order = Job(case, 0), []
    first = Listed(job, "a", Priority.EVERY_POINT, Priority.EVERY_POINT, Priority.DEPTH)
    second = Listed(job, "b", Priority.LIKELIEST, Priority.EVERY_POINT, Priority.DEPTH, Priority.DEPTH)
    search = Search(job, [first, second], budget)
    search.on_trial = lambda trial, _: order.append(trial.planner)
    search.run()
    return "".join(order)


@pytest.mark.parametrize(
    ("budget", "order"), [(Budget(), "baababb"), (Budget(depth_seconds=0), "baab"), (Budget(runs=2), "ba")]
)
def test_planners_take_turns_by_priority_within_the_budget(monkeypatch, case, budget, order):
    Script(monkeypatch)
    assert order_of(case, budget) == order


def test_it_gives_up_if_faultlab_breaks_in_every_run(monkeypatch, case):
    monkeypatch.setattr(Case, "_record", lambda *_: 1 / 0)
    job = Job(case, 0)
    search = Search(job, [Listed(job, "a", *[Priority.EVERY_POINT] * 20)], Budget())
    search.run()
    assert (search.outcome, search.counts, search.untested()[0].code) == ("error", {"error": 10}, "errors")


def test_each_launch_of_an_experiment_has_its_own_faults_ranks_and_arguments():
    launches = (LaunchPlan((KILL,)), LaunchPlan((KILL, KILL), ranks=3, args=("--resume",)))
    written = Scenario(run="a.py", expect={"ignore": ["leak"]})
    first, second = Experiment(launches, {"finite": True}).applied_to(written).launches()
    assert (first.faults, first.ranks, first.run[1:]) == ((KILL,), 2, ())
    assert [launch.expect.asks_for("finite") for launch in (first, second)] == [False, True]
    assert (len(second.faults), second.ranks, second.run[1:], second.expect.finite) == (
        2,
        3,
        ("--resume",),
        True,
    )
    assert first.expect.ignore == second.expect.ignore == ("leak",)


@pytest.mark.parametrize(("port_changes", "takes_turns"), [(False, True), (True, False)])
def test_runs_take_turns_only_if_they_use_one_port(monkeypatch, case, port_changes, takes_turns):
    Script(monkeypatch)
    ports, run = FixedPorts(), Job(case, 0).run(Experiment())
    ports.in_turn(lambda: run)
    if port_changes:
        monkeypatch.setattr("tests.history.builder.Story.init.__kwdefaults__", {"store": "1234"})
        run = Job(case, 0).run(Experiment())
    ports.in_turn(lambda: run)
    held = []
    ports.in_turn(lambda: held.append(ports._turn.locked()) or run)
    assert (held, bool(ports.notes())) == ([takes_turns], takes_turns)
