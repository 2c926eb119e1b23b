"""A job whose test is a function of the schedule, so that a whole search takes no process."""

from pathlib import Path

from faultlab.findings import Judgement
from faultlab.plugin.existing.summary import Summary, entry_of
from faultlab.protocol.existing_tests import Request
from faultlab.runner.case import Case
from faultlab.scenario import Scenario
from faultlab.search.flakes.job import ExistingTest, Mode, PytestJob, scenario_of
from faultlab.search.flakes.memory import Keys, Memory
from faultlab.search.flakes.runs import USUAL, PytestRun
from faultlab.search.flakes.search import FlakeSearch
from faultlab.search.flakes.suite import Suite
from faultlab.search.flakes.turns import Standing, take_turns
from tests.history.builder import Story

REFUSAL = "the sandbox refused a write to /data"
NEVER_FIRES = "the test takes another way"


def existing(name="test_it", root="/project"):
    request = Request(f"{root}/test.py", [name], [name], [], [], "/", False, "/", {}, None)
    return ExistingTest(name, request, Keys(name, "any order"), str(root))


def reports(outcome, text=""):
    outcomes = {"setup": "passed", "call": outcome, "teardown": "passed"}
    own = ({"$report_type": "TestReport", "when": when, "outcome": its} for when, its in outcomes.items())
    return [[{"started": True}, *({"report": report, "text": text, "message": text} for report in own)]]


def result_of(story, outcome, schedule=(), text="AssertionError", scenario=None, refusal=None, **more):
    scenario = scenario or scenario_of(existing(), Mode(), schedule, "/scratch")
    fields = scenario, "pass", (), 1.0, 0, Path("/no/such/run"), story.history(), Judgement("pass"), refusal
    return PytestRun(*fields, reports(outcome, text), **more)


def meet_twice(story):
    for line, op in enumerate(("all_reduce", "barrier")):
        story.collective(op, line=line + 10)


class ScriptedSuite(Suite):
    """`fails(schedule, mode, number)` decides each run, and each takes a second.

    It may return `REFUSAL` as the way to fail, or `NEVER_FIRES`. `fails_with(seeds)` makes a run fail too.
    """

    def __init__(self, out, fails=lambda *_: False, ranks=2, program=meet_twice, fails_with=lambda _: False):
        super().__init__(out, 0)
        self.close()
        self.fails, self.ranks, self.program, self.fails_with = fails, ranks, program, fails_with
        self.hash_seed, self.made = 7, []

    def now_s(self):
        return self.runs

    def case_for(self, scenario):
        return Case(Scenario(command="pytest"), out=self.out)

    def search(self, name="test_it", **keys):
        return FlakeSearch(ScriptedJob(existing(name, self.out), self), **keys)

    def session(self, seconds, names=("test_it",)):
        """Search the tests as a session does, from what is stored. Return the lines of its summary."""
        summary = Summary("--fault-flakes", Memory(self.out))
        summary.remember(before := summary.memory.load())
        self.deadline_s, self.made = self.runs + seconds, []
        standings = {
            self.search(name, progress=before.get(name)): (
                Standing.of(before[name], str(self.out)) if name in before else Standing()
            )
            for name in names
        }
        for search in take_turns(standings, self):
            summary.add(entry_of(search))
        return list(summary.lines(is_verbose=True))


class ScriptedJob(PytestJob):
    """The ranks run the suite's program, and are then paused as the schedule says."""

    def _run_once(self, mode, schedule, conditions=USUAL, *_):
        suite = self.suite
        story = Story(0, timeout=1800)
        launcher = story.launcher()
        story.world = [story.rank(rank, suite.ranks, parent=launcher) for rank in range(suite.ranks)]
        if suite.ranks:
            story.init()
            suite.program(story)
        result = suite.fails(schedule, mode, suite.runs)
        for index, fault in enumerate(schedule if result != NEVER_FIRES else ()):
            for p in story.world if fault.rank == "all" else [story.world[fault.rank[0]]]:
                call = story.fault(index, p, at=fault.at)
                story.sleep(fault.duration)
                story.go_on(index, call)
        has_failed = result not in (None, False, NEVER_FIRES) or suite.fails_with(
            conditions.hash_seeds or (7,)
        )
        suite.made.append((self.test.name, schedule))
        return result_of(
            story,
            "failed" if has_failed else "passed",
            scenario=scenario_of(self.test, mode, schedule, "/scratch"),
            refusal=REFUSAL if result == REFUSAL else None,
            conditions=conditions,
        )


def searched(out, fails=lambda *_: False, runs=80, **keys):
    """Search one test for this many runs, and conclude."""
    suite = ScriptedSuite(out, fails, **keys)
    suite.deadline_s = runs
    (search,) = take_turns({suite.search(): Standing()}, suite)
    return search


def summary_of(*searches):
    summary = Summary("--fault-flakes", Memory(searches[0].job.suite.out))
    for search in searches:
        summary.add(entry_of(search))
    return list(summary.lines(is_verbose=True))


def pauses(schedule, rank, at):
    return any((fault.rank, fault.at) == ((rank,), at) for fault in schedule)
