"""Reports samples that were trained on too often or not at all: by two ranks, or because of a resume.

The first is the `samples` check. The second is part of `resume`, and leaves out the lost steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Finding, Note, Untested
from faultlab.history.model import Process
from faultlab.protocol.events import Site
from faultlab.training.ledger import Ledger
from faultlab.training.model import Attempt, Training
from faultlab.training.slips import Kind, Slip, slips_in
from faultlab.wording import counted, describe_ranks, listed

_MOST_INDICES = 8
_MOST_RANKS = 4
_RESUMES = {1: "a resume", 2: "a second resume", 3: "a third resume"}
_TITLES = {
    Kind.SPLIT: "a resume draws the split of the data set anew",
    Kind.EPOCH: "the sampler is in the wrong epoch after a resume",
    Kind.OTHER_RANK: "a rank resumes with another rank's samples",
    Kind.RESTART: "a resume starts the epoch's data again",
    Kind.REWIND: "a resume repeats samples",
    Kind.SKIP: "a resume skips samples",
    Kind.RESHUFFLE: "a resume reshuffles the rest of the epoch",
}
_HINTS = {
    Kind.SPLIT: "Make the split the same in every launch: give it a generator with a fixed seed, or save it.",
    Kind.OTHER_RANK: "Each rank has its own position in the data. Give each rank back the one that it had.",
    Kind.RESTART: "Go on from the batch after the checkpoint's, and not from the first one.",
    Kind.REWIND: "The position that the job resumes from is behind the batches that it had trained on.",
    Kind.SKIP: "Pass over only the batches that were trained on before the save, and only in that epoch.",
    Kind.RESHUFFLE: (
        "The interrupted epoch needs the order that it had before, and the position in it. Restore "
        "whatever that order was made from."
    ),
}
_COUNT_FROM_START = (
    "The first resume was right, so look at the position that a resumed job saves: it must include the "
    "batches from before that resume."
)
_BY_GLOBAL_RANK = "Divide the data by the global rank and the world size, and not by the local rank."


def check_samples(facts: LaunchFacts) -> Results:
    if not (facts.expect.distinct_samples and facts.ran_as_written):
        return
    pairs = ranks_with_same_samples(Training([facts.launch]))
    if pairs is None:
        yield Untested(
            "not-observed", "`distinct_samples` was not tested: no two ranks were seen to get batches"
        )
    elif pairs:
        fetch = next((call for call in pairs[0][1].calls if call.op == "batch"), None)
        yield facts.finding(
            "samples",
            f"{describe_ranks(pairs[0])} train on the same samples in every step",
            kind="",
            code="ranks-share-samples",
            processes=[process for pair in pairs for process in pair],
            calls=[fetch] if fetch else (),
            hint=_BY_GLOBAL_RANK,
        )


def ranks_with_same_samples(training: Training) -> list[tuple[Process, Process]] | None:
    """Return the pairs of ranks whose batches are equal, or None unless two ranks' batches are known."""
    ledger, fed = Ledger(training, ()), {}
    for attempt in training.attempts[:1]:
        for key, steps in attempt.taken.items():
            batches = [entry.batch for entry in ledger.entries(steps)]
            if samples := [list(batch.get("indices") or batch["rows"]) for batch in batches]:
                fed[attempt.processes[key]] = samples
    pairs = [(one, other) for one, other in combinations(fed, 2) if fed[one] == fed[other] and any(fed[one])]
    return pairs if len(fed) > 1 else None


def findings(
    facts: LaunchFacts, training: Training, fault_free: Sequence[Training], *, may_skip: bool = False
) -> Results:
    """Report the first attempt that slipped. Later ones inherit its slip.

    `may_skip` says that the job may have skipped steps, and so their samples. That moves all later batches.
    """
    if not (fault_free and training.rule.has_optimizer):
        return
    ledger = Ledger(training, fault_free)
    for number, attempt in enumerate((each for each in training.attempts if each.resumed_from), 1):
        if not any(attempt.taken.values()):
            continue
        if attempt.processes.keys() != fault_free[0].progress.keys():
            yield Note("the samples were not compared, as the number of ranks has changed")
            return
        streams = ledger.streams(attempt)
        if not streams:
            yield Note("the samples were not compared, as faultlab could not tell which were trained on")
            return
        slips = [slip for each in streams for slip in slips_in(each)]
        if slips := [slip for slip in slips if slip.kind is Kind.SPLIT or not may_skip]:
            slips.sort(key=lambda slip: (slip.entry.step, slip.kind.value, slip.rank))
            yield _finding(facts, attempt, number, slips)
            return


