"""What the harness and the warm processes tell each other about a program's imports.

Tells the harness what a warm process had to import for itself, and what had to start cold.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any

from faultlab.protocol import wire
from faultlab.warm import import_effects

IMPORT_LOG = "imports"  # in the launch's folder; each warm process appends JSON lines
LEARNED_FILE = "learned"  # in the launch's folder, if the launch is warm and has commands
SHELL_SOCKET = "fork-server-{}"  # in the launch's folder, for a command that is a shell

# What an import can depend on: the environment, and the default group under this name.
DEFAULT_GROUP = "the default process group"
Conditions = dict[str, str]


@dataclass(frozen=True)
class Batch:
    """Installed modules that one process imported, in this order, while its conditions stayed the same."""

    conditions: Conditions
    modules: list[str]


@dataclass(frozen=True)
class Learned:
    """What earlier runs have shown of a program."""

    batches: list[Batch] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # module -> why it must not be preloaded
    launchers: list[str] = field(default_factory=list)  # names of the programs that started ranks

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Learned:
        return cls([Batch(**batch) for batch in fields["batches"]], fields["left_out"], fields["launchers"])


_open, _write = os.open, os.write  # no point of the program's is to be reached from here

_folder: str | None = None
_told: tuple[int, Conditions] | None = None  # the pid and its conditions


def begin(launch_folder: str | None) -> None:
    global _folder
    _folder = launch_folder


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


def folder() -> str | None:
    return _folder


def _append(**fields: object) -> None:
    if _folder:
        with contextlib.suppress(OSError):  # the launch may be over, or the program out of descriptors
            fd = _open(os.path.join(_folder, IMPORT_LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                _write(fd, wire.encode(fields))
            finally:
                os.close(fd)
