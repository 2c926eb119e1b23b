"""finite: final or saved weights hold NaN or infinity."""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import blame_fault, is_last_chance
from faultlab.findings import Finding, Untested
from faultlab.history.model import Call, Launch, Process
from faultlab.protocol.points import path_of
from faultlab.training.files import title_of
from faultlab.training.model import latest_weights
from faultlab.training.saves import is_named_as_log, words_of
from faultlab.wording import at, describe_ranks

NO_WEIGHTS = Untested(
    "no-weights", "`finite` was not tested: no optimizer took a step, and no tensor was saved"
)
# Masks, bounds and records of losses hold NaN or infinity on purpose.
_NOT_WEIGHTS = frozenset({
    "mask", "masks", "masked", "causal", "best", "loss", "losses", "metric", "metrics", "history",
    "min", "max",
})  # fmt: skip


def check(facts: LaunchFacts) -> Results:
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
        yield _finding(facts, effect, "saved", [write.process], [write])
    elif final:
        name, value = next(item for non_finite in final.values() for item in non_finite.items())
        effect = f"the final weights of {describe_ranks(final)} hold {value}: {name}"
        yield _finding(facts, effect, "final", list(final), [])
    elif is_last_chance(facts) and not any(_has_weights(each.launch) for each in (*facts.earlier, facts)):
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
            if may_be_data and not any(map(content.holds, latest)):
                continue
            for name, value in content.non_finite.items():
                is_weight = _NOT_WEIGHTS.isdisjoint(words_of(name.rpartition(".")[2]))
                if is_weight and (value == "NaN" or not stayed_finite):
                    yield write, name, value


def _finding(facts: LaunchFacts, effect: str, kind: str, ranks: list[Process], calls: list[Call]) -> Finding:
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
