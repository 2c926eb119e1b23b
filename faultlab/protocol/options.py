"""What a process reports about each command-line option of the job, as the job has parsed it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# A "flag" takes no value, and a "bool" takes true or false. An option with no type and no value is "text".
Kind = Literal["flag", "bool", "int", "float", "text", "other"]
# The last two are guessed from the source of a script that has no parser.
Parser = Literal["argparse", "jsonargparse", "hydra", "tyro", "click", "fire", "sys.argv", "globals"]

GUESSED: tuple[Parser, ...] = ("sys.argv", "globals")
MASKED = "MASKED"  # stands for a value that may be secret


class Option(TypedDict):
    name: str  # as the user types it, such as `--save-every` or `trainer.save_every`
    parser: Parser
    kind: Kind
    # What the job has got, from the command line, a configuration file or the default. For a flag, it says
    # whether the flag is in effect. A list or an object is not recorded, and gives None.
    value: Any
    choices: NotRequired[list[str]]  # It takes only these.
    keywords: NotRequired[list[str]]  # It takes these besides any text, such as "auto" besides a path.
    help: NotRequired[str]
    aliases: NotRequired[list[str]]  # its other names, such as `-b`
    negation: NotRequired[str]  # the flag that turns this one off
    before: NotRequired[str]  # the word of the command after which it is not read, such as a subcommand
