"""The two checks on quantities that a scenario bounds.

- `values`: a value is missing, is out of bounds, or differs between ranks.
- `store`: the number of store calls is outside the bounds of `expect.store_ops`.

A rank gets its values from `record()`, from its function's result, or from the scenario's regexes on its
output. The `baseline` check uses the same `Values`.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from faultlab.checks.analysis.endings import is_clean
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Finding, Untested, ValueProblem
from faultlab.grouping import grouped, minority
from faultlab.history.model import Process
from faultlab.protocol.events import UNREADABLE
from faultlab.protocol.points import key_matches
from faultlab.scenario import Scenario, ValueExpect
from faultlab.scenario.placeholders import PATTERN
from faultlab.wording import counted, describe_ranks, listed, quoted

Held = dict[Process, Any]  # what each process has for one name

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99})")
# This is narrower than float(), which would also read a digest such as 12e345 or 0123 as a number.
_FLOAT = re.compile(
    r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|[0-9]e[-+]?[0-9]{1,2}|inf|nan)", re.I
)
_MOST_VERSIONS = 4  # More versions than this make a sentence unreadable.


def values_of(scenario: Scenario, process: Process) -> dict[str, Any]:
    """Return the values that a process recorded, and those that the scenario's regexes find in its output."""
    found = {name: process.output.last_match(regex) for name, regex in scenario.values.items()}
    printed = {name: _parsed(match[1]) for name, match in found.items() if match and match[1] is not None}
    return process.values | printed


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip()
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _FLOAT.fullmatch(text) else value


