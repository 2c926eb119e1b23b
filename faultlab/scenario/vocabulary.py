"""The words and quantities of a scenario, and the ways in which people may spell them.

Each function here takes a value as it was written, and returns its one canonical form. If there is none, it
raises a ValueError whose message can be shown to the user as it is.
"""

import re
import signal
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from faultlab.protocol import points
from faultlab.scenario import limits
from faultlab.scenario.problems import nearest, shown, unknown

VERSION = 1  # This is the newest version of the scenario format that can be read.

When = Literal["before", "during", "blocked", "after"]
Backend = Literal["gloo", "nccl"]
Store = Literal["tcp", "external", "file"]
StartMethod = Literal["warm", "cold"]
Clock = Literal["real", "virtual"]
Gpus = Literal["simulated"]
Cleanup = Literal["forced", "always"]
Caller = Literal["ranks", "launchers"]

TARGETS = ("self", "tree", "children", "launcher", "store", "node", "job")
ROLES = ("all", "victims", "survivors")

# `POINTS` holds the points that are one word. The others have a prefix and an argument, as in `call:NAME`.
POINTS = tuple(name for name, point in points.POINTS.items() if not point.argument)
_PREFIXES = {name[:-1]: point.argument for name, point in points.POINTS.items() if point.argument}
# The names of torch's functions, such as `isend`, that are not points but get the right one suggested.
_TORCH_NAMES = {alias: name for name, point in points.POINTS.items() for alias in point.torch_names}


def _normalized(word: str) -> str:
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", word)).lower()


def respell(value: object, choices: Iterable[str]) -> str | None:
    """Return the choice that `value` spells, ignoring case and separators: `AllReduce` is `all_reduce`."""
    if not isinstance(value, str):
        return None
    if value in choices:
        return value
    word = _normalized(value)
    return next((choice for choice in choices if _normalized(choice) == word), None)


def choose(noun: str, value: object, choices: tuple[str, ...]) -> str:
    """Return the choice that `value` spells, or raise a ValueError that calls it an unknown `noun`."""
    choice = respell(value, choices)
    if choice is None:
        raise ValueError(unknown(noun, value, choices))
    return choice


def point_name(value: object) -> str:
    """Return the canonical spelling of a point. Raises ValueError."""
    if point := respell(value, POINTS):
        return point
    if not isinstance(value, str):
        raise ValueError(f"{shown(value)} is not a point; write one name, as in all_reduce or 'point:NAME'")
    if value in _TORCH_NAMES:
        raise ValueError(f"unknown point {value!r}; did you mean {_TORCH_NAMES[value]!r}?")
    head, colon, tail = (part.strip() for part in value.partition(":"))
    if not colon:
        raise ValueError(unknown("point", value, [*POINTS, *map(":".join, _PREFIXES.items())]))
    prefix = choose("kind of point", head, tuple(_PREFIXES))
    takes_dotted_name = "." in _PREFIXES[prefix]
    if not tail or (takes_dotted_name and not ("." in tail and is_dotted_name(tail))):
        example = f" (the script's own: {prefix}:__main__.name)" if takes_dotted_name else ""
        raise ValueError(f"{shown(value)} is incomplete; write {prefix}:{_PREFIXES[prefix]}{example}")
    return f"{prefix}:{tail}"


def is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def signal_name(value: object) -> str:
    """Return a signal's name. `sigterm`, `TERM`, 15 and `signal.SIGTERM` all give `SIGTERM`."""
    word = value.name if isinstance(value, signal.Signals) else str(value).strip().upper()
    for name, member in signal.Signals.__members__.items():
        if word in (name, name.removeprefix("SIG"), str(member.value)):
            return member.name
    raise ValueError(unknown("signal", value, signal.Signals.__members__))


