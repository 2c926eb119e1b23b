"""What all of a scenario's models share: frozen, closed to unknown keys, and checked by rules."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from faultlab.scenario.problems import Flaw, KeyPath, explain, nearest

# Validation contexts. Under either, the caller applies the rules, so that it can locate their flaws.
FIELDS_ONLY = "fields only"
SALVAGE = "salvage"  # never fails: a key that is wrong is absent from the result

_BROKEN = object()

T = TypeVar("T")
M = TypeVar("M", bound="Model")


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def _flaws(self) -> Iterable[Flaw]:
        """What is wrong between this model's keys, those of its parts included."""
        return ()

    def _given(self) -> dict[str, Any]:
        """The keys that were set, in the order of their declaration."""
        return {key: value for key, value in self.__dict__.items() if key in self.model_fields_set}

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, data: object, info: ValidationInfo) -> object:
        """A key with no value, such as a bare `faults:`, is a key left out."""
        if not isinstance(data, Mapping):
            return data
        fields = cls.model_fields
        given = {key: value for key, value in data.items() if value is not None or key not in fields}
        if info.context != SALVAGE:
            return given
        meant = [nearest(key, fields) for key in given if key not in fields]
        required = [key for key, field in fields.items() if field.is_required()]
        merged = dict.fromkeys(meant + required, _BROKEN) | given
        return {key: value for key, value in merged.items() if key in fields}

    @field_validator("*", mode="wrap")
    @classmethod
    def _salvage(cls, value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
        if info.context != SALVAGE:
            return handler(value)
        with suppress(ValidationError):
            return value if value is _BROKEN else handler(value)
        return _BROKEN

    @model_validator(mode="after")
    def _apply_rules(self: M, info: ValidationInfo) -> M:
        if info.context == SALVAGE:
            for key in [key for key, value in self.__dict__.items() if value is _BROKEN]:
                del self.__dict__[key]
        elif info.context != FIELDS_ONLY and (flaws := list(self._flaws())):
            raise ValueError("\n".join(map(explain, flaws)))
        return self


def apply(subject: T, *rules: Callable[[T], Iterable[Flaw]]) -> Iterator[Flaw]:
    """Every rule's flaws. A rule stops at a key that is already reported, and so absent: see SALVAGE."""
    for rule in rules:
        try:
            yield from rule(subject)
        except AttributeError as error:
            if not (isinstance(error.obj, Model) and error.name in type(error.obj).model_fields):
                raise


def under(path: KeyPath, flaws: Iterable[Flaw]) -> Iterator[Flaw]:
    return (flaw._replace(path=path + flaw.path) for flaw in flaws)
