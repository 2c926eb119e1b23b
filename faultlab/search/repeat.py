"""Running a case again and again, and what its runs add up to."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from faultlab.runner.case import Case, choose_seed
from faultlab.runner.result import Run
from faultlab.search.outcomes import _WORST_LAST, Outcome, _showing, outcome_of


@dataclass
class Alike:
    """The failed runs that have one signature. The message and the folder are those of the first."""

    message: str
    dir: Path | None
    count: int = 0


class Tally:
    """The runs of one case. It keeps only the run that decides, so its memory does not grow.

    With `prune`, the folders of passing runs are deleted, apart from that of the first run.
    """

    def __init__(
        self, case: Case, runs: int | None = None, seed: int | None = None, *, prune: bool = True
    ) -> None:
        self.case = case
        self.planned = runs or case.scenario.repeat
        case.is_single = self.planned == 1
        self.seed = choose_seed(seed, case.scenario.seed)
        self.counts: Counter[Outcome] = Counter()
        self.signatures: dict[str, Alike] = {}
        self.cold_starts: dict[str, None] = {}  # of all its runs
        self._deciding: tuple[Outcome, Run] | None = None
        self._prunes = prune
        bugs = (launch.known_bug for launch in case.scenario.launches())
        self._yet_to_show = [bug for bug in bugs if bug and bug.strict]

    def tasks(self) -> Iterator[Callable[[], Run]]:
        return (functools.partial(self.case.run, self.seed + index) for index in range(self.planned))

    def add(self, run: Run) -> bool:
        """Whether the run keeps its folder."""
        outcome, kept = outcome_of(run), True
        self.counts[outcome] += 1
        self.cold_starts |= dict.fromkeys(run._cold_starts())
        if outcome == "known":
            shown = _showing(run).values()
            self._yet_to_show = [bug for bug in self._yet_to_show if bug not in shown]
        for first in run.findings[:1]:
            self.signatures.setdefault(first.signature, Alike(first.message, run.dir)).count += 1
        if self._deciding is None or _WORST_LAST.index(outcome) > _WORST_LAST.index(self._deciding[0]):
            self._deciding = outcome, run
        elif self._prunes and outcome == "pass":
            self.case.discard(run)
            kept = False
        if self.counts.total() == self.planned:
            self.case.finish()
        return kept

    @property
    def deciding(self) -> Run:
        """The first of the worst runs."""
        assert self._deciding, "there has been no run"
        return self._deciding[1]

    @property
    def outcome(self) -> Outcome:
        outcome = outcome_of(self.deciding)
        return "fixed" if outcome in ("pass", "known") and self._yet_to_show else outcome
