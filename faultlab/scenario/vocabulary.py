"""The names of actions, points and checks, and how people may spell them."""

import re
import signal
import unicodedata
from collections.abc import Iterable
from typing import Literal, get_args

from faultlab.scenario.problems import shown, unknown

VERSION = 1

Action = Literal[
    "kill", "exit", "signal", "raise", "hang", "delay", "freeze", "timeout", "skip", "abort",
    "partition", "reset", "latency", "throttle",
]  # fmt: skip
Check = Literal[
    "outcome", "hang", "abort", "unblock", "cleanup", "leak", "mismatch", "values", "baseline", "dump",
    "store",
]  # fmt: skip
When = Literal["before", "during", "blocked", "after"]
Via = Literal["torch", "faultlab"]
Scope = Literal["group", "work"]
Direction = Literal["both", "in", "out"]
Backend = Literal["gloo", "nccl"]
Store = Literal["tcp", "external", "file"]
StartMethod = Literal["warm", "cold"]
Cleanup = Literal["forced", "always"]
Caller = Literal["ranks", "launchers"]

ACTIONS: tuple[str, ...] = get_args(Action)
CHECKS: tuple[str, ...] = get_args(Check)
NETWORK_ACTIONS = ("partition", "reset", "latency", "throttle")
TARGETS = ("self", "tree", "launcher", "store")
ROLES = ("all", "victims", "survivors")

OPERATIONS = (
    "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "reduce", "gather", "scatter",
    "barrier", "monitored_barrier", "send", "recv", "collective",
)  # fmt: skip
STORE_POINTS = ("store.set", "store.get", "store.add", "store.wait", "store.delete", "store")
GROUP_POINTS = ("init", "new_group", "destroy")
POINTS = ("start", "exit", *GROUP_POINTS, *OPERATIONS, *STORE_POINTS, "step")
POINT_PREFIXES = {"call": "package.module.name", "point": "NAME", "write": "GLOB"}

# torch's names for a point. They are refused with a hint, since a point also counts its other spellings.
_TORCH_NAMES = {
    "isend": "send",
    "irecv": "recv",
    "init_process_group": "init",
    "destroy_process_group": "destroy",
    "all_gather_into_tensor": "all_gather",
    "optimizer.step": "step",
}


def _squeezed(word: str) -> str:
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", word)).lower()


def respell(value: object, choices: Iterable[str]) -> str | None:
    """The choice that `value` is, apart from case and separators: `AllReduce` is `all_reduce`."""
    if not isinstance(value, str):
        return None
    if value in choices:
        return value
    word = _squeezed(value)
    return next((choice for choice in choices if _squeezed(choice) == word), None)


def choose(noun: str, value: object, choices: tuple[str, ...]) -> str:
    choice = respell(value, choices)
    if choice is None:
        raise ValueError(unknown(noun, value, choices))
    return choice


def point_name(value: object) -> str:
    """The canonical spelling of a point."""
    if point := respell(value, POINTS):
        return point
    if not isinstance(value, str):
        raise ValueError(f"{shown(value)} is not a point; write one name, as in all_reduce or 'point:NAME'")
    if value in _TORCH_NAMES:
        raise ValueError(f"unknown point {value!r}; did you mean {_TORCH_NAMES[value]!r}?")
    head, colon, tail = (part.strip() for part in value.partition(":"))
    if not colon:
        raise ValueError(unknown("point", value, [*POINTS, *map(":".join, POINT_PREFIXES.items())]))
    prefix = choose("kind of point", head, tuple(POINT_PREFIXES))
    if not tail or (prefix == "call" and not ("." in tail and is_dotted_name(tail))):
        example = " (the script's own: call:__main__.name)" if prefix == "call" else ""
        raise ValueError(f"{shown(value)} is incomplete; write {prefix}:{POINT_PREFIXES[prefix]}{example}")
    return f"{prefix}:{tail}"


def is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def signal_name(value: object) -> str:
    """`sigterm`, `TERM`, 15 and `signal.SIGTERM` are all `SIGTERM`."""
    word = value.name if isinstance(value, signal.Signals) else str(value).strip().upper()
    for name, member in signal.Signals.__members__.items():
        if word in (name, name.removeprefix("SIG"), str(member.value)):
            return member.name
    raise ValueError(unknown("signal", value, signal.Signals.__members__))
