"""Shrinks the experiment that showed a bug, and measures how reliably it shows the bug again.

Hypothesis's shrinker expects a test to be cheap and to fail every time. A run is neither, so this one tries
few simpler experiments, and judges each of them by several runs.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from faultlab.runner.result import Run
from faultlab.search.experiments import Bug, Experiment
from faultlab.search.job import Job

# Shrinking one bug ends after this many runs or seconds, so that it never costs more than a short search.
_MOST_SHRINKING_RUNS = 120
_MOST_SHRINKING_S = 60.0
_GAUGING_RUNS = 3
_HITS = 2  # If one failure were enough, a rare race would lose the very delay that brings it out.
_MOST_TRIES = 12


class Confirmation:
    """The further runs that one bug gets. Their results are stored in the bug.

    `shows` says whether a run of an experiment shows this bug, and returns None if the run proves nothing.
    """

    def __init__(self, job: Job, bug: Bug, shows: Callable[[Experiment, Run], bool | None]) -> None:
        self.bug, self._job, self._shows = bug, job, shows
        self._lock = threading.Lock()

    def repeat(self, others: Sequence[Confirmation] = ()) -> list[Bug]:
        """Run the experiment once more, and add the result to the bug's rate. Any thread may call this.

        The run also counts for the `others`, whose bugs were found in the same run.
        """
        run = self._job.repeat(self.bug.experiment, self.bug.run)
        for each in (self, *others):
            has_shown = bool(each._shows(each.bug.experiment, run))
            with self._lock:
                each.bug.rate.add(has_shown)
        self._job.discard(run)
        return [each.bug for each in (self, *others)]

    def try_cold(self, others: Sequence[Confirmation] = ()) -> list[Bug]:
        """Run the experiment in new interpreters, to rule out that only a warm start causes the bug."""
        run = self._job.repeat(self.bug.experiment, self.bug.run, cold=True)
        for each in (self, *others):
            each.bug.cold = each._shows(each.bug.experiment, run)
        self._job.discard(run)
        return [each.bug for each in (self, *others)]

    def shrink(
        self,
        simpler: Callable[[Experiment], Iterable[Experiment]],
        on_run: Callable[[], object] = lambda: None,
        *,
        hits_in_a_row: int | None = None,
    ) -> None:
        """Replace the bug's experiment by simpler ones, for as long as one of them still shows the bug.

        By default a simpler experiment must show the bug twice, and the rarer the bug is, the more tries it
        gets. With `hits_in_a_row`, it must show the bug in that many runs and miss in none.
        """
        last_run, deadline_s = self._job.runs + _MOST_SHRINKING_RUNS, time.monotonic() + _MOST_SHRINKING_S
        misses = 0 if hits_in_a_row else None
        tried = set()
        while self._job.runs < last_run and time.monotonic() < deadline_s:
            untried = (other for other in simpler(self.bug.experiment) if other.launches not in tried)
            experiment = next(untried, None)
            if experiment is None:
                return
            tried.add(experiment.launches)
            if misses is None:
                misses = self._misses_to_allow(on_run)
            run = self._reproduce(experiment, hits_in_a_row or _HITS, misses, deadline_s, on_run)
            if run:
                larger, self.bug.experiment, self.bug.run = self.bug.run, experiment, run
                self._job.discard(larger)  # This comes last, so that Ctrl-C cannot leave the bug with no run.

    def _run_again(self) -> bool:
        run = self._job.repeat(self.bug.experiment, self.bug.run)
        has_shown = self._shows(self.bug.experiment, run)
        self._job.discard(run)
        return bool(has_shown)

    def _misses_to_allow(self, on_run: Callable[[], object]) -> int:
        """Estimate the bug's rate from a few runs, and return how often a simpler experiment may miss."""
        hits = 0
        for _ in range(_GAUGING_RUNS):
            hits += self._run_again()
            on_run()
        if hits == _GAUGING_RUNS:
            return 0
        rate = (hits + 0.5) / (_GAUGING_RUNS + 1)
        return min(_MOST_TRIES, math.ceil(2 * _HITS / rate)) - _HITS

    def _reproduce(
        self, experiment: Experiment, hits: int, misses: int, deadline_s: float, on_run: Callable[[], object]
    ) -> Run | None:
        """Return a run that shows the bug, if `hits` runs show it before more than `misses` do not."""
        while misses >= 0 and time.monotonic() < deadline_s:
            run = self._job.run(experiment)
            on_run()
            if self._shows(experiment, run):
                hits -= 1
            else:
                misses -= 1
            if hits == 0:
                return run
            self._job.discard(run)
        return None
