"""The two checks on a model's weights.

- `divergence`: parameters that should be equal on several ranks are not. `training/replicas.py` decides which
  those are, and `divergence_causes.py` explains a difference.
- `finite`: final or saved weights hold NaN or infinity.

A check that finds nothing to compare makes the run invalid only if the scenario asked for it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.divergence_causes import Cause, cause_of
from faultlab.checks.final_state import blame_fault, is_last_chance
from faultlab.findings import Checked, Finding, Note, Severity, Untested
from faultlab.grouping import grouped, minority
from faultlab.history.model import Call, Launch, Process, Weights
from faultlab.protocol.events import DIGEST_LENGTH, UNREADABLE_DIGEST, FileContent
from faultlab.protocol.points import path_of
from faultlab.training.files import title_of
from faultlab.training.model import Training
from faultlab.training.replicas import Copies, Outcome, Replicas, Row
from faultlab.training.stops import save_turns
from faultlab.wording import at, counted, describe_ranks, listed

NO_REPLICAS = Untested(
    "no-replicas",
    "`replicas_agree` was not tested: no two ranks were seen to hold a parameter under DDP, or to reduce "
    "its gradient",
)
_UNDECIDED = "differ, and faultlab did not see whether the job would have averaged them"
_PERIODIC = Note("the job averages its replicas only now and then, and they differ after its last step")
_ABANDONED = "If the ranks are not meant to end with models of their own, reduce the gradients in every step."
_UNSAVED = (
    "If the ranks are meant to train one model, wrap it in DistributedDataParallel or all_reduce every "
    "gradient. Otherwise, save each rank's copy."
)
_MOST_SIDES = 4  # Every rank may have another value, and the message is one sentence.


def check_divergence(facts: LaunchFacts) -> Results:
    if not facts.expect.replicas_agree:
        return
    replicas = Replicas(facts.launch)
    outcomes = _outcomes(facts, replicas)
    # Ranks that a fault stopped drop their wrappers at different steps.
    finished = functools.cache(lambda *ranks: _finished(facts, list(ranks)))
    unstepped = [(name, digests) for name, digests in replicas.unstepped() if finished(*digests)]
    different = [(copies, outcome) for copies, outcome in outcomes if outcome.state == "different"]
    states = {outcome.state for _, outcome in outcomes}
    if different:
        yield _difference(facts, different)
    elif unequal := [(name, digests) for name, digests in unstepped if len(set(digests.values())) > 1]:
        name, digests = unequal[0]
        cause = Cause("No optimizer updates it. Make the same change to it on every rank, or broadcast it.")
        yield _finding(facts, "DDP's replicas differ at the end", name, digests, cause, count=len(unequal))
    elif "undecided" in states:
        name = next(outcome.name for _, outcome in outcomes if outcome.state == "undecided")
        text = f"`replicas_agree` was not tested: the replicas of {name} {_UNDECIDED}"
        untested = Untested("stopped" if facts.launch.stopped else NO_REPLICAS.code, text)
        yield untested if _is_due(facts, "replicas_agree") else Note(text)
    elif "abandoned" in states and facts.is_harmless:
        abandoned = [(copies, outcome) for copies, outcome in outcomes if outcome.state == "abandoned"]
        yield _difference(facts, abandoned, severity="warning")
    elif outcomes or unstepped:
        yield Checked("replicas agree")
        if "periodic" in states and _finished(facts, facts.ranks):
            yield _PERIODIC
    elif _is_due(facts, "replicas_agree") and not any(_has_replicas(each.launch) for each in facts.earlier):
        yield NO_REPLICAS
    if not different:
        yield from _unsaved_copies(facts, replicas)


def _is_due(facts: LaunchFacts, key: str) -> bool:
    """Return whether the scenario asked for a check, and no later launch could still make up for this one."""
    return facts.expect.asks_for(key) and is_last_chance(facts)


def _finished(facts: LaunchFacts, ranks: list[Process]) -> bool:
    """Return whether the ranks ran to the program's end. One that was sent a signal may have left early."""
    if any(facts.fault(hit).effect.signal for rank in ranks for hit in facts.hits(rank)):
        return False
    if all(rank.was_cut_off for rank in ranks):
        return _has_shown_its_routine(facts, ranks)
    return all(p.exit and p.exit.code == 0 and not p.exit.ended_as for p in ranks)


