"""Finds a split or a shuffle that the job makes by hand, and makes anew in each launch.

`slips.py` knows samples by their indices and a split by its `Subset`. Neither changes if the job shuffles a
list of files and then takes a part of it. The content of the samples shows that, unless they are augmented.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from faultlab.training.ledger import Ledger, Stream
from faultlab.training.model import RankKey
from faultlab.training.restarts import Loss, Restart
from faultlab.training.slips import slips_in
from faultlab.wording import counted

_Streams = dict[RankKey, Stream]
_HINT = "Make the {} the same in every launch: draw it from a generator with a fixed seed, or save it."


def losses(restart: Restart) -> Iterator[Loss]:
    for streams in Ledger(restart.training, restart.fault_free).streams(restart.attempt):
        if slips_in(streams):
            return
        views = [streams, *filter(None, [_by_content(streams)])]
        if new := next(filter(None, (_held_out(view) for view in views)), None):
            evidence = f"it trains on {counted(len(new), 'sample')} that an uninterrupted run holds out"
            clause, hint = "and split its data set anew", _HINT.format("split")
            yield Loss("samples", "split", restart.attempt, list(streams), clause, [evidence], hint)
        elif slips := [slip for view in views[1:] for slip in slips_in(view) if slip.repeated]:
            first, ranks = slips[0], [slip.rank for slip in slips]
            evidence = (
                f"from step {first.entry.step} on, the indices of rank {first.rank[1]} stand for other "
                f"samples, so it repeats {counted(len(first.repeated), 'sample')} within the epoch"
            )
            clause, hint = "and shuffled its data set anew", _HINT.format("order")
            yield Loss("samples", "order", restart.attempt, ranks, clause, [evidence], hint)


def _by_content(streams: _Streams) -> _Streams | None:
    """Return streams that have indices without them, if the content of all their samples is known."""
    lists = (entries for stream in streams.values() for entries in (stream.ours, *stream.usual))
    batches = [entry.batch for entries in lists for entry in entries]
    has_rows = all(batch["rows"] for batch in batches) and len({batch["is_fed"] for batch in batches}) == 1
    if not (has_rows and all(stream.by_index for stream in streams.values())):
        return None
    return {key: replace(stream, by_index=False) for key, stream in streams.items()}


def _held_out(streams: _Streams) -> set[int]:
    """Return the samples that the job trains on after its resume, and that no fault-free epoch has."""
    usual = Counter(sample for stream in streams.values() for sample in stream.samples(stream.usual[0]))
    resumed = {
        sample
        for stream in streams.values()
        for sample in stream.samples(stream.ours[stream.resume : len(stream.usual[0])])
    }
    # If a sample comes only once, there may be more to come. If none is known, the job makes up its samples.
    if min(usual.values(), default=0) < 2 or resumed.isdisjoint(usual):
        return set()
    if not all(stream.is_repeatable for stream in streams.values()):
        return set()
    new = resumed - usual.keys()
    # Fewer samples than a step takes may be those that `drop_last` had left out.
    step = sum(len(stream.samples(stream.usual[0][:1])) for stream in streams.values())
    return new if len(new) >= step else set()
