"""Shares the time of `--fault-flakes` among the tests of a session.

Tests that have failed go first, then those whose code has changed, and then those that were never searched.
Each gets its first pauses before any gets more. Among the others, the test that has waited longest goes
first, so that a suite which is too large for one session is covered in several.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from faultlab.search.experiments import Priority
from faultlab.search.flakes.memory import Progress
from faultlab.search.flakes.search import FlakeSearch
from faultlab.search.flakes.suite import Suite

# A session begins each test with a run that tries nothing new, so a turn has to be worth that run.
_RUNS_IN_A_TURN = 8
_FAILED, _CHANGED, _NEW, _KNOWN = range(4)


class Standing(NamedTuple):
    """A test's place in the queue at the start of a session. The lowest goes first."""

    priority: int = int(Priority.KNOWN)
    reason: int = _NEW
    last_time: float = 0.0

    @classmethod
    def after_failure(cls) -> Standing:
        return cls(Priority.KNOWN, _FAILED)

    @classmethod
    def of(cls, progress: Progress, root: str) -> Standing:
        if progress.has_failed:
            return cls.after_failure()
        if not progress.is_current(root):
            return cls(Priority.KNOWN, _CHANGED)
        return cls(progress.priority, _KNOWN, progress.time)


def take_turns(standings: dict[FlakeSearch, Standing], suite: Suite) -> Iterator[FlakeSearch]:
    """Run the searches until the deadline, and yield each one as it ends."""
    steps = dict.fromkeys(standings, 0)

    def turn(search: FlakeSearch) -> tuple[float, ...]:
        assert search.next_priority is not None
        standing = standings[search]
        priority = search.next_priority if steps[search] else standing.priority
        turns = steps[search] // _RUNS_IN_A_TURN if priority > Priority.LIKELIEST else 0
        return priority, turns, standing.reason, standing.last_time

    while steps and suite.left_s > 0:
        search = min(steps, key=turn)
        search.step()
        steps[search] += 1
        if search.next_priority is None:
            del steps[search]
            search.conclude()
            yield search
    for search in steps:
        search.conclude()
        yield search


def take_one_turn(search: FlakeSearch, suite: Suite, share: float) -> None:
    """Give a search a share of the time that is left, as an xdist worker has one test at a time.

    The first pauses are always tried. For its other single pauses a test counts twice, as those find more
    than combinations do.
    """
    started_s, granted_s = suite.now_s(), share * suite.left_s
    while (priority := search.next_priority) is not None and suite.left_s > 0:
        most_s = granted_s if priority is Priority.DEPTH else 2 * granted_s / (1 + share)
        if priority is not Priority.KNOWN and suite.now_s() - started_s >= most_s:
            break
        search.step()
    search.conclude()
