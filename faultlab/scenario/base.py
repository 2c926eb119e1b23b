"""The base class of a scenario's models, and the validation that finds all of their flaws at once.

Validation has two stages. pydantic checks each value by itself, and then *rules* check which keys go
together. A rule is a function that yields a `Flaw` for each mistake. A model lists its rules in `_flaws`.

pydantic builds no model if any value is wrong, so one typo would hide all that the rules have to say.
`examine` therefore validates such data a second time, and salvages a model in which the wrong keys are
absent. A rule that reads an absent key gets an AttributeError, and `apply` silently ends that rule. So
`ranks: four` is reported once, and does not also put every fault's rank out of range.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from faultlab.scenario.problems import Flaw, KeyPath, explain, nearest, shown, unknown

# These are pydantic contexts. Under either, `examine` applies the rules itself, to keep their flaws apart.
_FIELDS_ONLY = "fields only"
_SALVAGE = "salvage"  # Validation never fails, and a key that is wrong is absent from the model.

_BROKEN = object()  # This stands for a wrong value until its key is removed.

# What each of pydantic's kinds of error expected to find.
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

T = TypeVar("T")
M = TypeVar("M", bound="Model")


class Model(BaseModel):
    """A frozen model that refuses unknown keys, and is checked by rules."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def given_keys(self) -> dict[str, Any]:
        """Return the keys that were set, with their values, in the order in which the class declares them."""
        return {key: value for key, value in self.__dict__.items() if key in self.model_fields_set}

    def _flaws(self) -> Iterable[Flaw]:
        """Apply the rules of this model, and of the models within it."""
        return ()

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, data: object, info: ValidationInfo) -> object:
        """Treat a key with no value, such as a bare `faults:`, as if it were left out."""
        if not isinstance(data, Mapping):
            return data
        fields = cls.model_fields
        given = {key: value for key, value in data.items() if value is not None or key not in fields}
        if info.context != _SALVAGE:
            return given
        # After `rnaks: 4`, the rules must not go on with the default of `ranks`.
        misspelled = [nearest(key, fields) for key in given if key not in fields]
        required = [key for key, field in fields.items() if field.is_required()]
        merged = dict.fromkeys(misspelled + required, _BROKEN) | given
        return {key: value for key, value in merged.items() if key in fields}

    @field_validator("*", mode="wrap")
    @classmethod
    def _salvage(cls, value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
        if info.context != _SALVAGE:
            return handler(value)
        with suppress(ValidationError):
            return value if value is _BROKEN else handler(value)
        return _BROKEN

    @model_validator(mode="after")
    def _apply_rules(self: M, info: ValidationInfo) -> M:
        if info.context == _SALVAGE:
            for key in [key for key, value in self.__dict__.items() if value is _BROKEN]:
                del self.__dict__[key]
        elif info.context != _FIELDS_ONLY and (flaws := list(self._flaws())):
            raise ValueError("\n".join(map(explain, flaws)))
        return self


def apply(subject: T, *rules: Callable[[T], Iterable[Flaw]]) -> Iterator[Flaw]:
    """Yield the flaws that each rule finds in `subject`. A rule ends when it reads a key that was wrong."""
    for rule in rules:
        try:
            yield from rule(subject)
        except AttributeError as error:
            if not (isinstance(error.obj, Model) and error.name in type(error.obj).model_fields):
                raise


def under(path: KeyPath, flaws: Iterable[Flaw]) -> Iterator[Flaw]:
    """Yield the flaws of the part at `path`, with `path` put in front of their keys."""
    return (flaw._replace(path=path + flaw.path) for flaw in flaws)


def rewritten(model: M, change: Callable[[str, Any], Any]) -> M:
    """Copy a model, with each value replaced by `change(key, value)`. If that is None, look inside it."""

    def inside(value: Any) -> Any:
        if isinstance(value, Model):
            return rewritten(value, change)
        if isinstance(value, dict):
            return {key: inside(item) for key, item in value.items()}
        return tuple(map(inside, value)) if isinstance(value, tuple) else value

    given = model.given_keys()
    new = {key: change(key, value) or inside(value) for key, value in given.items()}
    return model.model_copy(update={key: value for key, value in new.items() if value != given[key]})


def examine(model: type[M], data: dict[Any, Any]) -> tuple[M, list[Flaw]]:
    """Validate `data`, and return the model with all of its flaws. The model lacks any key that was wrong."""
    flaws = []
    try:
        result = model.model_validate(data, context=_FIELDS_ONLY)
    except ValidationError as error:
        flaws = [_flaw_from(model, details) for details in error.errors(include_url=False)]
        result = model.model_validate(data, context=_SALVAGE)
    return result, [*flaws, *result._flaws()]


def _flaw_from(model: type[Model], details: ErrorDetails) -> Flaw:
    """Put one of pydantic's errors into the words of a scenario file."""
    path = tuple(step for step in details["loc"] if step != "[key]")
    kind, context = details["type"], details.get("ctx", {})
    if kind in ("extra_forbidden", "invalid_key"):
        message = _describe_unknown_key(model, path)
        # YAML reads `{rank: 0,1}` as the key `rank`, and a key `1` with no value.
        if details["input"] is None and len(path) > 1 and ":" not in str(path[-1]):
            message += " (if it is part of the value before the comma, use quotes or [...])"
        return Flaw(path, message, in_key=True)
    if kind == "missing":
        return Flaw(path[:-1], f"`{path[-1]}` is missing; add it")
    if kind == "too_long":
        return Flaw(path, f"has too many items; the limit is {context['max_length']}")
    if kind in _EXPECTED:
        return Flaw(path, f"expected {_EXPECTED[kind]}, not {shown(details['input'])}")
    return Flaw(path, str(context.get("error", details["msg"])), in_key=path != details["loc"])


def _describe_unknown_key(root: type[Model], path: KeyPath) -> str:
    """Say whether the key lacks a space after its colon, stands at the wrong level, or is misspelled."""
    key, owner = str(path[-1]), root
    for step in path[:-1]:
        if step in owner.model_fields:
            owner = next(_models_in(owner.model_fields[str(step)].annotation), owner)
    name, colon, value = key.partition(":")
    if colon and name in owner.model_fields:
        return f"a space is missing after the colon; write `{name}: {value}`"
    for parent, field in owner.model_fields.items():
        if parent != "then" and any(key in part.model_fields for part in _models_in(field.annotation)):
            return f"unknown key {key!r} at this level; it belongs under `{parent}`"
    if owner is not root and key in root.model_fields:
        return f"unknown key {key!r} at this level; it belongs at the top of the scenario"
    return unknown("key", key, owner.model_fields)


def _models_in(annotation: object) -> Iterator[type[Model]]:
    """Yield the model classes that occur in a field's type."""
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Model):
        yield annotation
