"""Tells the harness what a warm process had to import for itself, and what had to start cold."""

from __future__ import annotations

import contextlib
import os

from faultlab.c10d import import_effects
from faultlab.protocol import wire
from faultlab.protocol.preloads import DEFAULT_GROUP, IMPORT_LOG, Conditions
from faultlab.rank import control

_open, _write = os.open, os.write  # no point of the program's is to be reached from here

_folder: str | None = None
_told: tuple[int, Conditions] | None = None  # the pid and its conditions


def begin(folder: str | None) -> None:
    global _folder
    _folder = folder


def is_open() -> bool:
    return _folder is not None


def conditions() -> Conditions:
    return dict(os.environ) | ({DEFAULT_GROUP: "initialized"} if import_effects.has_default_group() else {})


def note_import(module: str) -> None:
    """At once, since the process may be killed."""
    global _told
    if is_open():
        told, _told = _told, (os.getpid(), conditions())
        _append(pid=_told[0], module=module, conditions=None if told == _told else _told[1])


def note_cold_start(program: str, reason: str) -> None:
    _append(cold=f"{program} started cold: {reason}")


def note_left_out(reasons: dict[str, str]) -> None:
    _append(left_out=reasons)


def start_over(module: str, reason: str, *, in_torch: bool) -> None:
    """A loaded module cannot be loaded anew, so the harness ends this run and makes it again without."""
    assert _folder
    control.ask(_folder, "start_over", module=module, reason=reason, in_torch=in_torch)


def _append(**fields: object) -> None:
    if _folder:
        with contextlib.suppress(OSError):  # the launch may be over, or the program out of descriptors
            fd = _open(os.path.join(_folder, IMPORT_LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                _write(fd, wire.encode(fields))
            finally:
                os.close(fd)