# Quantities are computed in decimal, so that `9ms` is exactly the float 0.009.
_SECONDS = {
    name: Decimal(factor)
    for factor, names in {
        "0.000001": "us µs μs",
        "0.001": "ms msec millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "min m mins minute minutes",
        "3600": "h hr hour hours",
    }.items()
    for name in names.split()
}
_BYTES = {
    **dict.fromkeys(("b", "byte", "bytes"), Decimal(1)),
    **{unit: Decimal(1000**power) for power, unit in enumerate(("kb", "mb", "gb"), start=1)},
    **{unit: Decimal(1024**power) for power, unit in enumerate(("kib", "mib", "gib"), start=1)},
}
_BITS = {f"{prefix}bit": Decimal(1000**power) / 8 for power, prefix in enumerate(("", "k", "m", "g"))}
_LEAST_BUDGET_S = 1.0
_MOST_BYTES = 2**62  # This fits a file offset, which is a signed 64-bit number.

# The groups are the digits, the exponent and the unit.
_QUANTITY = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(e[-+]?[0-9]{1,3})?\s*([^\W\d]*)")


def _quantity(value: object, units: Mapping[str, Decimal], noun: str, examples: str) -> Decimal:
    """Return a number times its unit, if it has one. Raises ValueError."""
    text = str(value).strip().lower() if isinstance(value, int | float | str) else ""
    match = _QUANTITY.fullmatch(text)
    if match and (not match[3] or match[3] in units):
        return Decimal(match[1] + (match[2] or "")) * units.get(match[3], 1)
    hint = f"write {examples}"
    if match and (guess := nearest(match[3], units)):
        hint = f"did you mean '{match[1]}{guess}'?"
    elif text.startswith("-"):
        hint = "it cannot be negative"
    elif "," in text:
        hint = "write decimals with a point, and thousands with no separator"
    raise ValueError(f"{shown(value)} is not a {noun}; {hint}")


def parse_duration(value: object) -> float:
    """Return the seconds in `250ms`, `1.5 min`, a number or a timedelta. Raises ValueError."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    seconds = _quantity(value, _SECONDS, "duration", "250ms, 2s, 1.5 min or a number of seconds")
    if seconds > limits.DURATION_S:
        raise ValueError(f"{shown(value)} is too long; the limit is {limits.DURATION_S // 3600} h")
    return float(seconds)


def parse_budget(value: object) -> float:
    """Return the seconds that a search may take. Raises ValueError."""
    seconds = parse_duration(value)
    if seconds < _LEAST_BUDGET_S:
        raise ValueError(f"{shown(value)} is too short for a search; give it {_LEAST_BUDGET_S:g}s or more")
    return seconds


def parse_size(value: object) -> int:
    """Return the bytes in `64KB`, `1MiB` or a number. Raises ValueError."""
    size = _quantity(value, _BYTES, "size", "64KB, 1MiB or a number of bytes")
    if size > _MOST_BYTES or (size != int(size) and str(value)[-1].isdigit()):
        raise ValueError(f"{shown(value)} is not a size; write a whole number of bytes below 2**62")
    return int(size)


def parse_rate(value: object) -> float:
    """Return the bytes per second in `1MB/s`, `64KiB`, `100Mbit/s` or a number. Raises ValueError."""
    amount = value
    if isinstance(value, str):
        # Network people write bits as Mbps and Mb/s, and bytes as MBps and MB/s.
        amount = re.sub(r"(?<=[kKMG])b(?=ps$|/s$)|(?<=[kmg])b(?=ps$)", "bit", value.strip())
        amount = re.sub(r"(?i)(/ ?s(ec)?|ps)$", "", amount)
    rate = _quantity(amount, _BYTES | _BITS, "rate", "1MB/s, 100Mbit/s or a number of bytes per second")
    if not 1 <= rate <= _MOST_BYTES:
        raise ValueError(f"{shown(value)} is out of range; the least is 1 byte per second (or use partition)")
    return float(rate)


def format_duration(seconds: float) -> str:
    """Return short text that parses back to exactly `seconds`."""
    if 0.001 <= seconds < 1:
        return f"{(Decimal(repr(seconds)) * 1000).normalize():f}ms"
    return repr(seconds).removesuffix(".0") + "s"
