"""Which keys of a fault go together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from faultlab.protocol.actions import ACTIONS, KEYS, Action
from faultlab.protocol.points import POINTS, Point, counts_bytes, point_of
from faultlab.scenario.base import apply
from faultlab.scenario.problems import Flaw

if TYPE_CHECKING:
    from faultlab.scenario.fault import Fault

# Where `corrupt` finds data at only some moments.
_MOMENTS_WITH_DATA = {
    **dict.fromkeys(("step", "batch", "forward", "send"), ("before",)),
    **dict.fromkeys(("barrier", "monitored_barrier"), ()),
    "recv": ("after",),
}


def flaws(fault: Fault) -> Iterator[Flaw]:
    return apply(
        fault,
        _subject,
        _own_keys,
        _required_key,
        _filters,
        _bytes,
        _when,
        _points,
        _replaces,
        _corrupts,
        _target,
        _children,
        _scope,
    )


def _actions(wanted: Callable[[Action], object]) -> list[str]:
    return [action.name for action in ACTIONS.values() if wanted(action)]


def _listed(names: list[str], last: str) -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}"


def _point(fault: Fault) -> Point:
    """A fault that only `follows` has none, which allows as little as `start` does."""
    return point_of(fault.at) or POINTS["start"]


def _subject(fault: Fault) -> Iterator[Flaw]:
    if fault.rank is None and fault.launcher is None:
        yield Flaw((), "the fault has no rank; add `rank:` with a number, a list or all")


def _own_keys(fault: Fault) -> Iterator[Flaw]:
    for key in fault._given():
        owners = _actions(lambda action: key in [own.name for own in action.keys])  # noqa: B023
        if key in KEYS and fault.do not in owners:
            message = f"does not apply to {fault.do}, only to {', '.join(owners)}; remove it"
            yield Flaw((key,), message, in_key=True)


def _required_key(fault: Fault) -> Iterator[Flaw]:
    for key in ACTIONS[fault.do].keys:
        if key.example and getattr(fault, key.name) is None:
            yield Flaw((), f"{fault.do} needs `{key.name}`; add {key.name}: {key.example}")


def _filters(fault: Fault) -> Iterator[Flaw]:
    if fault.at is None:
        for key in ("nth", "times"):
            if getattr(fault, key) != 1:
                yield Flaw((key,), "counts arrivals at a point; add `at`, or remove it", in_key=True)
    if fault.key is not None and _point(fault).filter != "key":
        yield Flaw(("key",), "applies only to store points; use `at: store`, or remove it", in_key=True)
    if fault.group is not None and _point(fault).filter != "group":
        message = "applies only to communication operations, init, new_group and destroy; remove it"
        yield Flaw(("group",), message, in_key=True)


def _bytes(fault: Fault) -> Iterator[Flaw]:
    if fault.bytes is not None and not counts_bytes(fault.at) and not ACTIONS[fault.do].counts_link_bytes:
        counting = _listed(_actions(lambda action: action.counts_link_bytes), "and")
        message = f"applies only at a write: point, or to {counting}; remove it"
        yield Flaw(("bytes",), message, in_key=True)


def _when(fault: Fault) -> Iterator[Flaw]:
    if fault.at is None and fault.when != "before":
        yield Flaw(("when",), "needs a point; add `at`, or remove it")
    elif fault.when == "blocked" and "blocked" not in _point(fault).moments:
        yield Flaw(
            ("when",), f"blocked needs a point that waits, and {fault.at} does not; use before or after"
        )
    elif fault.when == "during" and "during" not in _point(fault).moments:
        yield Flaw(
            ("when",), f"during needs a point that lasts, and {fault.at} does not; use before or after"
        )


def _points(fault: Fault) -> Iterator[Flaw]:
    allowed = ACTIONS[fault.do].points
    names = [name for point in allowed for name in (*POINTS[point].includes, point)]
    if allowed and _point(fault).name not in names and "file" in allowed:
        choices = _listed([name + POINTS[name].argument for name in names], "or")
        yield Flaw(("at",), f"{fault.do} needs a file operation; set `at` to {choices}")
    elif allowed and _point(fault).name not in names:
        said = ["a communication operation" if point == "collective" else point for point in allowed]
        choices = " or ".join(filter(None, [said[0], ", ".join(said[1:])]))
        yield Flaw(("at",), f"{fault.do} needs an operation; set `at` to {choices}")


def _replaces(fault: Fault) -> Iterator[Flaw]:
    effect = ACTIONS[fault.do].effect
    if callable(effect) or not (effect.replaces_call or effect.fails_call):
        return
    if fault.when != "before":
        yield Flaw(("when",), f"{fault.do} takes the operation's place, so it fires only before; remove it")
    if fault.later:
        yield Flaw(("later",), f"{fault.do} takes the operation's place, so it cannot fire later; remove it")


def _corrupts(fault: Fault) -> Iterator[Flaw]:
    if not fault.effect.corrupts:
        return
    moments = _MOMENTS_WITH_DATA.get(fault.at or "", ("before", "after"))
    if not moments:
        yield Flaw(("at",), f"{fault.at} has no data to corrupt; choose another point")
    elif fault.when not in moments:
        remedy = f"use `when: {'` or `when: '.join(moments)}`"
        yield Flaw(("when",), f"{fault.at} has no data to corrupt at `when: {fault.when}`; {remedy}")
    if fault.later:
        yield Flaw(("later",), f"{fault.do} changes the call's own data, so it cannot fire later; remove it")


def _children(fault: Fault) -> Iterator[Flaw]:
    if not (effect := fault.effect.on_children):
        return
    if effect.preempts:
        yield Flaw(("target",), f"{fault.do} reaches a rank's children too; remove it, or use signal")
    elif fault.rank is None:
        yield Flaw(("target",), "children means those of a rank; add `rank`, or use `target: tree`")


def _target(fault: Fault) -> Iterator[Flaw]:
    if fault.target != "self" and not ACTIONS[fault.do].has_target:
        others = _listed(_actions(lambda action: action.has_target), "or")
        yield Flaw(("target",), f"{fault.do} acts only on self; remove it, or use {others}")


def _scope(fault: Fault) -> Iterator[Flaw]:
    if fault.scope != "work" or KEYS["scope"] not in ACTIONS[fault.do].keys:
        return
    if fault.at not in ("send", "recv") or fault.when not in ("during", "blocked") or fault.via == "torch":
        message = (
            "work needs `via: faultlab`, `at: send` or recv, and `when: during` or blocked; or use group"
        )
        yield Flaw(("scope",), message)
