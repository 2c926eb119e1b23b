"""Durations, sizes and rates, read as people write them."""

import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal

from faultlab.scenario import limits
from faultlab.scenario.problems import nearest, shown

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
_BYTES = {"b": Decimal(1), "byte": Decimal(1), "bytes": Decimal(1)}
for _power, _prefix in enumerate("kmg", start=1):
    _BYTES[f"{_prefix}b"] = Decimal(1000**_power)
    _BYTES[f"{_prefix}ib"] = Decimal(1024**_power)
_BITS = {f"{prefix}bit": Decimal(1000**power) / 8 for power, prefix in enumerate(("", "k", "m", "g"))}
_MOST_BYTES = 2**62

_QUANTITY = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(e[-+]?[0-9]{1,3})?\s*([^\W\d]*)")


def _quantity(value: object, units: Mapping[str, Decimal], noun: str, examples: str) -> Decimal:
    text = str(value).strip().lower() if isinstance(value, int | float | str) else ""
    match = _QUANTITY.fullmatch(text)
    if match and (not match[3] or match[3] in units):
        return Decimal(match[1] + (match[2] or "")) * units.get(match[3], 1)
    remedy = f"write {examples}"
    if match and (guess := nearest(match[3], units)):
        remedy = f"did you mean '{match[1]}{guess}'?"
    elif text.startswith("-"):
        remedy = "it cannot be negative"
    elif "," in text:
        remedy = "write decimals with a point, and thousands with no separator"
    raise ValueError(f"{shown(value)} is not a {noun}; {remedy}")


def parse_duration(value: object) -> float:
    """Seconds, from `250ms`, `1.5 min`, a number or a timedelta. Raises ValueError."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    seconds = _quantity(value, _SECONDS, "duration", "250ms, 2s, 1.5 min or a number of seconds")
    if seconds > limits.DURATION_S:
        raise ValueError(f"{shown(value)} is too long; the limit is {limits.DURATION_S // 3600} h")
    return float(seconds)


def parse_size(value: object) -> int:
    """Bytes, from `64KB`, `1MiB` or a number."""
    size = _quantity(value, _BYTES, "size", "64KB, 1MiB or a number of bytes")
    if size > _MOST_BYTES or (size != int(size) and str(value)[-1].isdigit()):
        raise ValueError(f"{shown(value)} is not a size; write a whole number of bytes below 2**62")
    return int(size)


def parse_rate(value: object) -> float:
    """Bytes per second, from `1MB/s`, `64KiB`, `100Mbit/s` or a number."""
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
    """The shortest text that parses back to exactly `seconds`."""
    exact = Decimal(repr(seconds))
    return (
        f"{(exact * 1000).normalize():f}ms"
        if 0.001 <= seconds < 1
        else f"{seconds!r}".removesuffix(".0") + "s"
    )
