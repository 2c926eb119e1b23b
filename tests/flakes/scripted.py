"""A job whose test is a function of the schedule, so that a whole search takes no process."""

from faultlab.findings import Judgement
from faultlab.protocol.existing_tests import Request
from faultlab.runner.case import Case
from faultlab.scenario import SandboxFlags, Scenario
from faultlab.search.flakes.job import ExistingTest, Mode, PytestJob, scenario_of
from faultlab.search.flakes.runs import PytestRun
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
    fields = scenario, "pass", (), 0.0, 0, None, story.history(), Judgement("pass"), refusal
    return PytestRun(*fields, reports(outcome, text))


class ScriptedSuite:
    """`fails(schedule, mode, number)` decides each run. It may return `REFUSAL` as the way to fail."""

    seed, sandbox = 0, SandboxFlags()

    def __init__(self, out, fails, ranks=2):
        self.out, self.fails, self.ranks = out, fails, ranks
        self.runs, self.made = 0, []

    def case_for(self, test):
        return Case(Scenario(command="pytest"), out=self.out)

    def search(self, name="test_it"):
        return FlakeSearch(ScriptedJob(existing(name), self))


class ScriptedJob(PytestJob):
    """Two ranks make an all_reduce and a barrier."""

    def run_pytest(self, mode, schedule=(), **_):
        suite = self.suite
        story = Story(suite.ranks, timeout=1800)
        for line, op in enumerate(("all_reduce", "barrier") if suite.ranks else ()):
            story.collective(op, line=line + 10)
        for index, fault in enumerate(schedule):
            call = story.fault(index, fault.rank[0], at=fault.at)
            story.sleep(fault.duration)
            story.go_on(index, call)
        has_failed = suite.fails(schedule, mode, suite.runs)
        suite.runs += 1
        suite.made.append((self.test.name, schedule))
        scenario = scenario_of(self.test, mode, schedule, "/scratch")
        refusal = REFUSAL if has_failed == REFUSAL else None
        return result_of(story, "failed" if has_failed else "passed", scenario=scenario, refusal=refusal)


def searched(out, fails, runs=60, **keys):
    """Search one test for this many runs, and conclude."""
    suite = ScriptedSuite(out, fails, **keys)
    search = suite.search()
    while search.next_priority is not None and suite.runs < runs:
        search.step(60)
    search.conclude()
    return search


def pauses(schedule, rank, at):
    return any((fault.rank, fault.at) == ((rank,), at) for fault in schedule)
