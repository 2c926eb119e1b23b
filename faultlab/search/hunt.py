"""A hunt: schedules of several faults and small delays, for as long as the budget lasts."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Sequence

from faultlab.runner.case import Case
from faultlab.search.examples import Examples
from faultlab.search.failure import Failure
from faultlab.search.search import Search
from faultlab.search.space.aim import Aim
from faultlab.search.space.schedules import Schedules
from faultlab.search.space.spots import Spot
from faultlab.search.space.variants import Candidate


class Hunt(Search):
    """It ends with whichever budget runs out first. Shrinking and confirming come on top."""

    kind = "hunt"

    def __init__(
        self,
        case: Case,
        aim: Aim,
        *,
        seed: int,
        jobs: int = 1,
        budget_s: float | None = None,
        runs: int | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(case, aim, seed=seed, jobs=jobs)
        self._budget_s, self._runs = budget_s or math.inf, runs or math.inf
        self._examples = Examples(case.out, key or case.scenario.name)
        self._saved: dict[int, Candidate] = {}

    def warnings(self) -> list[str]:
        return super().warnings() + self._examples.warnings

    def _explore(self) -> None:
        started_s, begun = time.monotonic(), itertools.count()
        schedules = Schedules(self._spots, self.aim, self._delay_s, self.seed)

        def has_budget(_: Candidate) -> bool:
            runs = next(begun)
            return runs == 0 or (runs < self._runs and time.monotonic() - started_s < self._budget_s)

        earlier = filter(self._fits, self._examples.load())
        plans = itertools.takewhile(has_budget, itertools.chain(earlier, map(Candidate, schedules)))
        # Surveyed, since the files that a program writes only after a fault are points too.
        with contextlib.closing(self._attempts(plans, survey=True)) as attempts:
            for attempt in attempts:
                self._note_reached(attempt.run)  # some are, only after a fault
                if attempt.plan.ranks is None:
                    schedules.learn(attempt)
                spent = (time.monotonic() - started_s) / self._budget_s, self.counts.total() / self._runs
                self.progress("hunting", min(1.0, max(spent)))

    def _fits(self, plan: Candidate) -> bool:
        """Whether an earlier failure is within this hunt's aim, and still suits the scenario."""
        aim = self.aim
        aimed = all(f.do in aim.actions and (not aim.points or aim.names(f.at or "")) for f in plan.faults)
        return bool(plan.faults) and aimed and self._prober.fits(plan)

    def _spots_to_shrink_to(self) -> Sequence[Spot]:
        return self._spots

    def _record(self, failure: Failure) -> None:
        super()._record(failure)
        if earlier := self._saved.get(failure.number):
            self._examples.forget(earlier)
        plan = self._saved[failure.number] = failure.attempt.plan
        if plan.faults:
            self._examples.save(plan)
