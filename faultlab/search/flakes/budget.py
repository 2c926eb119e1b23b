"""Shares one span of time among the searches of many tests."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from faultlab.search.flakes.runs import Runner
from faultlab.search.flakes.search import FlakeSearch, Stage

_FIRST_RUNS = 2  # of a session: they start the warm parents, and teach them the suite's imports
_SHARE_OF_SURVEYS = 0.5  # while surveyed tests are waiting for their first schedules


class Budget:
    """Starting up and proving a find come on top, so that neither takes the time of other tests."""

    def __init__(self, seconds: float, runner: Runner) -> None:
        self.left_s, self._runner = seconds, runner

    def spend(self, searches: Sequence[FlakeSearch], share: float = 1.0) -> Iterator[FlakeSearch]:
        """Yields each search as it ends. Those with an earlier find go first.

        Points that have yet to be tried may take twice the share, as they find more than combinations do.
        """
        granted_s = self.left_s * share
        most_s = min(self.left_s, 2 * granted_s)
        spent = dict.fromkeys(sorted(searches, key=lambda search: not search.has_earlier_find), 0.0)
        total_s = surveys_s = 0.0

        def turn(search: FlakeSearch) -> tuple[float, float]:
            assert search.stage is not None
            has_to_wait = search.stage is Stage.SURVEY and surveys_s > _SHARE_OF_SURVEYS * granted_s
            is_next = search.has_earlier_find and search.stage is Stage.SURVEY
            return -1 if is_next else Stage.LIKELIEST + 0.5 if has_to_wait else search.stage, spent[search]

        while spent:
            search = min(spent, key=turn)
            stage = search.stage
            if total_s >= (granted_s if stage is Stage.COMBINATIONS else most_s):
                break
            seconds = self._step(search)
            spent[search] += seconds
            total_s += seconds
            surveys_s += seconds if stage is Stage.SURVEY else 0
            if search.stage is None:
                del spent[search]
                search.conclude()
                yield search
        for search in spent:
            search.conclude()
            yield search

    def _step(self, search: FlakeSearch) -> float:
        is_free = self._runner.runs < _FIRST_RUNS
        started_s, proving_s = time.monotonic(), search.proving_s
        search.step(self.left_s)
        seconds = 0.0 if is_free else time.monotonic() - started_s - (search.proving_s - proving_s)
        self.left_s -= seconds
        return seconds
