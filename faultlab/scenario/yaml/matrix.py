"""A matrix's combinations, and their names."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from faultlab.scenario import limits
from faultlab.scenario.base import Model
from faultlab.scenario.placeholders import RUN_TIME_NAME
from faultlab.scenario.problems import Flaw, shown
from faultlab.scenario.yaml import writer

_LONGEST_LABEL = 60


def flaws(matrix: object) -> Iterator[Flaw]:
    if not isinstance(matrix, Mapping):
        yield Flaw(("matrix",), f"expected `name: [values]` pairs, not {shown(matrix)}")
        return
    for name, values in matrix.items():
        path = ("matrix", str(name))
        if name == "here" or RUN_TIME_NAME.fullmatch(str(name)):
            yield Flaw(path, f"${{{name}}} is built in; choose another name", in_key=True)
        elif not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            yield Flaw(path, "is not a name; use letters, digits, _ . and -", in_key=True)
        if not _values(values):
            yield Flaw(path, "has no values, so there would be no case; list at least one")
    if math.prod(len(_values(values)) for values in matrix.values()) > limits.CASES:
        yield Flaw(("matrix",), f"has too many combinations; the limit is {limits.CASES}", in_key=True)


def combinations(matrix: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each case's suffix, such as `[a=1,b=x]`, and its values. The last name varies fastest."""
    axes = [list(zip(_labels(_values(values)), _values(values), strict=True)) for values in matrix.values()]
    for choice in itertools.product(*axes):
        chosen = dict(zip(matrix, choice, strict=True))
        suffix = ",".join(f"{name}={label}" for name, (label, _) in chosen.items())
        yield suffix and f"[{suffix}]", {name: value for name, (_, value) in chosen.items()}


def _values(values: Any) -> Any:
    if values is None:
        return []
    return values if isinstance(values, list | tuple | range) else [values]


def _labels(values: Any) -> list[str]:
    """Values as text; by position where that would be long, or would not tell them apart."""
    labels = list(map(_label, values))
    if len(set(labels)) == len(labels) and all(len(x) <= _LONGEST_LABEL and x.isprintable() for x in labels):
        return labels
    return [f"#{number}" for number in range(1, len(labels) + 1)]


def _label(value: object) -> str:
    if isinstance(value, Model):
        value = writer.to_data(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_label(item)}" for key, item in _first(value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_label, _first(value))) + "]"
    return "null" if value is None else str(value)[: _LONGEST_LABEL + 1]


def _first(items: Any) -> Iterator[Any]:
    return itertools.islice(items, _LONGEST_LABEL)
