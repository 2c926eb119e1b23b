"""Runs the programs of this folder."""

from pathlib import Path

from faultlab.checks import judge
from tests.support import launch_of

PROGRAMS = Path(__file__).with_name("programs")


def run(lab, env, program, *args, faults=(), expect=None, **keys):
    words = [PROGRAMS / program, *map(str, args)]
    return lab.run(run=words, env=env, faults=list(faults), expect=expect or {}, check=False, **keys)


def summary(result):
    """The verdict, and each finding's check, ranks and culprits."""
    return result.verdict, [(finding.check, finding.ranks, finding.culprits) for finding in result.findings]


def judged_with(result, **expect):
    return judge(result.scenario.replace(expect=expect), result.history)


def waits(result, rank, op="all_reduce"):
    """In the order of their calls. A stream's wait is recorded only once the stream has got there."""
    found = (wait for wait in launch_of(result).waits if (wait.rank, wait.op) == (rank, op))
    return sorted(found, key=lambda wait: wait.call.nth)


def short_limit_s(env):
    """A time limit that leaves enough for a start."""
    return 3 if "QUEUED" in env else 25
