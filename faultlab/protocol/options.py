"""What a process reports about each command-line option of the job, as the job has parsed it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# A "flag" takes no value, and a "bool" takes true or false.
Kind = Literal["flag", "bool", "int", "float", "text", "other"]


class Option(TypedDict):
    name: str  # as the user types it, such as `--save-every` or `trainer.save_every`
    parser: str
    kind: Kind
    value: Any  # what the job has got, from the command line, a configuration file or the default
    choices: NotRequired[list[str]]
    help: NotRequired[str]
