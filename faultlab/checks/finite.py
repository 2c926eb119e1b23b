"""finite: final or saved weights hold NaN or infinity."""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.checks.analysis.blame import fault_activity
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Untested
from faultlab.history.model import Call, Launch, Process, Weights
from faultlab.protocol.points import path_of
from faultlab.training.files import title_of
from faultlab.training.model import has_succeeded
from faultlab.training.saves import is_named_as_log, words_of
from faultlab.wording import at, describe_ranks

NO_WEIGHTS = Untested(
    "no-weights", "`finite` was not tested: no optimizer took a step, and no tensor was saved"
)
# Masks, bounds and records of losses hold such values on purpose.
_NOT_WEIGHTS = frozenset({
    "mask", "masks", "masked", "causal", "best", "loss", "losses", "metric", "metrics", "history",
    "min", "max",
})  # fmt: skip


def check(facts: LaunchFacts) -> Results:
    if not facts.expect.finite:
        return
    saved, final = list(_saved(facts.launch)), _final(facts)
    if saved:
        write, name, value = min(saved, key=lambda one: one[0].t)
        path = title_of(path_of(write.op) or "")
        place = f"{name} in {path}" if name else path
        yield from _finding(
            facts,
            f"{write.process.name} saved {value}: {place}{at(write.site, write.library)}",
            "saved",
            [write.process],
            [write],
        )
    elif final:
        name, value = next(iter(next(iter(final.values())).non_finite.items()))
        yield from _finding(
            facts,
            f"the final weights of {describe_ranks(final)} hold {value}: {name}",
            "final",
            list(final),
            [],
        )
    elif facts.ran_as_written and not any(_has_weights(one.launch) for one in (*facts.earlier, facts)):
        is_judged_later = facts.expect.resumes and not has_succeeded(facts.launch)
        if not is_judged_later:
            yield NO_WEIGHTS


def _has_weights(launch: Launch) -> bool:
    return any(
        p.state.weights or any(content.tensors for content in p.state.contents.values())
        for p in launch.processes
    )


def _saved(launch: Launch) -> Iterator[tuple[Call, str, str]]:
    """Where the weights stayed finite, only a NaN in a file that has them counts, as in a buffer.

    An infinity is then a constant such as an attention mask, and another file is data, such as a bad batch.
    """
    records = [weights for process in launch.ranks for weights in process.state.weights]
    stayed_finite = bool(records) and not any(weights.non_finite for weights in records)
    latest = {weights.parameters: weights for weights in records}.values()
    for process in launch.processes:
        for write, content in process.state.contents.items():
            if not content.non_finite:
                continue
            is_data = stayed_finite or is_named_as_log(path_of(write.op) or "")
            if is_data and not any(map(content.holds, latest)):
                continue
            for name, value in content.non_finite.items():
                is_weight = _NOT_WEIGHTS.isdisjoint(words_of(name.rpartition(".")[2]))
                if is_weight and (value == "NaN" or not stayed_finite):
                    yield write, name, value


def _final(facts: LaunchFacts) -> dict[Process, Weights]:
    """A rank that stops with an error once it sees a NaN has no final weights."""
    return {
        process: weights
        for process in facts.ranks
        if process.exit and process.exit.code == 0
        for weights in {weights.parameters: weights for weights in process.state.weights}.values()
        if weights.non_finite
    }


def _finding(
    facts: LaunchFacts, effect: str, kind: str, processes: list[Process], calls: list[Call]
) -> Results:
    firsts = [
        (step, weights.t, f"{next(iter(weights.non_finite))} on {process.name}")
        for process in facts.launch.ranks
        for step, weights in enumerate(process.state.weights, 1)
        if weights.non_finite
    ]
    step, t, tensor = min(firsts) if firsts else (0, calls[0].t, "")
    harm = facts.latest_harm(t)
    victims = facts.all_targets(harm) if harm else []
    cause = f"{fault_activity(facts, harm, victims[0]).of(victims)}; " if harm and victims else ""
    detail = [f"{tensor} was the first, after its step {step}"] if step else []
    yield facts.finding(
        "finite",
        cause + effect,
        t=t,
        kind=kind,
        processes=processes,
        culprits=victims or processes,
        calls=calls,
        detail=detail,
    )
