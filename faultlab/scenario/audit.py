"""The key `audit`, which holds the options of `faultlab audit` and the findings that a team has accepted."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, create_model

from faultlab import codes
from faultlab.protocol.nodes import Scheduler, Storage
from faultlab.scenario import fields, limits, vocabulary
from faultlab.scenario.base import Model
from faultlab.scenario.fields import between, one_of
from faultlab.scenario.problems import did_you_mean, shown


def _code(value: object) -> str:
    if code := vocabulary.respell(value, codes.names()):
        return code
    hint = did_you_mean(value, codes.names(), otherwise="`faultlab explain` lists the codes")
    raise ValueError(f"unknown code {shown(value)}; {hint}")


def _reason(value: object) -> str:
    if not (reason := " ".join(fields.text(value).split())):
        raise ValueError("is empty; say why the finding is accepted, or link to a report of it")
    return reason


def _has_keys(value: object) -> object:
    if isinstance(value, str):
        raise ValueError(f"an accepted finding needs a reason; write {{code: {value[:40]}, reason: ...}}")
    return value


def _question_names(value: object) -> tuple[str, ...]:
    """Split lists with commas, as `--only` takes them. The audit checks the names."""
    words = value if isinstance(value, list | tuple) else [value]
    return tuple(name.strip() for word in words for name in fields.text(word).split(",") if name.strip())


class Acceptance(Model):
    """A finding that is still listed, but changes no exit code."""

    code: Annotated[str, PlainValidator(_code, json_schema_input_type=str)]
    match: fields.Regex | None = None  # This is searched for in the title, message and line to change.
    reason: Annotated[str, PlainValidator(_reason, json_schema_input_type=str)]

    def covers(self, code: str, texts: Iterable[str]) -> bool:
        return code == self.code and any(re.search(self.match or "", text) for text in texts)


Acceptances = Annotated[
    tuple[Annotated[Acceptance, BeforeValidator(_has_keys)], ...],
    fields.Listed,
    Field(max_length=limits.ACCEPTANCES),
]


class _Options(Model):
    resume: fields.Words = ()
    saves: Annotated[int, between(1)] | None = None
    storage: Annotated[Storage, one_of("storage", Storage)] | None = None
    scheduler: Annotated[Scheduler, one_of("scheduler", Scheduler)] | None = None
    only: Annotated[
        tuple[str, ...], PlainValidator(_question_names, json_schema_input_type=str | list[str])
    ] = ()
    strict: bool = False
    jobs: Annotated[int, between(1, limits.JOBS)] | None = None


if TYPE_CHECKING:
    _WithBudget = _Options
else:  # A class cannot declare a key that is one of Python's keywords.
    _WithBudget = create_model("_WithBudget", __base__=_Options, **{"for": (fields.Budget | None, None)})


class AuditSettings(_WithBudget):
    """How a job is audited. Each key but `accept` has a flag of the same name."""

    accept: Acceptances = ()

    @property
    def budget_s(self) -> float | None:
        """The value of the key `for`."""
        seconds: Any = getattr(self, "for")
        return None if seconds is None else float(seconds)
