"""From plain data to a model, or to all of its flaws at once."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from faultlab.scenario.base import FIELDS_ONLY, SALVAGE, Model
from faultlab.scenario.problems import Flaw, KeyPath, Problem, ScenarioError, explain, shown, unknown

M = TypeVar("M", bound=Model)

_EXPECTED = {
    "model_type": "`key: value` pairs",
    "dict_type": "`name: value` pairs",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "float_type": "a number",
    "float_parsing": "a number",
    "finite_number": "a finite number",
    "too_short": "at least one item",
}


def examine(model: type[M], data: dict[Any, Any]) -> tuple[M, list[Flaw]]:
    """The model and its flaws. If there are any, the model lacks the keys that were wrong."""
    flaws = []
    try:
        result = model.model_validate(data, context=FIELDS_ONLY)
    except ValidationError as error:
        flaws = [_flaw(model, details) for details in error.errors(include_url=False)]
        result = model.model_validate(data, context=SALVAGE)
    return result, [*flaws, *result._flaws()]


def validated(model: type[M], data: dict[Any, Any]) -> M:
    result, flaws = examine(model, data)
    if flaws:
        raise ScenarioError(Problem(explain(flaw)) for flaw in flaws)
    return result


def _flaw(model: type[Model], details: ErrorDetails) -> Flaw:
    path = tuple(step for step in details["loc"] if step != "[key]")
    kind, context = details["type"], details.get("ctx", {})
    if kind in ("extra_forbidden", "invalid_key"):
        split_off = " (if it is part of the value before the comma, use quotes or [...])"
        hint = split_off if details["input"] is None and len(path) > 1 and ":" not in str(path[-1]) else ""
        return Flaw(path, _unknown_key(model, path) + hint, in_key=True)
    if kind == "missing":
        return Flaw(path[:-1], f"`{path[-1]}` is missing; add it")
    if kind == "too_long":
        return Flaw(path, f"has too many items; the limit is {context['max_length']}")
    if kind in _EXPECTED:
        return Flaw(path, f"expected {_EXPECTED[kind]}, not {shown(details['input'])}")
    return Flaw(path, str(context.get("error", details["msg"])), in_key=path != details["loc"])


def _unknown_key(root: type[Model], path: KeyPath) -> str:
    key, owner = str(path[-1]), root
    for step in path[:-1]:
        if step in owner.model_fields:
            owner = next(_models(owner.model_fields[str(step)].annotation), owner)
    name, colon, value = key.partition(":")
    if colon and name in owner.model_fields:
        return f"a space is missing after the colon; write `{name}: {value}`"
    for parent, field in owner.model_fields.items():
        if parent != "then" and any(key in part.model_fields for part in _models(field.annotation)):
            return f"unknown key {key!r} at this level; it belongs under `{parent}`"
    if owner is not root and key in root.model_fields:
        return f"unknown key {key!r} at this level; it belongs at the top of the scenario"
    return unknown("key", key, owner.model_fields)


def _models(annotation: object) -> Iterator[type[Model]]:
    """The models that a field holds."""
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Model):
        yield annotation