def _has_shown_its_routine(facts: LaunchFacts, ranks: list[Process]) -> bool:
    """Return whether ranks were stopped at one step, after a whole stretch from one save to the next.

    A job that averages its replicas only now and then has done so in that time.
    """
    steps = {sum(bool(weights.step) for weights in rank.state.weights) for rank in ranks}
    return len(steps) == 1 and len(save_turns(Training([facts.launch]), any_kind=True)) > 1


def _has_replicas(launch: Launch) -> bool:
    replicas = Replicas(launch)
    return any(copies.replicas for copies in replicas.copies) or any(replicas.unstepped())


def _outcomes(facts: LaunchFacts, replicas: Replicas) -> list[tuple[Copies, Outcome]]:
    """Return what became of each replica. A short relaunch of local SGD may end before it averages."""
    found = [
        (copies, outcome)
        for copies in replicas.copies
        for outcome in copies.outcomes(has_finished=_finished(facts, copies.holders))
    ]
    if all(outcome.state in ("equal", "periodic") for _, outcome in found):
        return found
    launches = [earlier.launch for earlier in facts.earlier]
    launches += [launch for baseline in facts.baselines[:1] for launch in baseline.launches]
    others = (copies for launch in launches for copies in Replicas(launch).copies)
    averaged = {name for copies in others if copies.replicas and copies.is_averaged for name in copies.names}
    return [
        (copies, Outcome(outcome.name, "periodic"))
        if outcome.name in averaged and outcome.row and not copies.is_reduced(outcome.row)
        else (copies, outcome)
        for copies, outcome in found
    ]


def _difference(
    facts: LaunchFacts, found: list[tuple[Copies, Outcome]], severity: Severity = "failure"
) -> Finding:
    """Return one finding for all parameters that differ, about the one that did so first."""
    rows = [(copies, outcome.name, outcome.row) for copies, outcome in found if outcome.row]
    copies, name, row = min(rows, key=lambda item: _number_of(item[2]))
    subject = "DDP's replicas" if copies.is_under_ddp else "the replicas"
    return _finding(
        facts,
        f"{subject} differ from step {_number_of(row)} on",
        name,
        {process: copies.digest(step.weights, name) for process, step in row.items()},
        cause_of(facts, copies, name, row) if severity == "failure" else Cause(_ABANDONED),
        row=row,
        count=len({name for _, name, _ in rows}),
        severity=severity,
    )


def _number_of(row: Row) -> int:
    return max(step.number for step in row.values())


def _finding(
    facts: LaunchFacts,
    headline: str,
    name: str,
    digests: dict[Process, str],
    cause: Cause,
    *,
    count: int,
    row: Row | None = None,
    severity: Severity = "failure",
) -> Finding:
    sides = sorted(grouped(digests, digests.__getitem__), key=len)
    ranks = listed([describe_ranks(side) for side in sides[:_MOST_SIDES]])
    first = next(iter(row.values())) if row else None
    t = first.weights.t if first else facts.launch.end
    more = [f"the same holds for {counted(count - 1, 'more parameter')}"] if count > 1 else []
    finding = facts.finding(
        "divergence",
        f"{headline}: {name} is not the same on {ranks}",
        t=t,
        kind="replicas differ",
        code="replicas-differ",
        severity=severity,
        blame=cause.blame,
        processes=digests,
        culprits=minority(sides) or [process for process in digests if facts.hits(process, t)],
        calls=[first.call] if first and first.call else [],
        detail=[*filter(None, [cause.evidence]), *more],
        hint=cause.hint,
    )
    return replace(finding, clue=cause.clue)


