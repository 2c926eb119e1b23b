"""The ledger of the samples that a job and its fault-free runs trained on.

Each rank has a list of `Entry`s, one for each batch. A resumed attempt's list is that of the steps which it
inherited, followed by its own, so the lost steps are not in it. A sample is known by its index where a
sampler gave one, and otherwise by its content. `slips.py` judges the lists.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from faultlab.history.model import Weights
from faultlab.protocol.events import Batch, LoaderPass
from faultlab.training.model import Attempt, RankKey, Training
from faultlab.training.steps import Step

_NO_PASS = LoaderPass(number=-1, dataset="")


class Entry(NamedTuple):
    step: int  # from 1
    batch: Batch
    begins_pass: bool

    @property
    def loader_pass(self) -> LoaderPass:
        return self.batch.get("loader_pass", _NO_PASS)


@dataclass
class Stream:
    """The batches that one rank took from one class of data set."""

    ours: list[Entry]  # those of a resumed attempt
    resume: int  # how many of them it inherited
    before: list[Entry]  # those of the previous attempt, with its lost steps
    usual: list[list[Entry]]  # those of each fault-free run
    by_index: bool

    def samples(self, entries: Iterable[Entry]) -> list[int]:
        if self.by_index:
            return [index for entry in entries for index in entry.batch.get("indices", ())]
        return [row for entry in entries for row in entry.batch["rows"]]

    @cached_property
    def is_repeatable(self) -> bool:
        """Return whether the fault-free runs agree with each other, and with the job up to its resume."""
        first, *others = map(self.samples, self.usual)
        inherited = self.samples(self.ours[: self.resume])
        return all(other == first for other in others) and first[: len(inherited)] == inherited

    @property
    def expected(self) -> list[Entry]:
        """Return the batches that the job would have trained on without the fault, as far as is known."""
        return self.usual[0] if self.is_repeatable else self.before


class Ledger:
    def __init__(self, training: Training, fault_free: Sequence[Training]) -> None:
        self._training, self._fault_free = training, fault_free
        self._batches: dict[Weights | None, Sequence[Batch]] = {
            weights: batches
            for run in (training, *fault_free)
            for attempt in run.attempts
            for process in attempt.processes.values()
            for weights, batches in process.state.batches.items()
        }

    def batches_of(self, step: Step) -> Sequence[Batch]:
        return self._batches.get(step.weights, ())

    def knows_fetches(self, key: RankKey) -> bool:
        """Return whether the fetched batches that a rank recorded are those that it trained on.

        A first attempt has nothing to skip. If it leaves batches unused, the program reads ahead, and the
        newest batch is not the one that it trains on.
        """
        firsts = [run.attempts[0] for run in (self._training, *self._fault_free) if run.attempts]
        steps = (step for first in firsts for step in first.taken.get(key, ()))
        return not any(batch.get("is_ambiguous") for step in steps for batch in self.batches_of(step))

    def streams(self, attempt: Attempt) -> list[dict[RankKey, Stream]]:
        """Return each rank's stream for each class of data set, unless its samples cannot be told apart."""
        previous = self._training.attempts[self._training.attempts.index(attempt) - 1]
        found: dict[str, dict[RankKey, Stream]] = {}
        for key, inherited in attempt.inherited.items():
            if not all(step.weights for step in inherited):
                continue
            timelines = [
                each.inherited.get(key, []) + each.taken.get(key, []) for each in (attempt, previous)
            ]
            timelines += [run.progress.get(key, []) for run in self._fault_free]
            lists = [self.entries(steps) for steps in timelines]
            ours, _, usual, *_ = ({entry.loader_pass["dataset"] for entry in entries} for entries in lists)
            is_known = self.knows_fetches(key)
            if is_known and ours <= usual:  # A job may wrap its data set in another in order to skip ahead.
                parts = {name: [_from_dataset(name, entries) for entries in lists] for name in sorted(ours)}
            else:
                parts = {"": [_without_origins(entries, keeps_passes=is_known) for entries in lists]}
            for name, part in parts.items():
                if stream := _stream(part, len(inherited), knows_fetches=is_known):
                    found.setdefault(name, {})[key] = stream
        return list(found.values())

    def entries(self, steps: Sequence[Step]) -> list[Entry]:
        """List the batches. One that several optimizers train on in turn is listed once."""
        found: list[Entry] = []
        positions: dict[int, int | None] = {}  # the latest in each pass, by its id
        for number, step in enumerate(steps, 1):
            for batch in self.batches_of(step):
                source, position = batch.get("loader_pass"), batch.get("position")
                if source is None or positions.get(id(source)) != position:
                    found.append(Entry(number, batch, source is not None and id(source) not in positions))
                    positions[id(source)] = position
        return found


def _from_dataset(name: str, entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.loader_pass["dataset"] == name]


def _without_origins(entries: list[Entry], *, keeps_passes: bool) -> list[Entry]:
    """Drop the indices. If the program reads ahead, an epoch still begins about where a pass does."""
    stripped = []
    for step, batch, begins_pass in entries:
        is_drawn = batch["is_drawn"] or (begins_pass and not keeps_passes)
        content = Batch(rows=batch["rows"], is_fed=batch["is_fed"], is_drawn=is_drawn)
        if keeps_passes and "position" in batch:
            content["position"] = batch["position"]
        stripped.append(Entry(step, content, begins_pass and keeps_passes))
    return stripped


def _stream(lists: list[list[Entry]], inherited_steps: int, *, knows_fetches: bool) -> Stream | None:
    ours, before, *usual = lists
    batches = [entry.batch for entries in lists for entry in entries]
    by_index = all(batch.get("indices") for batch in batches)
    # Rows that no module was fed are those of a fetched batch, and so are no surer than its indices.
    fed = {batch["is_fed"] for batch in batches}
    has_rows = (fed == {True} or (fed == {False} and knows_fetches)) and all(b["rows"] for b in batches)
    if not (ours and (by_index or has_rows)):
        return None
    return Stream(ours, sum(entry.step <= inherited_steps for entry in ours), before, usual, by_index)


class OtherInput(NamedTuple):
    step: int  # from 1
    rank: RankKey
    is_same_samples: bool  # The indices are equal, and only the content differs.


def first_other_input(training: Training, fault_free: Sequence[Training]) -> OtherInput | None:
    """Return the first step whose input differs from that of fault-free runs which agree with each other."""
    ledger, found = Ledger(training, fault_free), []
    for key, steps in training.progress.items() if fault_free else ():
        has_indices = ledger.knows_fetches(key)
        runs = zip(steps, *(run.progress.get(key, []) for run in fault_free), strict=False)
        is_repeatable = [True, True]  # Once the runs have differed, they would agree only by chance.
        for number, alike in enumerate(runs, 1):
            batches = [ledger.batches_of(step) for step in alike]
            indices = [[i for b in each for i in b.get("indices", ()) if has_indices] for each in batches]
            is_comparable = len({batch["is_fed"] for each in batches for batch in each}) == 1
            rows = [[row for batch in each for row in batch["rows"] if is_comparable] for each in batches]
            is_same: list[bool | None] = []
            for part, (ours, usual, *others) in enumerate((indices, rows)):
                is_repeatable[part] &= all(other == usual for other in others)
                is_same.append(ours == usual if is_repeatable[part] and ours and usual else None)
            same_indices, same_rows = is_same
            if same_rows is False or (same_rows is None and same_indices is False):
                found.append(OtherInput(number, key, bool(same_indices)))
                break
    return min(found, default=None)
