"""Shares the time of `--fault-flakes` among the tests of a session.

The test whose next run is most urgent goes next, and of several such tests the one that has had the least
time. Starting the warm parents and proving a find come on top, so that neither takes other tests' time.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from faultlab.search.experiments import Priority
from faultlab.search.flakes.job import Suite
from faultlab.search.flakes.search import FlakeSearch

_FREE_RUNS = 2  # The first runs of a session start the warm parents, and teach them the suite's imports.
_SHARE_FOR_SURVEYS = 0.5  # After this share of the time, surveyed tests get their likeliest pauses first.


class Turns:
    def __init__(self, seconds: float, suite: Suite) -> None:
        self._left_s, self._suite = seconds, suite

    def spend(self, searches: Sequence[FlakeSearch], share: float = 1.0) -> Iterator[FlakeSearch]:
        """Give these searches a share of the time that is left, and yield each one as it ends.

        Points that have not been tried yet may take twice the share, as they find more than combinations do.
        """
        granted_s = self._left_s * share
        most_s = min(self._left_s, 2 * granted_s)
        spent_s = dict.fromkeys(sorted(searches, key=lambda search: not search.planner.earlier_finds), 0.0)
        total_s = surveys_s = 0.0

        def turn(search: FlakeSearch) -> tuple[float, float]:
            assert search.next_priority is not None
            urgency: float = search.next_priority
            if urgency == Priority.KNOWN and search.planner.earlier_finds:
                urgency = -1
            elif urgency == Priority.KNOWN and surveys_s > _SHARE_FOR_SURVEYS * granted_s:
                urgency = Priority.LIKELIEST + 0.5
            return urgency, spent_s[search]

        while spent_s:
            search = min(spent_s, key=turn)
            priority = search.next_priority
            if total_s >= (granted_s if priority is Priority.DEPTH else most_s):
                break
            seconds = self._step(search)
            spent_s[search] += seconds
            total_s += seconds
            if priority is Priority.KNOWN:
                surveys_s += seconds
            if search.next_priority is None:
                del spent_s[search]
                search.conclude()
                yield search
        for search in spent_s:
            search.conclude()
            yield search

    def _step(self, search: FlakeSearch) -> float:
        """Let a search take one step, and return the time that is charged for it."""
        is_free = self._suite.runs < _FREE_RUNS
        started_s, proving_s = time.monotonic(), search.planner.proving_s
        search.step(self._left_s)
        seconds = 0.0 if is_free else time.monotonic() - started_s - (search.planner.proving_s - proving_s)
        self._left_s -= seconds
        return seconds