def canonical(value: Any) -> str:
    """Return a text that is equal for equal values. It treats 1.0 as 1, and NaN as equal to itself."""

    def plain(part: Any) -> Any:
        if isinstance(part, dict):
            return {str(key): plain(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [plain(item) for item in part]
        return int(part) if isinstance(part, float) and part.is_integer() else part

    return json.dumps(plain(value), sort_keys=True, default=repr)


def why_incomparable(name: str, versions: Collection[Any]) -> str | None:
    """Return why it would prove nothing if these versions were equal, or None if they can be compared."""
    if name == "result" and versions and all(version is None for version in versions):
        return "the function returns None"
    if any(f'"{UNREADABLE}' in canonical(version) for version in versions):
        return f"{quoted(name)} could not be read; record numbers, text, dense tensors or a state_dict()"
    return None


class Values:
    """The values of the survivors, and of the victims that finished anyway."""

    def __init__(self, facts: LaunchFacts) -> None:
        self.facts = facts
        hit = {p.launcher for p in facts.launch.processes if p.role == "launcher" and facts.is_victim(p)}
        self._survivors = [p for p in facts.ranks if not facts.is_victim(p) and p.launcher not in hit]
        # A victim that recovered from its fault and finished is judged on the values that it has.
        finished = [p for p in facts.ranks if p.exit and not p.exit.ended_as and is_clean(p, p.exit)]
        self.ranks = list(dict.fromkeys(self._survivors + finished))
        self._values = {process: values_of(facts.scenario, process) for process in self.ranks}

    def held(self, name: str) -> Held:
        return {
            process: values[name]
            for process, values in self._values.items()
            if name in values and (values[name] is not None or process in self._survivors)
        }

    def lacking(self, name: str) -> list[Process]:
        held = self.held(name)
        return [process for process in self._survivors if process not in held] if held else self.ranks

    def missing(self, check: str, name: str, ranks: list[Process]) -> Finding:
        regex = self.facts.scenario.values.get(name)
        why = f": nothing in the output matches /{regex}/" if regex else ""
        message = f"the value {quoted(name)} is missing on {describe_ranks(ranks)}{why}"
        finding = self.facts.finding(
            check,
            message,
            kind=f"{name} missing",
            code="missing-value",
            processes=ranks,
            culprits=ranks,
            may_follow=True,
        )
        return replace(finding, value_problem="missing")


def check_values(facts: LaunchFacts) -> Results:
    expect = facts.expect
    if not (facts.ran_as_written and (expect.values or expect.agree)):
        return
    values = Values(facts)
    if not values.ranks:
        yield Untested("nothing-to-check", "the values could not be checked: no rank survived")
        return
    for name in dict.fromkeys([*expect.values, *expect.agree]):
        held = values.held(name)
        # Programs commonly log on rank 0 alone.
        logged = name in facts.scenario.values and {process.rank for process in held} == {0}
        lacking = values.lacking(name)
        if lacking and (name in expect.agree or not logged):
            yield values.missing("values", name, lacking)
        elif name in expect.agree and len(held) == 1:
            yield _nothing_to_compare(f"only {describe_ranks(held)} survived with {quoted(name)}")
        if name in expect.values:
            yield from _bounds(values, name, held, expect.values[name])
        if name in expect.agree:
            yield from _agreement(values, name, held)


def versions(held: Held) -> str:
    """Say which ranks hold which version of a value, the rarest first."""
    sides = sorted(grouped(held, lambda process: canonical(held[process])), key=len)
    parts = [f"{quoted(held[side[0]])} on {describe_ranks(side)}" for side in sides[:_MOST_VERSIONS]]
    if len(sides) > _MOST_VERSIONS:
        parts.append("otherwise on others")
    return listed(parts)


def _bounds(values: Values, name: str, held: Held, wanted: ValueExpect) -> Results:
    breaches = {process: breach for process, value in held.items() if (breach := _breach(value, wanted))}
    for ranks in grouped(breaches, breaches.__getitem__):
        problem, expected = breaches[ranks[0]]
        message = f"{quoted(name)} is {versions({p: held[p] for p in ranks})} (expected: {expected})"
        finding = values.facts.finding(
            "values",
            message,
            kind=f"{name} not {expected}",
            code="wrong-value",
            processes=ranks,
            culprits=ranks,
            may_follow=True,
        )
        yield replace(finding, value_problem=problem)


def _breach(value: Any, wanted: ValueExpect) -> tuple[ValueProblem, str] | None:
    """Return what is wrong with a value and what was expected, or None if the value is acceptable."""
    if "equals" in wanted.model_fields_set and not _equals(value, wanted.equals):
        return "unequal", quoted(wanted.equals)
    number = _number(value)
    if wanted.min is not None and not number >= wanted.min:
        return "too_low", f"at least {wanted.min:g}"
    if wanted.max is not None and not number <= wanted.max:
        return "too_high", f"at most {wanted.max:g}"
    return None


def _equals(value: Any, wanted: Any) -> bool:
    """Compare leniently, because a value that was read from the output has no type."""
    if isinstance(wanted, bool) and isinstance(value, str):
        return value.lower() == str(wanted).lower()
    if isinstance(wanted, str) and isinstance(value, str):
        return value == wanted
    return canonical(_number_or_same(value)) == canonical(_number_or_same(wanted))


def _number_or_same(value: Any) -> Any:
    value = _parsed(value)
    try:
        return float(value) if isinstance(value, str) else value  # A step counter may print "007".
    except ValueError:
        return value


def _number(value: Any) -> float:
    value = _number_or_same(value)
    return value if isinstance(value, int | float) else math.nan


def _agreement(values: Values, name: str, held: Held) -> Results:
    sides = grouped(held, lambda process: canonical(held[process]))
    if why := why_incomparable(name, held.values()):
        yield _nothing_to_compare(why)
    elif len(sides) > 1:
        message = f"the ranks disagree on {quoted(name)}: {versions(held)}"
        yield values.facts.finding(
            "values",
            message,
            kind=f"{name} differs",
            code="values-differ",
            processes=held,
            culprits=minority(sides),
            may_follow=True,
        )


def _nothing_to_compare(why: str) -> Untested:
    return Untested("nothing-to-check", f"`agree` had nothing to compare: {why}")


_MOST_KEYS = 5  # The most frequent few keys are enough to show where the calls came from.


def check_store(facts: LaunchFacts) -> Results:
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
        code="store-calls",
        detail=[f"{count} x {what}" for what, count in keys.most_common(_MOST_KEYS)],
        may_follow=kind == "too few",
    )
