"""The finding for ranks that should all have made the same call, and did not."""

from __future__ import annotations

from collections.abc import Iterable

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.hints.mismatches import clash_hint
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Call
from faultlab.wording import at, call_at, clipped, describe_ranks, listed

_MOST_SIDES = 3  # in one sentence


def disagreement(
    facts: LaunchFacts,
    versions: dict[Call, str],
    aspect: str,
    occasion: str,
    *,
    omitted: Iterable[Call] = (),
    hint: str | None = None,
) -> Finding:
    """The culprits are those whom a fault made leave a call out, or else the minority, or none on a tie."""
    calls = sorted(versions, key=lambda call: call.process.id)
    sides = sorted(grouped(calls, versions.__getitem__), key=len)
    own = {call.process: call for call in calls}
    gaps = [gap for gap in omitted if gap.process in own and gap.t < own[gap.process].t]
    skippers = {gap.process for gap in gaps}
    if 0 < len(skippers) < len(calls):
        culprits = list(skippers)
        sides.sort(key=lambda side: side[0].process not in skippers)
        cause = f"{describe_ranks(skippers)} left out {call_at(gaps[0])}; then "
    else:
        minority = sides[:-1] if len(sides[-1]) > len(sides[-2]) else []
        culprits, gaps, cause = [call.process for side in minority for call in side], [], ""
    said = [
        f"{describe_ranks(c.process for c in side)} issued {clipped(versions[side[0]])}{at(side[0].site)}"
        for side in sides
    ]
    rest = said[1:] if len(said) <= _MOST_SIDES else ["others differed too", said[-1]]
    first = min(calls, key=lambda call: (call.op, str(call.site)))
    return facts.finding(
        "mismatch",
        f"{cause}{said[0]} where {listed(rest)}, {occasion}",
        t=min(call.t for call in calls),
        processes=own,
        culprits=culprits,
        calls=gaps + calls,
        op=first.op,
        site=first.site,
        kind=aspect,
        detail=said if len(said) > _MOST_SIDES else (),
        hint=hint or (clash_hint(calls) if aspect in ("operation", "shape") else None),
    )