def skips_in_later_pass(training: Training, fault_free: Sequence[Training]) -> bool:
    """Return whether the first attempt that slipped did so by dropping the first batches of a later pass."""
    ledger = Ledger(training, fault_free)
    attempts = (each for each in training.attempts if each.resumed_from and any(each.taken.values()))
    for streams in (streams for attempt in attempts for streams in ledger.streams(attempt)):
        if slips := slips_in(streams):
            slip = slips[0]
            stream, entry = streams[slip.rank], slip.entry
            is_later = entry.begins_pass and entry.loader_pass is not stream.ours[stream.resume].loader_pass
            is_ahead = entry.batch.get("position", 0) > slip.usual.batch.get("position", 0)
            return slip.kind is Kind.SKIP and is_later and is_ahead
    return False


def _finding(facts: LaunchFacts, attempt: Attempt, resumes: int, slips: list[Slip]) -> Finding:
    first, ranks = slips[0], {slip.rank[1] for slip in slips}
    resume = _RESUMES.get(resumes, f"resume {resumes}")
    # If the job also skips to a wrong batch, the cause is a wrong count, which `set_epoch` only passes on.
    is_miscounted = first.entry.batch.get("position") not in (0, first.usual.batch.get("position"))
    line = (
        first.entry.loader_pass.get("set_epoch") if first.kind is Kind.EPOCH and not is_miscounted else None
    )
    return facts.finding(
        "resume",
        f"after {resume} from step {attempt.steps_inherited}, {_what_happened(first)}",
        kind="samples",  # One bug shows in different ways, depending on where in an epoch the job is killed.
        code="samples",
        title=_TITLES[first.kind],
        blame=(Site(*line) if line else None, None),
        processes=[process for process in facts.ranks if process.rank in ranks],
        detail=[text for slip in slips[:_MOST_RANKS] for text in _evidence(slip)],
        hint=_hint(first, resumes),
    )


def _what_happened(slip: Slip) -> str:
    rank, step = f"rank {slip.rank[1]}", f"step {slip.entry.step}"
    if slip.kind is Kind.SPLIT:
        return f"{rank} trains on another subset of the data set than before"
    if slip.kind is Kind.EPOCH:
        found, wanted = (entry.loader_pass.get("epoch") for entry in (slip.entry, slip.usual))
        return f"the sampler of {rank} is in epoch {found} in {step}, and not in epoch {wanted}"
    if slip.kind is Kind.OTHER_RANK and slip.source:
        return f"{rank} trains on the samples of rank {slip.source[0][1]} from {step} on"
    if slip.kind is Kind.SKIP:
        return f"samples are skipped: {rank} " + (
            f"goes on in {step} with the batch of step {slip.source[1]}"
            if slip.source
            else f"ends the epoch of {step} early"
        )
    if slip.source and slip.kind is not Kind.RESHUFFLE:
        how = f"goes back in {step} to the batch of step {slip.source[1]}"
    elif slip.kind is Kind.RESTART:
        how = f"begins a new pass over its data in {step}, in the middle of an epoch"
    else:
        how = f"goes on with the epoch in another order from {step} on"
    return f"samples are trained on again: {rank} {how}"


def _evidence(slip: Slip) -> list[str]:
    rank, lines = f"rank {slip.rank[1]}", []
    if slip.source and slip.kind in (Kind.EPOCH, Kind.OTHER_RANK, Kind.RESHUFFLE):
        (_, owner), step = slip.source
        lines.append(f"in step {slip.entry.step}, {rank} got the batch that rank {owner} has in step {step}")
    for verb, samples in (("repeated", slip.repeated), ("skipped", slip.skipped)):
        if samples:
            lines.append(f"{rank} {verb} {describe_samples(samples, by_index=slip.by_index)}")
    return lines


def describe_samples(samples: Sequence[int], *, by_index: bool) -> str:
    count = counted(len(samples), "sample")
    if not by_index:
        return f"{count}, known by their content"
    shown = [str(index) for index in samples[:_MOST_INDICES]]
    more = len(samples) - len(shown)
    return f"{count}, by index: {listed([*shown, f'{more:,} more'] if more else shown)}"


def _hint(slip: Slip, resumes: int) -> str:
    if slip.kind is Kind.EPOCH:
        found, wanted = slip.entry.loader_pass, slip.usual.loader_pass.get("epoch")
        if found.get("is_epoch_unset"):
            return "Call the sampler's set_epoch with the restored epoch before iterating over the loader."
        return f"The sampler's epoch must go on from the checkpoint: here it should be {wanted}."
    if resumes > 1 and slip.kind in (Kind.RESTART, Kind.REWIND):
        return _COUNT_FROM_START
    return _HINTS[slip.kind]
