"""Running a case again and again, and what its runs add up to."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from faultlab import checks
from faultlab.runner.case import Case, choose_seed
from faultlab.runner.result import Run, Verdict
from faultlab.scenario import KnownBug

# "known": the known bug showed. "fixed": it did not, and the scenario is strict about that.
Outcome = Verdict | Literal["known", "fixed"]

_WORST_LAST: tuple[Outcome, ...] = ("skip", "pass", "invalid", "known", "fixed", "fail", "error")


def worst(outcomes: list[Outcome]) -> Outcome:
    """Of several cases. One case's known bug does not make up for another's invalid run."""
    return max(outcomes, key=lambda outcome: _WORST_LAST.index("pass" if outcome == "known" else outcome))


def outcome_of(run: Run) -> Outcome:
    """The verdict, or "known" for a run that fails as its `known_bug` says and in no other way.

    That too is "invalid" if a fault did nothing, as the program may have broken before it got there.
    """
    if run.verdict != "fail":
        return run.verdict
    if any(found and (not bug or checks.unexpected(bug, found)) for bug, found in _by_launch(run).values()):
        return "fail"
    if not (shown := _showing(run)):
        return "fail"
    launches = run._launches()[: max(shown)]
    return "known" if all(checks.took_place(its, launch) for its, launch in launches) else "invalid"


def _by_launch(run: Run) -> dict[int, tuple[KnownBug | None, list[checks.Finding]]]:
    return {
        number: (launch.known_bug, [finding for finding in run.findings if finding.launch == number])
        for number, launch in enumerate(run.scenario.launches(), 1)
    }


def _showing(run: Run) -> dict[int, KnownBug]:
    """The known bugs that showed, by launch."""
    return {
        number: bug
        for number, (bug, found) in _by_launch(run).items()
        if bug and checks.reproduces(bug, found)
    }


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
