"""A hunt: schedules of several faults and small delays, for as long as the budget lasts."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Sequence

from faultlab.runner.case import Case
from faultlab.search.arrivals import Arrival
from faultlab.search.examples import Examples
from faultlab.search.failure import Failure
from faultlab.search.scope import Scope
from faultlab.search.search import Search
from faultlab.search.space.schedules import Schedules
from faultlab.search.space.variants import Candidate


class Hunt(Search):
    """It ends with whichever budget runs out first. Shrinking and confirming come on top."""

    kind = "hunt"

    def __init__(
        self,
        case: Case,
        scope: Scope,
        *,
        seed: int,
        jobs: int = 1,
        budget_s: float | None = None,
        runs: int | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(case, scope, seed=seed, jobs=jobs)
        self._budget_s, self._runs = budget_s or math.inf, runs or math.inf
        self._examples = Examples(case.out, key or case.scenario.name)
        self._saved: dict[int, Candidate] = {}

    def warnings(self) -> list[str]:
        return super().warnings() + self._examples.warnings

    def _explore(self) -> None:
        started_s, begun = time.monotonic(), itertools.count()
        schedules = Schedules(self._arrivals, self.scope, self._delay_s, self.seed)

        def has_budget(_: Candidate) -> bool:
            runs = next(begun)
            return runs == 0 or (runs < self._runs and time.monotonic() - started_s < self._budget_s)

        earlier = filter(self._fits, self._examples.load())
        candidates = itertools.takewhile(has_budget, itertools.chain(earlier, map(Candidate, schedules)))
        # Surveyed, since the files that a program writes only after a fault are points too.
        with contextlib.closing(self._results(candidates, survey=True)) as results:
            for result in results:
                self._note_reached(result.run)  # some are, only after a fault
                if result.candidate.ranks is None:
                    schedules.learn(result)
                spent = (time.monotonic() - started_s) / self._budget_s, self.counts.total() / self._runs
                self.progress("hunting", min(1.0, max(spent)))

    def _fits(self, candidate: Candidate) -> bool:
        """Whether an earlier failure is within this hunt's scope, and still suits the scenario."""
        scope = self.scope
        aimed = all(
            f.do in scope.actions and (not scope.points or scope.names(f.at or "")) for f in candidate.faults
        )
        return bool(candidate.faults) and aimed and self._runner.fits(candidate)

    def _arrivals_to_shrink_to(self) -> Sequence[Arrival]:
        return self._arrivals

    def _record(self, failure: Failure) -> None:
        super()._record(failure)
        if earlier := self._saved.get(failure.number):
            self._examples.forget(earlier)
        candidate = self._saved[failure.number] = failure.result.candidate
        if candidate.faults:
            self._examples.save(candidate)
