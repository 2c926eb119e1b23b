"""A runner whose test is a function of the schedule, so that a whole search takes no process."""

from faultlab.findings import Judgement
from faultlab.protocol.existing_tests import Request
from faultlab.runner.result import Run
from faultlab.scenario import SandboxFlags
from faultlab.search.flakes.runs import ExistingTest, Mode, Result, scenario_of
from faultlab.search.flakes.search import FlakeSearch
from tests.history.builder import Story

REFUSAL = "the sandbox refused a write to /data"


def existing(name="test_it"):
    return ExistingTest(name, Request("/project/test.py", [name], [name], [], [], "/", False, "/", {}, None))


def reports(outcome, text=""):
    outcomes = {"setup": "passed", "call": outcome, "teardown": "passed"}
    own = ({"$report_type": "TestReport", "when": when, "outcome": its} for when, its in outcomes.items())
    return [[{"started": True}, *({"report": report, "text": text, "message": text} for report in own)]]


def result_of(story, outcome, schedule=(), text="AssertionError", scenario=None, refusal=None):
    scenario = scenario or scenario_of(existing(), Mode(), schedule, "/scratch")
    run = Run(scenario, "pass", (), 0.0, 0, None, story.history(), Judgement("pass"), refusal)
    return Result(run, reports(outcome, text))


class Scripted:
    """Two ranks make an all_reduce and a barrier. `fails(schedule, mode, number)` decides each run.

    If it returns `REFUSAL`, the run fails after the sandbox has refused something.
    """

    seed, sandbox = 0, SandboxFlags()

    def __init__(self, out, fails, ranks=2):
        self.out, self.fails, self.ranks = out, fails, ranks
        self.runs, self.made = 0, []

    def run(self, test, mode, schedule=(), **_):
        story = Story(self.ranks, timeout=1800)
        for line, op in enumerate(("all_reduce", "barrier") if self.ranks else ()):
            story.collective(op, line=line + 10)
        for index, fault in enumerate(schedule):
            call = story.fault(index, fault.rank[0], at=fault.at)
            story.sleep(fault.duration)
            story.go_on(index, call)
        has_failed = self.fails(schedule, mode, self.runs)
        self.runs += 1
        self.made.append((test.name, schedule))
        scenario = scenario_of(test, mode, schedule, "/scratch")
        refusal = REFUSAL if has_failed == REFUSAL else None
        return result_of(story, "failed" if has_failed else "passed", scenario=scenario, refusal=refusal)

    def discard(self, result):
        assert result.run.dir is None


def searched(out, fails, runs=60, **keys):
    """The search of one test, which gets so many runs and then its conclusion."""
    runner = Scripted(out, fails, **keys)
    search = FlakeSearch(existing(), runner)
    while search.stage is not None and runner.runs < runs:
        search.step(60)
    search.conclude()
    return search


def pauses(schedule, rank, at):
    return any((fault.rank, fault.at) == ((rank,), at) for fault in schedule)
