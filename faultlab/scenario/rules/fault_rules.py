"""Which keys of a fault go together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from faultlab.scenario.base import apply
from faultlab.scenario.problems import Flaw
from faultlab.scenario.vocabulary import GROUP_POINTS, OPERATIONS, STORE_POINTS

if TYPE_CHECKING:
    from faultlab.scenario.fault import Fault

_OWNERS = {
    "code": ("exit",),
    "grace": ("exit",),
    "cleanup": ("exit",),
    "signal": ("signal",),
    "error": ("raise",),
    "message": ("raise",),
    "gil": ("hang",),
    "via": ("abort",),
    "scope": ("abort",),
    "peers": ("partition", "reset", "latency", "throttle"),
    "direction": ("partition", "latency", "throttle"),
    "by": ("latency",),
    "jitter": ("latency",),
    "rate": ("throttle",),
    "duration": ("delay", "freeze", "partition", "latency", "throttle"),
}
_REQUIRED = {
    "delay": ("duration", "duration: 2s"),
    "abort": ("via", "via: torch (the group's own abort()) or via: faultlab"),
    "latency": ("by", "by: 50ms"),
    "throttle": ("rate", "rate: 1MB/s"),
}
_WAITS = (*OPERATIONS, *STORE_POINTS, *GROUP_POINTS)
# Actions that stand in for the operation, and the points where they can.
_REPLACES = {
    "timeout": (*STORE_POINTS, "init", "new_group"),
    "skip": ("step", "destroy", "call:"),
}


def flaws(fault: Fault) -> Iterator[Flaw]:
    return apply(
        fault, _subject, _own_keys, _required_key, _filters, _bytes, _when, _replaces, _target, _scope
    )


def _kind(fault: Fault) -> str | None:
    """The point without its argument: `call:torch.save` is `call:`."""
    return fault.at and "".join(fault.at.partition(":")[:2])


def _subject(fault: Fault) -> Iterator[Flaw]:
    if fault.rank is None and fault.launcher is None:
        yield Flaw((), "the fault has no rank; add `rank:` with a number, a list or all")


def _own_keys(fault: Fault) -> Iterator[Flaw]:
    for key, owners in _OWNERS.items():
        if key in fault.model_fields_set and fault.do not in owners:
            message = f"does not apply to {fault.do}, only to {', '.join(owners)}; remove it"
            yield Flaw((key,), message, in_key=True)


def _required_key(fault: Fault) -> Iterator[Flaw]:
    if fault.do in _REQUIRED:
        key, example = _REQUIRED[fault.do]
        if getattr(fault, key) is None:
            yield Flaw((), f"{fault.do} needs `{key}`; add {example}")


def _filters(fault: Fault) -> Iterator[Flaw]:
    if fault.at is None:
        for key in ("nth", "times"):
            if getattr(fault, key) != 1:
                yield Flaw((key,), "counts arrivals at a point; add `at`, or remove it", in_key=True)
    if fault.key is not None and fault.at not in STORE_POINTS:
        yield Flaw(("key",), "applies only to store points; use `at: store`, or remove it", in_key=True)
    if fault.group is not None and fault.at not in (*OPERATIONS, *GROUP_POINTS):
        message = "applies only to communication operations, init, new_group and destroy; remove it"
        yield Flaw(("group",), message, in_key=True)


def _bytes(fault: Fault) -> Iterator[Flaw]:
    if fault.bytes is not None and _kind(fault) != "write:" and fault.do not in ("partition", "reset"):
        message = "applies only at a write: point, or to partition and reset; remove it"
        yield Flaw(("bytes",), message, in_key=True)


def _when(fault: Fault) -> Iterator[Flaw]:
    if fault.at is None and fault.when != "before":
        yield Flaw(("when",), "needs a point; add `at`, or remove it")
    elif fault.when == "blocked" and fault.at not in _WAITS:
        yield Flaw(
            ("when",), f"blocked needs a point that waits, and {fault.at} does not; use before or after"
        )
    elif fault.when == "during" and _kind(fault) not in (*_WAITS, "call:", "step"):
        yield Flaw(
            ("when",), f"during needs a point that lasts, and {fault.at} does not; use before or after"
        )


def _replaces(fault: Fault) -> Iterator[Flaw]:
    if fault.do not in _REPLACES:
        return
    if _kind(fault) not in (*OPERATIONS, *_REPLACES[fault.do]):
        points = ", ".join(_REPLACES[fault.do])
        yield Flaw(
            ("at",), f"{fault.do} needs an operation; set `at` to a communication operation or {points}"
        )
    if fault.when != "before":
        yield Flaw(("when",), f"{fault.do} takes the operation's place, so it fires only before; remove it")
    if fault.later:
        yield Flaw(("later",), f"{fault.do} takes the operation's place, so it cannot fire later; remove it")


def _target(fault: Fault) -> Iterator[Flaw]:
    if fault.target != "self" and fault.do not in ("kill", "signal", "freeze"):
        yield Flaw(("target",), f"{fault.do} acts only on self; remove it, or use kill, signal or freeze")


def _scope(fault: Fault) -> Iterator[Flaw]:
    if fault.do != "abort" or fault.scope != "work":
        return
    if fault.at not in ("send", "recv") or fault.when not in ("during", "blocked") or fault.via == "torch":
        message = (
            "work needs `via: faultlab`, `at: send` or recv, and `when: during` or blocked; or use group"
        )
        yield Flaw(("scope",), message)
