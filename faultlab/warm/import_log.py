"""What the warm processes and the harness tell each other about a program's imports.

Each warm process appends a line of JSON to the launch's log when it has to import an installed module, or to
start a child cold. It writes at once, as it may be killed, and a failure to write never reaches the program.
The harness sums the logs up in a `Learned`, which it sends to the processes that preload.
"""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from faultlab.adapters.torchrun import PLACEMENT_VARIABLES
from faultlab.protocol import wire
from faultlab.warm import import_effects

# These lie in the launch's folder.
IMPORT_LOG = "imports"
LEARNED_FILE = "learned"  # It exists if the launch is warm and has commands.
SHELL_SOCKET = "fork-server-{}"  # There is one for each command that is a shell.

# An import can depend on the variables, and on the default group, which is listed among them under this name.
DEFAULT_GROUP = "the default process group"
Conditions = dict[str, str]

_NO_SETTINGS = ("FAULTLAB_", "TORCHELASTIC_", "SLURM", "KUBERNETES_", "JOB_COMPLETION_INDEX")
_URL = re.compile(r"\w+://[^/]")


def is_a_setting(name: str, value: str | None) -> bool:
    """Return whether a variable that the program sets is likely to have this value in each rank and run.

    A warm parent may then import with that value. A path is no setting, as it may lead into a run's folder.
    """
    if name in (*PLACEMENT_VARIABLES, "HOSTNAME", DEFAULT_GROUP) or name.startswith(_NO_SETTINGS):
        return False
    is_path = name == "PYTHONPATH" or (os.sep in (value or "") and not _URL.match(value or ""))
    return name == "LD_LIBRARY_PATH" or not is_path


@dataclass(frozen=True)
class Batch:
    """Installed modules that one process imported, in this order, while its conditions stayed the same."""

    changes: dict[str, str | None]  # where those conditions differed from the warm parent's variables
    modules: list[str]


@dataclass(frozen=True)
class Learned:
    """What earlier runs have shown of a program."""

    batches: list[Batch] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # module -> why it must not be preloaded
    launchers: list[str] = field(default_factory=list)  # names of the programs that started ranks
    ranks_start_python: bool = False  # as a DataLoader does with `spawn` or `forkserver`

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Learned:
        return replace(cls(**fields), batches=[Batch(**batch) for batch in fields["batches"]])


_open, _write = os.open, os.write  # These are untapped, so that writing the log reaches no point.

folder: str | None = None  # the launch's folder, once this process is one of its warm processes
_last_written: tuple[int, Conditions] | None = None  # a pid, and its conditions


def conditions() -> Conditions:
    return dict(os.environ) | ({DEFAULT_GROUP: "initialized"} if import_effects.has_default_group() else {})


def note_import(module: str) -> None:
    """Log an import. The conditions are written only when they have changed."""
    global _last_written
    if folder:
        pid, now = os.getpid(), conditions()
        is_new, _last_written = _last_written != (pid, now), (pid, now)
        _append(pid=pid, module=module, conditions=now if is_new else None)


def note_parents_variables(launch: str) -> None:
    """Begin the log of the launch in this folder. The warm parent of a later one may have other variables."""
    _append_to(launch, {"parent": dict(os.environ)})


def note_cold_start(program: str, reason: str) -> None:
    _append(cold=f"{program} started cold: {reason}")


def note_launchers_variables() -> None:
    """Log the variables with which a shell has started this launcher, which the warm parent did not suit."""
    _append(variables=dict(os.environ))


def note_python_below_rank() -> None:
    _append(ranks_start_python=True)


def note_left_out(reasons: dict[str, str]) -> None:
    _append(left_out=reasons)


def _append(**fields: object) -> None:
    if folder:
        _append_to(folder, fields)


def _append_to(launch: str, fields: dict[str, object]) -> None:
    with contextlib.suppress(OSError):  # The launch may be over, or the program out of descriptors.
        fd = _open(os.path.join(launch, IMPORT_LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            _write(fd, wire.encode(fields))
        finally:
            os.close(fd)
