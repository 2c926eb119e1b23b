"""Finds the place where a resumed job slipped in its data, and the samples that it repeated or skipped.

The search goes through a rank's batches epoch by epoch, and the fault-free runs say where the epochs begin.
A batch that merely differs from theirs is no slip, because another shuffle or other random augmentation does
that too. A slip takes one of these:

- The data set was split anew.
- The sampler was in another epoch.
- The batches are those of other steps, or of another rank, in the fault-free runs or in the lost steps.
- An epoch has a sample twice, or ends early, which in the fault-free runs it never does.

The last needs no agreement on the order, so it judges a job that sets no seed too. A job that draws each
batch at random has no position to lose. Positions here count batches from the start of the job.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from faultlab.training.ledger import Entry, Stream
from faultlab.training.model import RankKey

_BATCHES_IN_A_ROW = 3  # One small batch can equal another by chance.


class Kind(Enum):
    SPLIT = auto()  # The data set was split anew.
    EPOCH = auto()  # The sampler was in another epoch.
    OTHER_RANK = auto()  # A rank got the batches of another.
    RESTART = auto()  # The data began again, in the middle of an epoch.
    REWIND = auto()  # The job went back to another earlier batch.
    SKIP = auto()
    RESHUFFLE = auto()  # The rest of an epoch came from another order.


class Slip(NamedTuple):
    kind: Kind
    rank: RankKey
    entry: Entry  # the first wrong batch
    usual: Entry  # the batch of a fault-free run in its place
    source: tuple[RankKey, int] | None  # the rank and the step that the wrong batch belongs to
    repeated: Sequence[int]
    skipped: Sequence[int]
    by_index: bool  # Otherwise the samples are known only by their content.


def slips_in(streams: dict[RankKey, Stream]) -> list[Slip]:
    """Return the first slip of each rank that has one."""
    return [slip for key in streams if (slip := _Search(key, streams).first_slip())]


class _Epoch(NamedTuple):
    start: int
    end: int


class _Source(NamedTuple):
    rank: RankKey
    position: int


class _Search:
    def __init__(self, key: RankKey, streams: dict[RankKey, Stream]) -> None:
        self._key, self._streams = key, streams
        self._stream = stream = streams[key]
        self._ours, self._usual, self._expected = stream.ours, stream.usual[0], stream.expected
        self._has_varied_rows = len({tuple(entry.batch["rows"]) for entry in self._usual}) > 1
        self._starts = self._epoch_starts()

    def first_slip(self) -> Slip | None:
        resume, end = self._stream.resume, min(len(self._ours), len(self._usual))
        if not 0 < resume < end:
            return None
        if self._is_split_anew(resume):
            return self._slip(Kind.SPLIT, resume, _Epoch(0, 0))
        if self._is_drawn_at_random():
            return None
        for epoch in map(_Epoch._make, pairwise([*self._starts, len(self._usual)])):
            positions = range(max(epoch.start, resume), min(epoch.end, end))
            first = next((at for at in positions if not self._is_expected(at)), None)
            if first is not None and (slip := self._slip_in(epoch, first)):
                return slip
        return None

    def _slip_in(self, epoch: _Epoch, at: int) -> Slip | None:
        """Judge an epoch in which the batch `at` is the first that is not known to be right."""
        source, has_repeats = self._source(at), self._has_repeats(epoch)
        is_reshuffled = epoch.start >= self._stream.resume and self._may_shuffle_at(epoch.start)
        skips = source is not None and source.rank == self._key and source.position > at > epoch.start
        if self._has_other_epoch(at) and (at < len(self._expected) or has_repeats) and not skips:
            return self._slip(Kind.EPOCH, at, epoch, source)
        if source and source.rank != self._key and (has_repeats or not is_reshuffled):
            return self._slip(Kind.OTHER_RANK, at, epoch, source)
        if source and source.rank == self._key and not (is_reshuffled or self._is_only_reordered(epoch)):
            return self._slip(self._kind_of_jump(epoch, at, source.position), at, epoch, source)
        if self._ends_early(epoch):
            return self._slip(Kind.SKIP, at, epoch)
        if has_repeats and (at > epoch.start or self._usual[at].begins_pass):
            # A sampler that skips ahead by itself begins a pass too, but a shorter one.
            length = sum(entry.loader_pass is self._ours[at].loader_pass for entry in self._ours[at:])
            restarts = at > epoch.start and self._begins_anew(at) and length > epoch.end - at
            return self._slip(Kind.RESTART if restarts else Kind.RESHUFFLE, at, epoch)
        return None

    def _kind_of_jump(self, epoch: _Epoch, at: int, position: int) -> Kind:
        start = max(start for start in self._starts if start <= position)
        if start != epoch.start and position - start == at - epoch.start > 0:
            return Kind.RESHUFFLE  # It is the right batch of another epoch.
        if position > at:
            return Kind.SKIP
        return Kind.RESTART if position == start or self._matches(at, self._expected, 0) else Kind.REWIND

    # What the fault-free runs show of the program

    def _is_drawn_at_random(self) -> bool:
        if any(entry.loader_pass.get("with_replacement") for entry in self._usual):
            return True
        later = [entry for entry in self._usual[1:] if not entry.begins_pass]
        return not self._stream.by_index and 2 * sum(entry.batch["is_drawn"] for entry in later) > len(later)

    def _epoch_starts(self) -> list[int]:
        """Return where a pass begins, or where the program draws an order for samples that it has seen."""
        candidates = [
            at
            for at, entry in enumerate(self._usual)
            if at and (entry.begins_pass or (entry.batch["is_drawn"] and not self._stream.by_index))
        ]
        starts, seen = [0], set[int]()
        for start, end in pairwise([0, *candidates, len(self._usual)]):
            samples = self._of_all_ranks(0, _Epoch(start, end))
            if start and (self._usual[start].begins_pass or not seen.isdisjoint(samples)):
                starts.append(start)
            seen.update(samples)
        return starts

    def _of_all_ranks(self, run: int | None, epoch: _Epoch) -> list[int]:
        """Return an epoch's samples in a fault-free run, or with None in the job."""
        return [
            sample
            for stream in self._streams.values()
            for sample in stream.samples((stream.ours if run is None else stream.usual[run])[slice(*epoch)])
        ]

    # Single batches

    def _is_expected(self, at: int) -> bool:
        if at >= len(self._expected):
            return False
        ours, expected = self._ours[at], self._expected[at]
        # A data set that keeps an offset of its own has the same samples at other indices.
        if self._has_varied_rows and ours.batch["rows"] == expected.batch["rows"]:
            return True
        return sorted(self._stream.samples([ours])) == sorted(self._stream.samples([expected]))

    def _is_split_anew(self, at: int) -> bool:
        """Return whether a `Subset` has other samples. One of another size may serve to skip ahead."""
        (old, new), *usual = (
            [entry.loader_pass.get("split") for entry in run[at - 1 : at + 1]]
            for run in (self._ours, *self._stream.usual)
        )
        is_constant = all(len(pair) == 2 and pair[0] == pair[1] for pair in usual)
        is_other = old and new and old != new and old[0] == new[0]
        return bool(is_other) and is_constant and not self._is_expected(at)

    def _has_other_epoch(self, at: int) -> bool:
        usual = {run[at].loader_pass.get("epoch") for run in self._stream.usual if at < len(run)}
        ours = self._ours[at].loader_pass.get("epoch")
        return len(usual) == 1 and None not in (*usual, ours) and ours not in usual

    def _begins_anew(self, at: int) -> bool:
        return self._ours[at].begins_pass and self._ours[at].batch.get("position") == 0

    def _may_shuffle_at(self, at: int) -> bool:
        """Return whether the job begins an epoch here, with an order that it may have drawn at random."""
        ours, usual = self._ours[at], self._usual[at]
        if not usual.begins_pass:
            return True
        return ours.begins_pass and ours.batch.get("position") == usual.batch.get("position")

    def _source(self, at: int) -> _Source | None:
        """Return where the batches from `at` on were expected."""
        is_known = at < len(self._expected)
        if not is_known and _surplus([hash(tuple(self._stream.samples([entry]))) for entry in self._usual]):
            return None  # The program repeats batches, so this one may be due again.
        for key, stream in self._streams.items():
            if is_known and key != self._key and self._matches(at, stream.expected, at):
                return _Source(key, at)
        # If all epochs have one order, the job's length tells a jump back from a jump ahead.
        is_short = len(self._ours) < len(self._usual)
        for key in dict.fromkeys([self._key, *self._streams]):
            expected = self._streams[key].expected
            if found := [
                position for position in range(len(expected)) if self._matches(at, expected, position)
            ]:
                goes_back = found[0] == 0 and not is_short
                return _Source(key, min(found, key=lambda p: (goes_back and p > at, abs(p - at), -p)))
        return None

    def _matches(self, at: int, expected: list[Entry], position: int) -> bool:
        if position >= len(expected):
            return False
        for offset in range(min(_BATCHES_IN_A_ROW, len(self._ours) - at, len(expected) - position)):
            ours = self._ours[at + offset]
            if offset and (ours.begins_pass or position + offset in self._starts):
                break  # The next epoch may be right again.
            if self._stream.samples([ours]) != self._stream.samples([expected[position + offset]]):
                return False
        return True

    # Whole epochs

    def _is_only_reordered(self, epoch: _Epoch) -> bool:
        ours, usual = (self._stream.samples(run[slice(*epoch)]) for run in (self._ours, self._usual))
        return sorted(ours) == sorted(usual) and not _surplus(usual)

    def _has_repeats(self, epoch: _Epoch) -> bool:
        """Return whether the epoch has a sample twice, and those of the fault-free runs have not."""
        stream = self._stream
        least = 1 if stream.by_index else 2  # Two samples can have the same content.
        ours, *usual = (_surplus(stream.samples(run[slice(*epoch)])) for run in (self._ours, *stream.usual))
        if any(usual):
            return False
        padding = self._padding(epoch)
        is_shared = padding is not None and _surplus(self._of_all_ranks(None, epoch)) >= padding + least
        return ours >= least or is_shared

    def _padding(self, epoch: _Epoch) -> int | None:
        """Return how many samples pad the ranks' shares of an epoch, or None unless the ranks divide it."""
        runs = [self._of_all_ranks(run, epoch) for run in range(len(self._stream.usual))]
        padding = max(map(_surplus, runs))
        # Ranks that draw from one pool overlap by chance, so a few batches without overlap prove nothing.
        has_sampler = "is_epoch_unset" in self._usual[epoch.start].loader_pass
        is_whole = epoch.end < len(self._usual) and set(runs[0]) == set(self._of_all_ranks(0, self._first))
        return padding if (has_sampler or is_whole) and padding < len(self._streams) else None

    @property
    def _first(self) -> _Epoch:
        return _Epoch(0, [*self._starts, len(self._usual)][1])

    def _ends_early(self, epoch: _Epoch) -> bool:
        """Return whether the job begins its next pass within an epoch of the fault-free runs."""
        starts = {tuple(entry.begins_pass for entry in run) for run in self._stream.usual}
        later = self._ours[max(epoch.start, self._stream.resume) + 1 : epoch.end]
        return len(starts) == 1 and epoch.end < len(self._usual) and any(entry.begins_pass for entry in later)

    def _slip(self, kind: Kind, at: int, epoch: _Epoch, source: _Source | None = None) -> Slip:
        stream = self._stream
        repeated: list[int] = []
        skipped: list[int] = []
        if source and kind is Kind.SKIP:
            skipped = stream.samples(self._expected[at : source.position])
        elif source and kind in (Kind.RESTART, Kind.REWIND) and source.position >= epoch.start:
            repeated = stream.samples(self._ours[at : at + at - source.position])
        elif kind not in (Kind.SPLIT, Kind.SKIP):
            own = stream.samples(self._ours[slice(*epoch)])
            is_divided = self._padding(epoch) is not None
            counts = Counter(self._of_all_ranks(None, epoch) if is_divided else own)
            repeated = [sample for sample in dict.fromkeys(own) if counts[sample] > 1]
            if (
                repeated
                and kind is not Kind.RESTART
                and epoch.end <= len(self._ours)
                and stream.is_repeatable
            ):
                skipped = [s for s in stream.samples(self._usual[slice(*epoch)]) if s not in counts]
        owner = source and (source.rank, self._streams[source.rank].expected[source.position].step)
        return Slip(
            kind, self._key, self._ours[at], self._usual[at], owner, repeated, skipped, stream.by_index
        )


def _surplus(samples: Sequence[int]) -> int:
    return len(samples) - len(set(samples))
