"""Short ways to judge a story."""

from faultlab.checks import judge
from faultlab.scenario import Scenario
from tests.history.builder import Story

KILL = {"do": "kill", "rank": 1, "at": "all_reduce"}
HANG = {"do": "hang", "rank": 1, "at": "all_reduce"}
DELAY = {"do": "delay", "rank": 1, "at": "all_reduce", "duration": 3}


def scenario_for(story, *faults, **keys):
    if "command" not in keys:
        keys = {"run": "train.py", "ranks": len(story.world), **keys}
    return Scenario(faults=list(faults), **keys)


def judged(story, *faults, **expect):
    keys = {key: expect.pop(key) for key in ("command", "env") if key in expect}
    return judge(scenario_for(story, *faults, expect=expect, **keys), story.history())


def passes(judgement):
    assert (judgement.findings, judgement.reasons) == ((), ())
    return judgement.verdict == "pass"


def only(judgement, check):
    """Assert that the run failed with exactly one finding of this check, and return that finding."""
    assert judgement.verdict == "fail"
    [finding] = [finding for finding in judgement.findings if finding.check == check]
    return finding


def why_invalid(judgement):
    assert judgement.verdict == "invalid", judgement.findings
    return "\n".join(judgement.reasons)


def killed(ranks=2):
    """Return a story in which KILL has fired, and the survivors' open waits."""
    story = Story(ranks)
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    return story, [story.block(rank, "all_reduce") for rank in story.world if rank != 1]


def hung(ranks=2, **wait):
    """Return a story in which HANG has fired, and the survivors' open waits."""
    story = Story(ranks)
    story.fault(0, 1, at="all_reduce")
    return story, [story.block(rank, "all_reduce", **wait) for rank in story.world if rank != 1]


def under_torchrun(ranks=2):
    """Return a story whose ranks have a launcher, and that launcher."""
    story = Story(0)
    story.world = [story.rank(rank, ranks, launcher=0, parent=ranks) for rank in range(ranks)]
    launcher = story.launcher()
    story.init()
    return story, launcher
