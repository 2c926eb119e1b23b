"""The keys under `expect`, which say what a run must show, and under `known_bug`, which name a known failure.

Each class whose name ends in `Keys` lists the keywords of the model after it, for type checkers and editors.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from pydantic import Field, FiniteFloat, JsonValue, model_validator

from faultlab.scenario import fields, limits, vocabulary
from faultlab.scenario.audit import Acceptances
from faultlab.scenario.base import Model, apply, under
from faultlab.scenario.fields import DurationLike, ErrorLike, Keys, NamesLike, RegexLike, between, one_of
from faultlab.scenario.problems import Flaw

if TYPE_CHECKING:
    from typing_extensions import Unpack

# These hold for any launch. The other keys describe the effect of the faults, and a relaunch has no faults.
_KEYS_OF_RELAUNCH = ("cleanup", "leak_grace", "replicas_agree", "finite", "ignore")
# These are true by default. Their checks stay quiet if there is nothing to test, unless they were asked for.
DEFAULT_CHECKS = {"complete_on_success": "completion", "replicas_agree": "divergence", "finite": "finite"}


class RankExpectKeys(TypedDict, total=False):
    exit: int | str | Sequence[int | str] | None
    raises: ErrorLike | Sequence[ErrorLike]
    match: RegexLike | None
    output: RegexLike | None
    files: NamesLike
    dump: str | PathLike[str] | None
    within: DurationLike | None


class RankExpect(Model):
    """How a rank must end."""

    exit: fields.ExitStatuses | None = None
    raises: fields.Exceptions = ()
    match: fields.Regex | None = None
    output: fields.Regex | None = None
    files: fields.Names = ()
    dump: fields.Name | None = None
    within: fields.Duration | None = None

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[RankExpectKeys]) -> None: ...


class ValueExpect(Model):
    """What a value that the program reports must be."""

    equals: Annotated[JsonValue, fields.Json] = None
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_only_empty_keys(cls, data: object) -> object:
        """Refuse `{equals: null}`. An empty key counts as left out, so any value would pass."""
        if isinstance(data, dict) and data and all(value is None for value in data.values()):
            raise ValueError("compares with nothing; give a value, or write {} to ask only that there is one")
        return data

    def _flaws(self) -> Iterable[Flaw]:
        return apply(self, _bounds_are_ordered)


class StoreOps(Model):
    """Bounds on the total number of store calls. Without `by`, calls of ranks and of launchers both count."""

    key: fields.Name = "*"
    by: Annotated[vocabulary.Caller, one_of("caller", vocabulary.Caller)] | None = None
    min: Annotated[int, between(0)] | None = None
    max: Annotated[int, between(0)] | None = None

    def _flaws(self) -> Iterable[Flaw]:
        return apply(self, _bounds_are_ordered, _has_a_bound)


class Resumes(Model):
    """How an unfinished job is launched again, and how many steps it may repeat."""

    args: fields.Words = ()
    env: dict[fields.Variable, fields.Text] = Field(default_factory=dict)
    max_lost: Annotated[int, between(0)] | None = None
    ranks: Annotated[int, between(1, limits.RANKS)] | None = None
    hosts: fields.Hosts = ()
    accept: Acceptances = ()  # Such a loss of state is only a warning.


class ExpectKeys(TypedDict, total=False):
    ranks: Mapping[Any, RankExpect | Keys]
    command_exit: int | str | Sequence[int | str] | None
    unblocked_within: DurationLike | None
    abort_within: DurationLike
    cleanup: vocabulary.Cleanup
    leak_grace: DurationLike
    store_removed: bool
    values: Mapping[str, ValueExpect | Keys]
    agree: NamesLike
    same_as_baseline: NamesLike
    store_ops: StoreOps | Keys | None
    resumes: bool | Resumes | Keys | None
    complete_on_success: bool
    replicas_agree: bool
    finite: bool
    distinct_samples: bool
    ignore: NamesLike


class Expect(Model):
    """What the checks require of a run."""

    ranks: dict[fields.RankKey, RankExpect] = Field(default_factory=dict)
    command_exit: fields.ExitStatuses | None = None
    unblocked_within: fields.Duration | None = None
    abort_within: fields.Duration = 1.0
    cleanup: Annotated[vocabulary.Cleanup, one_of("cleanup rule", vocabulary.Cleanup)] = "forced"
    leak_grace: fields.Duration = 10.0
    store_removed: bool = False
    values: dict[fields.Name, ValueExpect] = Field(default_factory=dict)
    agree: fields.Names = ()
    same_as_baseline: fields.Names = ()
    store_ops: StoreOps | None = None
    resumes: Annotated[Resumes | None, fields.switch_or_keys(Resumes)] = None
    complete_on_success: bool = True
    replicas_agree: bool = True
    finite: bool = True
    distinct_samples: bool = False
    ignore: fields.Checks = ()

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[ExpectKeys]) -> None: ...

    @property
    def compares_final_state(self) -> bool:
        """Whether the scenario asks to compare the job's final state with that of a fault-free run."""
        return bool(self.resumes) or self.asks_for("complete_on_success")

    @property
    def needs_state(self) -> bool:
        """Whether the ranks must record digests of their weights and of the files that they write."""
        return self.compares_final_state or self.distinct_samples or any(map(self.is_on, DEFAULT_CHECKS))

    def is_on(self, key: str) -> bool:
        """Return whether one of the default checks is in force: its key is true, and it is not ignored."""
        return getattr(self, key) and DEFAULT_CHECKS[key] not in self.ignore

    def without_defaults(self) -> "Expect":
        """Return these expectations with only those of the default checks that they ask for."""
        return self.model_copy(update={key: self.asks_for(key) for key in DEFAULT_CHECKS})

    def asks_for(self, key: str) -> bool:
        """Return whether the scenario itself set this key to true, so that it does not rest on a default."""
        return key in self.model_fields_set and bool(getattr(self, key))

    def of_relaunch(self) -> "Expect":
        """Return the expectations for the launch that `resumes` adds."""
        keys = {key: value for key, value in self.given_keys().items() if key in _KEYS_OF_RELAUNCH}
        return Expect.model_construct(**keys)

    def for_rank(self, rank: int, *, victim: bool) -> RankExpect:
        """Return what is expected of one rank.

        Key by key, the entry for its number overrides the entry for its role, which overrides `all`.
        """
        keys: dict[str, Any] = {}
        for selector in ("all", "victims" if victim else "survivors", rank):
            if selector in self.ranks:
                keys |= self.ranks[selector].given_keys()
        return RankExpect.model_construct(**keys)

    def _flaws(self) -> Iterable[Flaw]:
        return apply(self, _flaws_in_values, _flaws_in_store_ops)


