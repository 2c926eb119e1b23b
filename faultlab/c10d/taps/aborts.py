"""Taps torch's abort methods, and records the aborts that `faultlab.recovery` announces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._C import _distributed_c10d as native

from faultlab.c10d.taps import groups, streams, waits
from faultlab.observe import tap
from faultlab.observe.observer import Observer


def install() -> None:
    for owner in (native.ProcessGroup, native.Backend, *native.Backend.__subclasses__()):
        if "abort" in vars(owner):
            tap.patch(owner, "abort", _abort)


def _abort(observer: Observer, original: Callable[..., Any], group: object) -> Any:
    if (view := groups.views.get(group)) is None:
        return original(group)
    observer.aborting("torch", view, None)
    streams.aborted.add(view)
    result = original(group)
    streams.stopped.add(view)
    return result


def note_recovery_abort(subject: object) -> None:
    """Record that `faultlab.recovery` is about to abort a group or a Work."""
    view, call = groups.view_of(subject), waits.call_of(subject)
    if tap.observer and (view or call):
        tap.observer.aborting("faultlab", view, call)
    if view:
        streams.aborted.add(view)
