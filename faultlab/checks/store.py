"""The `store` check: the number of store calls is outside the bounds of `expect.store_ops`."""

from __future__ import annotations

from collections import Counter

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Untested
from faultlab.protocol.points import key_matches
from faultlab.scenario.placeholders import PATTERN
from faultlab.wording import counted, describe_ranks, quoted

_MOST_KEYS = 5  # The most frequent few keys are enough to show where the calls came from.


def check(facts: LaunchFacts) -> Results:
    bounds = facts.expect.store_ops
    if bounds is None or not facts.ran_as_written:
        return
    roles = (bounds.by.removesuffix("s"),) if bounds.by else ("rank", "launcher")
    callers = bounds.by or "ranks and launchers"
    made = (call for calls in facts.store_calls.values() for call in calls if not call.left_out)
    calls = [call for call in made if call.process.role in roles]
    if not calls:
        yield Untested(
            "nothing-to-check", f"store_ops had nothing to count: no store call by {callers} was seen"
        )
        return
    glob = PATTERN.sub(lambda found: "*" if found[1] else "${", bounds.key)
    if glob != "*":
        calls = [call for call in calls if key_matches(glob, call.detail.get("keys", ()))]
    unseen = [p for p in facts.launch.processes if p.role in roles and p.unseen_rendezvous]
    if bounds.max is not None and len(calls) > bounds.max:
        kind, expected = "too many", f"at most {bounds.max}"
    elif unseen and glob == "*":
        who = describe_ranks(unseen)
        yield Untested(
            "not-observed", f"store_ops could not count gloo's own store calls on {who}; give it a `key`"
        )
        return
    elif bounds.min is not None and len(calls) < bounds.min:
        kind, expected = "too few", f"at least {bounds.min}"
    else:
        return
    keys = Counter(f"{call.op} {', '.join(call.detail.get('keys', ())[:1])}" for call in calls)
    on = f" on keys like {quoted(bounds.key)}" if glob != "*" else ""
    yield facts.finding(
        "store",
        f"the {callers} made {counted(len(calls), 'store call')}{on} (expected: {expected})",
        processes=[call.process for call in calls],
        calls=calls,
        kind=kind,
        detail=[f"{count} x {what}" for what, count in keys.most_common(_MOST_KEYS)],
        may_follow=kind == "too few",
    )
