"""The two checks on a model's weights.

- `divergence`: parameters that DDP replicates differ between the members of its group.
- `finite`: final or saved weights hold NaN or infinity.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import blame_fault, is_last_chance
from faultlab.findings import Finding, Untested
from faultlab.grouping import grouped, minority
from faultlab.history.model import Call, Group, Launch, Process
from faultlab.protocol.events import UNREADABLE_DIGEST
from faultlab.protocol.points import path_of
from faultlab.training.files import title_of
from faultlab.training.model import has_succeeded, latest_weights
from faultlab.training.saves import is_named_as_log, words_of
from faultlab.wording import at, describe_ranks, listed

NO_REPLICAS = Untested(
    "no-replicas", "`replicas_agree` was not tested: no two ranks were seen to hold a parameter under DDP"
)
_NOT_AVERAGED = (
    "No gradient was averaged before that step. Call the DDP wrapper and not its `.module`, "
    "and run the last backward pass of a step outside no_sync()."
)
_MOST_SIDES = 4  # Every rank may have another value, and the message is one sentence.


class _Value(NamedTuple):
    """One rank's value of a parameter at one moment."""

    digest: str
    t: float
    step: int  # from 1, or 0 for the moment at which the DDP wrapper was dropped


_Replicas = dict[Process, list[_Value]]


def check_divergence(facts: LaunchFacts) -> Results:
    if not facts.expect.replicas_agree:
        return
    diverged = []
    for (_, name, _), replicas in _replicated_parameters(facts.launch).items():
        if values := _values_at_divergence(replicas):
            diverged.append((name, values))
    if diverged:
        name, values = min(diverged, key=lambda item: next(iter(item[1].values())).step)
        yield _divergence_finding(facts, name, values, len(diverged))
    elif is_last_chance(facts) and not any(_replicated_parameters(f.launch) for f in facts.so_far):
        yield NO_REPLICAS


def _replicated_parameters(launch: Launch) -> dict[tuple[Group, str, bool], _Replicas]:
    """Return each parameter that several ranks hold, by its group, its name and whether it is optimized."""
    found: dict[tuple[Group, str, bool], _Replicas] = defaultdict(lambda: defaultdict(list))
    succeeded = has_succeeded(launch)
    for process in launch.ranks:
        steps, has_finished = 0, succeeded and process.exit and process.exit.code == 0
        for weights in process.state.weights:
            if weights.step:
                steps += 1
            elif not has_finished:  # Ranks that a fault stopped drop their wrappers at different steps.
                continue
            step = steps if weights.step else 0
            for (name, digest), group in zip(
                weights.by_name.items(), weights.parameters.groups, strict=False
            ):
                if group and digest != UNREADABLE_DIGEST:
                    found[group, name, step > 0][process].append(_Value(digest, weights.t, step))
    return {key: replicas for key, replicas in found.items() if len(replicas) > 1}


def _values_at_divergence(replicas: _Replicas) -> dict[Process, _Value] | None:
    """Return the values just after the replicas last agreed, or None if they agree in the end.

    Replicas that are averaged only now and then, as in local SGD, may differ in between.
    """
    agrees = [len({value.digest for value in row}) == 1 for row in zip(*replicas.values(), strict=False)]
    if agrees[-1]:
        return None
    first = max((index + 1 for index, is_equal in enumerate(agrees) if is_equal), default=0)
    return {process: values[first] for process, values in replicas.items()}


def _divergence_finding(facts: LaunchFacts, name: str, values: dict[Process, _Value], count: int) -> Finding:
    sides = sorted(grouped(values, lambda process: values[process].digest), key=len)
    process, first = next(iter(values.items()))
    when = f"from step {first.step} on" if first.step else "at the end"
    step = next((call for call in reversed(process.calls) if call.op == "step" and call.t <= first.t), None)
    since = max((weights.t for weights in process.state.weights if weights.t < first.t), default=0.0)
    calls_in_step = (call for call in process.calls if since < call.t <= first.t)
    was_averaged = any(call.op == "all_reduce" and call.detail.get("native") for call in calls_in_step)
    ranks = listed([describe_ranks(side) for side in sides[:_MOST_SIDES]])
    return facts.finding(
        "divergence",
        f"DDP's replicas differ {when}: {name} is not the same on {ranks}",
        t=first.t,
        kind="replicas differ",
        processes=values,
        culprits=minority(sides) or [p for p in values if facts.hits(p, first.t)],
        calls=[step] if step and first.step else [],
        detail=[f"{count - 1:,} more parameters differ"] if count > 2 else [],
        hint=None if was_averaged or not first.step else _NOT_AVERAGED,
    )