def _unsaved_copies(facts: LaunchFacts, replicas: Replicas) -> Iterator[Finding]:
    """Warn of a parameter that began equal and is never reduced, if only one rank's copy is ever saved.

    That is how a forgotten DDP wrapper looks. It is no failure, as the other copies may not be wanted.
    """
    contents = [content for process in facts.launch.processes for content in process.state.contents.values()]
    saved = {digest for content in contents for digest in content.digests.values()}
    if not (saved and facts.is_harmless and _finished(facts, facts.ranks)):
        return
    replicated = {name for copies in replicas.copies for name in copies.replicas}
    for copies in replicas.copies:
        if not copies.rows or copies.is_averaged:
            continue
        for name in copies.names:
            if name in replicated or not copies.differs(copies.last, name):
                continue
            if not copies.began_equal(copies.rows[0], name):
                continue
            rows = [row for row in copies.rows if copies.differs(row, name)]
            savers = {
                p for row in rows for p, step in row.items() if copies.digest(step.weights, name) in saved
            }
            if len(savers) == 1:
                evidence = f"it began equal, is never reduced, and only {savers.pop().name} saves it"
                yield _finding(
                    facts,
                    "the ranks train separate copies, of which one is saved",
                    name,
                    {p: copies.digest(step.weights, name) for p, step in copies.last.items()},
                    Cause(_UNSAVED, evidence, (copies.site(name), None)),
                    row=rows[0],
                    count=1,
                    severity="warning",
                )
                return


NO_WEIGHTS = Untested(
    "no-weights", "`finite` was not tested: no optimizer took a step, and no tensor was saved"
)


class _Spoiled(NamedTuple):
    """A parameter that training made NaN or infinite."""

    name: str
    process: Process
    weights: Weights
    step: int  # how many steps the process had taken


def check_finite(facts: LaunchFacts) -> Results:
    if not facts.expect.finite:
        return
    spoiled = [found for process in facts.launch.ranks for found in _spoiled(process)]
    launches = [each.launch for each in facts.so_far]
    launches += [launch for baseline in facts.baselines for launch in baseline.launches]
    has_model = any(process.state.weights for launch in launches for process in launch.ranks)
    saved = sorted(
        _saved_weights(facts.launch, spoiled) if has_model else _saved_nans(facts.launch),
        key=lambda item: item[0].t,
    )
    # A rank that stops with an error when it sees a NaN has no final weights.
    finished = [rank for rank in facts.ranks if rank.was_cut_off or (rank.exit and rank.exit.code == 0)]
    final = {rank: found for rank in finished if (found := _spoiled_at_end(rank, spoiled))}
    if saved:
        write, name, value = saved[0]
        path = title_of(path_of(write.op) or "")
        place = f"{name} in {path}" if name else path
        effect = f"{write.process.name} saved {value}: {place}{at(write.site, write.library)}"
        if has_model or facts.expect.asks_for("finite"):
            yield _non_finite_finding(facts, effect, "saved", [write.process], [write], spoiled)
        else:
            yield Note(f"{effect}; no optimizer took a step, so that may not be a weight")
    elif final:
        name, value = next(iter(final.values()))
        effect = f"the final weights of {describe_ranks(final)} hold {value}: {name}"
        yield _non_finite_finding(facts, effect, "final", list(final), [], spoiled)
    elif _has_weights(facts.launch):
        yield Checked("weights are finite" if has_model else "saved tensors hold no NaN")
    elif _is_due(facts, "finite") and not any(_has_weights(each.launch) for each in facts.earlier):
        yield NO_WEIGHTS


def _has_weights(launch: Launch) -> bool:
    states = [process.state for process in launch.processes]
    is_read = any(weights.digests.strip(UNREADABLE_DIGEST) for state in states for weights in state.weights)
    return is_read or any(content.tensors for state in states for content in state.contents.values())


def _spoiled(process: Process) -> Iterator[_Spoiled]:
    """Yield every record of a parameter that is not finite, except for a mask.

    A mask holds an infinity from its first record on, with no bad gradient to explain that.
    """
    if not any(weights.non_finite for weights in process.state.weights):
        return
    seen: set[str] = set()
    masks: set[str] = set()
    steps = 0
    for weights in process.state.weights:
        steps += bool(weights.step)
        for name, value in weights.non_finite.items():
            if name not in seen and (not weights.step or weights.step["gradients"]):
                masks.add(name)
            if value == "NaN" or name not in masks:
                yield _Spoiled(name, process, weights, steps)
        seen.update(weights.parameters.names)


