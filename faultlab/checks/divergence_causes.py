"""Explains why replicas differ, from the step in which they began to."""

from __future__ import annotations

from typing import NamedTuple

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import Clue
from faultlab.history.model import Call
from faultlab.protocol.events import Site
from faultlab.training.files import Folder, Read
from faultlab.training.replicas import Copies, Row, had_equal_gradients
from faultlab.wording import at, describe_ranks, listed

_SET_RATES_ALIKE = (
    "Set the learning rate, or step the scheduler, on every rank and from values that are the same on all."
)


class Cause(NamedTuple):
    hint: str | None = None
    evidence: str = ""
    blame: tuple[Site | None, Site | None] = (None, None)
    clue: Clue | None = None


def _line_of(call: Call | None) -> tuple[Site | None, Site | None]:
    return (call.site, call.library) if call else (None, None)


def cause_of(facts: LaunchFacts, copies: Copies, name: str, row: Row) -> Cause:
    """Return the first thing that went into the step and was not the same on all ranks."""
    steps = list(row.values())
    if len({step.number for step in steps}) > 1:
        ahead = max(steps, key=lambda step: step.number)
        behind = [process for process, step in row.items() if step.number < ahead.number]
        return Cause(
            "Let all ranks decide together whether to take a step: all_reduce a flag, or test the gradients "
            "after they are reduced.",
            f"{describe_ranks(behind)} had skipped a step",
            _line_of(ahead.call),
        )
    if not copies.began_equal(row, name) and (
        steps[0].number == 1 or any(step.began_changed for step in steps)
    ):
        return _unequal_before_step(facts, copies, name, row)
    if any(facts.hits(process, step.weights.t) for process, step in row.items()):
        return Cause()  # The fault may have done it, and then the program has no line to change.
    if not copies.is_reduced(row):
        hint = (
            "No gradient was averaged before that step. Call the DDP wrapper and not its `.module`, "
            "and run the last backward pass of a step outside no_sync()."
        )
        if not copies.is_under_ddp:
            return Cause("Reduce the gradients before every step.")
        batches = (b for process, step in row.items() for b in process.state.batches.get(step.weights, ()))
        bypass = next((Site(*batch["bypass"]) for batch in batches if "bypass" in batch), None)
        return Cause(hint, blame=(bypass, None))
    if len(rates := dict.fromkeys(step.samples["rates"] for step in steps)) > 1:
        return Cause(
            _SET_RATES_ALIKE,
            f"the ranks' learning rates in that step were {listed(list(rates))}",
            _partial_scheduler_step(row),
            "rates differ",
        )
    if not had_equal_gradients(row):
        return _unequal_gradients(copies, row)
    if len({step.samples["optimizer"][0] for step in steps}) > 1:
        return Cause(
            "Load or reset the optimizer's state in the same way on every rank.",
            "the gradients were equal in that step, and the optimizers' states were not",
        )
    return Cause()


def _partial_scheduler_step(row: Row) -> tuple[Site | None, Site | None]:
    """Return the line at which only some of the ranks have stepped a scheduler."""
    lines = [
        {(call.site, call.library) for call in process.state.restores if call.what == "scheduler step"}
        for process in row
    ]
    partial = set.union(*lines) - set.intersection(*lines)
    return partial.pop() if len(partial) == 1 else (None, None)


def _unequal_gradients(copies: Copies, row: Row) -> Cause:
    reductions = [call for call in row[copies.holders[0]].exchanges if call.op == "all_reduce"]
    by_hand = [call for call in reductions if not call.detail.get("native")]
    evidence = "the gradients still differed after they were reduced"
    if copies.is_under_ddp or not by_hand:
        return Cause("Whatever changes a gradient after backward() must do so alike on every rank.", evidence)
    largest = max(by_hand, key=lambda call: len(call.detail.get("shapes", [()])[0]))
    # If there was an earlier step, the same reduction had worked in it.
    is_first = row[copies.holders[0]].number == 1
    return Cause(
        "all_reduce works in place. Make sure that its result is in `.grad` by the time of the step, and "
        "that no rank changes it on its own.",
        evidence + at(largest.site, largest.library),
        _line_of(largest if is_first else None),
    )


def _unequal_before_step(facts: LaunchFacts, copies: Copies, name: str, row: Row) -> Cause:
    if reads := _partial_load(facts, row):
        readers = describe_ranks(read.call.process for read in reads)
        return Cause(
            "Load the weights on every rank, or broadcast them after the load.",
            f"only {readers} had loaded {reads[0].path}{at(*_line_of(reads[0].call))}",
            _line_of(reads[0].call),
        )
    first = row[copies.holders[0]]
    if first.number > 1:
        changed = [process for process, step in row.items() if step.began_changed]
        return Cause(
            "Whatever changes the weights between steps must do so alike on every rank.",
            f"something other than the optimizer had changed the weights of {describe_ranks(changed)}",
        )
    broadcasts = [call for call in first.exchanges if call.op == "broadcast"]
    if copies.is_under_ddp or copies.carries(broadcasts, copies.replicas):
        sync = "the model is wrapped in DDP" if copies.is_under_ddp else "they are broadcast"
        return Cause(
            f"Initialize and load the weights before {sync}, or do so alike on every rank.",
            "the weights differed before the first step",
        )
    return Cause(
        "Broadcast the weights from one rank before the first step, or build the model from the same seed on "
        "every rank.",
        "the ranks reduce its gradient, but their weights differed before the first step",
        (copies.site(name), None),
    )


def _partial_load(facts: LaunchFacts, row: Row) -> list[Read]:
    """Return the reads of saved weights just before the step, if only some of the ranks made one."""
    reads = []
    for read in Folder([each.launch for each in facts.so_far]).reads:
        step, content = row.get(read.call.process), read.file.content if read.file else None
        if step and content and step.weights.are_in(content):
            since_s = step.previous.t if step.previous else 0.0
            if since_s < read.call.t < step.weights.t:
                reads.append(read)
    return reads if len({read.call.process for read in reads}) < len(row) else []
