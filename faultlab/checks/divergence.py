"""divergence: parameters that DDP replicates differ between the members of its group."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Finding, Untested
from faultlab.grouping import grouped
from faultlab.history.model import Group, Launch, Process
from faultlab.protocol.events import UNREADABLE_DIGEST
from faultlab.training.model import has_succeeded
from faultlab.wording import describe_ranks, listed

NO_REPLICAS = Untested(
    "no-replicas", "`replicas_agree` was not tested: no two ranks were seen to hold a parameter under DDP"
)
_NOT_AVERAGED = (
    "No gradient was averaged before that step. Call the DDP wrapper and not its `.module`, "
    "and run the last backward pass of a step outside no_sync()."
)


class _Seen(NamedTuple):
    digest: str
    t: float
    step: int | None  # None as the wrapper was dropped


_Series = dict[Process, list[_Seen]]


def check(facts: LaunchFacts) -> Results:
    if not facts.expect.replicas_agree:
        return
    found = [
        (index, name, series)
        for (_, name, _), series in _series(facts.launch).items()
        if (index := _diverged_at(series)) is not None
    ]
    if found:
        index, name, series = min(found, key=lambda one: next(iter(one[2].values()))[one[0]].step or 0)
        yield _finding(facts, name, {p: seen[index] for p, seen in series.items()}, len(found))
    elif not any(_series(one.launch) for one in (facts, *facts.earlier)):
        is_judged_later = facts.expect.resumes and not has_succeeded(facts.launch)
        if facts.ran_as_written and not is_judged_later:
            yield NO_REPLICAS


def _series(launch: Launch) -> dict[tuple[Group, str, bool], _Series]:
    """What each member saw of one parameter, where at least two did."""
    found: dict[tuple[Group, str, bool], _Series] = defaultdict(lambda: defaultdict(list))
    for process in launch.ranks:
        steps, end = 0, process.exit
        for weights in process.state.weights:
            steps += bool(weights.step)
            # Ranks that a fault stopped drop their wrappers at different steps.
            if not (weights.step or (end and end.code == 0 and has_succeeded(launch))):
                continue
            for (name, digest), group in zip(
                weights.by_name.items(), weights.parameters.groups, strict=False
            ):
                if group and digest != UNREADABLE_DIGEST:
                    seen = _Seen(digest, weights.t, steps if weights.step else None)
                    found[group, name, bool(weights.step)][process].append(seen)
    return {key: series for key, series in found.items() if len(series) > 1}


def _diverged_at(series: _Series) -> int | None:
    """Replicas that are averaged now and then, as in local SGD, may differ until the last time."""
    agrees = [len({seen.digest for seen in row}) == 1 for row in zip(*series.values(), strict=False)]
    if agrees[-1]:
        return None
    return max((index + 1 for index, equal in enumerate(agrees) if equal), default=0)


def _finding(facts: LaunchFacts, name: str, seen: dict[Process, _Seen], count: int) -> Finding:
    camps = sorted(grouped(seen, lambda process: seen[process].digest), key=len)
    minority = [p for camp in camps[:-1] for p in camp] if len(camps[-1]) > len(camps[-2]) else []
    process, first = next(iter(seen.items()))
    when = f"from step {first.step} on" if first.step else "at the end"
    step = next((c for c in reversed(process.calls) if c.op == "step" and c.t <= first.t), None)
    since = max((w.t for w in process.state.weights if w.t < first.t), default=0.0)
    was_averaged = any(
        c.op == "all_reduce" and c.detail.get("native") for c in process.calls if since < c.t <= first.t
    )
    sides = listed([describe_ranks(camp) for camp in camps[:4]])
    return facts.finding(
        "divergence",
        f"DDP's replicas differ {when}: {name} is not the same on {sides}",
        t=first.t,
        kind="replicas differ",
        processes=seen,
        culprits=minority or [p for p in seen if facts.hits(p, first.t)],
        calls=[step] if step and first.step else [],
        detail=[f"{count - 1:,} more parameters differ"] if count > 2 else [],
        hint=None if was_averaged or not first.step else _NOT_AVERAGED,
    )