def _spoiled_at_end(process: Process, spoiled: list[_Spoiled]) -> tuple[str, str] | None:
    """Return the name and the bad value of a parameter that its last step left bad, and nothing repaired."""
    records = process.state.weights
    for name in dict.fromkeys(found.name for found in spoiled if found.process is process):
        last = next(w for w in reversed(records) if name in w.parameters.names)
        stepped = next((w for w in reversed(records) if w.step and name in w.parameters.names), last)
        if name in last.non_finite and name in stepped.non_finite:
            return name, last.non_finite[name]
    return None


def _non_finite_files(launch: Launch) -> Iterator[tuple[Call, FileContent]]:
    for process in launch.processes:
        yield from (
            (write, content) for write, content in process.state.contents.items() if content.non_finite
        )


def _saved_nans(launch: Launch) -> Iterator[tuple[Call, str, str]]:
    for write, content in _non_finite_files(launch):
        yield from ((write, name, value) for name, value in content.non_finite.items() if value == "NaN")


def _saved_weights(launch: Launch, spoiled: list[_Spoiled]) -> Iterator[tuple[Call, str, str]]:
    """Yield the write, the entry and the kind of value for each saved part of a model that is not finite.

    An entry is a parameter if it has the bytes or the key of one that went bad, and a buffer if it has the
    key of one. Anything else may be a mask, a loss history or a bad batch. An infinite buffer is a bound.
    """
    records = {weights: weights.by_name for weights in {found.weights for found in spoiled}}
    digests = {records[found.weights][found.name] for found in spoiled}
    parameters = {_key_of(found.name) for found in spoiled}
    layouts = {weights.parameters for process in launch.ranks for weights in process.state.weights}
    buffers = {_key_of(name) for layout in layouts for name in layout.buffers}
    flat_since_s = min((weights.t for weights in records if _is_flattened(weights)), default=inf)
    for write, content in _non_finite_files(launch):
        for name, value in content.non_finite.items():
            parts = name.split(".")
            keys = {".".join(parts[start:]) for start in range(len(parts))}
            is_parameter = content.tensors.get(name, "")[-DIGEST_LENGTH:] in digests or keys & parameters
            is_unflattened = flat_since_s < write.t and len(content.non_finite) > 1
            if is_parameter or (value == "NaN" and (keys & buffers or is_unflattened)):
                yield write, name, value


def _key_of(name: str) -> str:
    """Return the key that a recorded name, such as "Net.fc.weight #2", has in its model's state_dict."""
    return name.partition(" #")[0].partition(".")[2] or name


def _is_flattened(weights: Weights) -> bool:
    """Return whether the optimizer updates flat shards, as under FSDP1. Those are saved in another form."""
    return bool(weights.parameters.shapes) and all(len(shape) == 1 for shape in weights.parameters.shapes)


def _non_finite_finding(
    facts: LaunchFacts,
    effect: str,
    kind: str,
    ranks: list[Process],
    calls: list[Call],
    spoiled: list[_Spoiled],
) -> Finding:
    """Return a finding that names the first weight which was not finite, and the fault before that."""
    first = min(spoiled, key=lambda found: (found.step, found.weights.t), default=None)
    t = first.weights.t if first else calls[0].t
    victims, cause = blame_fault(facts, facts.latest_harm(t))
    detail, step = [], None
    if first and first.weights.step:
        detail = [f"{first.name} on {first.process.name} was the first, after its step {first.step}"]
        step = next((c for c in reversed(first.process.calls) if c.op == "step" and c.t <= t), None)
    return facts.finding(
        "finite",
        cause + effect,
        t=t,
        kind=kind,
        code="non-finite-weights",
        blame=(step.site, step.library) if step else (None, None),
        processes=ranks,
        culprits=victims or ranks,
        calls=calls,
        detail=detail,
    )