NO_WEIGHTS = Untested(
    "no-weights", "`finite` was not tested: no optimizer took a step, and no tensor was saved"
)
# Masks, bounds and records of losses hold NaN or infinity on purpose.
_NOT_WEIGHTS = frozenset({
    "mask", "masks", "masked", "causal", "best", "loss", "losses", "metric", "metrics", "history",
    "min", "max",
})  # fmt: skip


def check_finite(facts: LaunchFacts) -> Results:
    if not facts.expect.finite:
        return
    saved = list(_saved_non_finite(facts.launch))
    # A rank that stops with an error when it sees a NaN has no final weights.
    finished = [rank for rank in facts.ranks if rank.exit and rank.exit.code == 0]
    final = {rank: w.non_finite for rank in finished for w in latest_weights([rank]) if w.non_finite}
    if saved:
        write, name, value = min(saved, key=lambda item: item[0].t)
        path = title_of(path_of(write.op) or "")
        place = f"{name} in {path}" if name else path
        effect = f"{write.process.name} saved {value}: {place}{at(write.site, write.library)}"
        yield _non_finite_finding(facts, effect, "saved", [write.process], [write])
    elif final:
        name, value = next(item for non_finite in final.values() for item in non_finite.items())
        effect = f"the final weights of {describe_ranks(final)} hold {value}: {name}"
        yield _non_finite_finding(facts, effect, "final", list(final), [])
    elif is_last_chance(facts) and not any(_has_weights(each.launch) for each in facts.so_far):
        yield NO_WEIGHTS


def _has_weights(launch: Launch) -> bool:
    states = (process.state for process in launch.processes)
    return any(
        state.weights or any(content.tensors for content in state.contents.values()) for state in states
    )


def _saved_non_finite(launch: Launch) -> Iterator[tuple[Call, str, str]]:
    """Yield the write, the name and the kind of value for each saved weight that is not finite.

    If the optimized weights stayed finite, only a NaN in a file that holds them counts, as in a buffer. An
    infinity is then a constant, such as an attention mask, and any other file is data, such as a bad batch.
    """
    records = [weights for process in launch.ranks for weights in process.state.weights]
    stayed_finite = bool(records) and not any(weights.non_finite for weights in records)
    latest = latest_weights(launch.ranks)
    for process in launch.processes:
        for write, content in process.state.contents.items():
            if not content.non_finite:
                continue
            may_be_data = stayed_finite or is_named_as_log(path_of(write.op) or "")
            if may_be_data and not any(weights.are_in(content) for weights in latest):
                continue
            for name, value in content.non_finite.items():
                is_weight = _NOT_WEIGHTS.isdisjoint(words_of(name.rpartition(".")[2]))
                if is_weight and (value == "NaN" or not stayed_finite):
                    yield write, name, value


def _non_finite_finding(
    facts: LaunchFacts, effect: str, kind: str, ranks: list[Process], calls: list[Call]
) -> Finding:
    """Return a finding that names the first weight which was not finite, and the fault before that."""
    occurrences = [
        (step, weights.t, f"{next(iter(weights.non_finite))} on {process.name}")
        for process in facts.launch.ranks
        for step, weights in enumerate(process.state.weights, 1)
        if weights.non_finite
    ]
    step, t, tensor = min(occurrences) if occurrences else (0, calls[0].t, "")
    victims, cause = blame_fault(facts, facts.latest_harm(t))
    return facts.finding(
        "finite",
        cause + effect,
        t=t,
        kind=kind,
        processes=ranks,
        culprits=victims or ranks,
        calls=calls,
        detail=[f"{tensor} was the first, after its step {step}"] if step else [],
    )