class _RequiredKnownBugKeys(TypedDict):
    fails: NamesLike


class KnownBugKeys(_RequiredKnownBugKeys, total=False):
    match: RegexLike | None
    link: str | None
    strict: bool


class KnownBug(Model):
    """The failure that a scenario reproduces."""

    fails: Annotated[fields.Checks, Field(min_length=1)]
    match: fields.Regex | None = None
    link: fields.Name | None = None
    strict: bool = True

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[KnownBugKeys]) -> None: ...


def _bounds_are_ordered(bounds: ValueExpect | StoreOps) -> Iterator[Flaw]:
    if bounds.min is not None and bounds.max is not None and bounds.min > bounds.max:
        yield Flaw(("min",), f"{bounds.min:g} is above max, {bounds.max:g}; swap them")


def _has_a_bound(ops: StoreOps) -> Iterator[Flaw]:
    if ops.min is None and ops.max is None:
        yield Flaw((), "checks nothing; add min or max")


def _flaws_in_values(expect: Expect) -> Iterator[Flaw]:
    for name, value in expect.values.items():
        yield from under(("values", name), value._flaws())


def _flaws_in_store_ops(expect: Expect) -> Iterator[Flaw]:
    if expect.store_ops:
        yield from under(("store_ops",), expect.store_ops._flaws())
