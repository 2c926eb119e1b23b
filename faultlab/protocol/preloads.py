"""What the harness and the warm processes tell each other about a program's imports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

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
