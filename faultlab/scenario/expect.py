"""What a run must show, and which failure is already known."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, FiniteFloat, JsonValue, model_validator

from faultlab.scenario import fields
from faultlab.scenario import vocabulary as words
from faultlab.scenario.base import Model, apply, under
from faultlab.scenario.fields import between, one_of
from faultlab.scenario.problems import Flaw

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from faultlab.scenario.keys import ExpectKeys, KnownBugKeys, RankExpectKeys

_FOR_RELAUNCH = ("cleanup", "leak_grace", "replicas_agree", "finite", "ignore")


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
    """What a value must be."""

    equals: Annotated[JsonValue, fields.Json] = None
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _not_only_empty_keys(cls, data: object) -> object:
        """Empty keys are left out, which would let `equals: null` pass for any value."""
        if isinstance(data, dict) and data and all(value is None for value in data.values()):
            raise ValueError("compares with nothing; give a value, or write {} to ask only that there is one")
        return data

    def _flaws(self) -> Iterable[Flaw]:
        return apply(self, _bounds)


class StoreOps(Model):
    """Bounds on the total of store calls. With no `by`, ranks and launchers both count."""

    key: fields.Name = "*"
    by: Annotated[words.Caller, one_of("caller", words.Caller)] | None = None
    min: Annotated[int, between(0)] | None = None
    max: Annotated[int, between(0)] | None = None

    def _flaws(self) -> Iterable[Flaw]:
        return apply(self, _bounds, _some_bound)


class Resumes(Model):
    """How an unfinished job is launched again, and how many steps it may repeat."""

    args: fields.Words = ()
    env: dict[fields.Variable, fields.Text] = Field(default_factory=dict)
    max_lost: Annotated[int, between(0)] | None = None


class Expect(Model):
    """What the checks ask of a run."""

    ranks: dict[fields.RankKey, RankExpect] = Field(default_factory=dict)
    command_exit: fields.ExitStatuses | None = None
    unblocked_within: fields.Duration | None = None
    abort_within: fields.Duration = 1.0
    cleanup: Annotated[words.Cleanup, one_of("cleanup rule", words.Cleanup)] = "forced"
    leak_grace: fields.Duration = 10.0
    store_removed: bool = False
    values: dict[fields.Name, ValueExpect] = Field(default_factory=dict)
    agree: fields.Names = ()
    same_as_baseline: fields.Names = ()
    store_ops: StoreOps | None = None
    resumes: Annotated[Resumes | None, fields.switch_or_keys(Resumes)] = None
    complete_on_success: bool = False
    replicas_agree: bool = False
    finite: bool = False
    ignore: fields.Checks = ()

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[ExpectKeys]) -> None: ...

    @property
    def compares_final_state(self) -> bool:
        return bool(self.resumes or self.complete_on_success)

    @property
    def needs_state(self) -> bool:
        """Whether weights and written files must be digested."""
        return self.compares_final_state or self.replicas_agree or self.finite

    def of_relaunch(self) -> "Expect":
        """What holds for any launch. The rest speaks of the faults."""
        return Expect.model_construct(
            **{key: value for key, value in self._given().items() if key in _FOR_RELAUNCH}
        )

    def for_rank(self, rank: int, *, victim: bool) -> RankExpect:
        """What is asked of one rank: its number beats its role, which beats `all`, key by key."""
        keys: dict[str, Any] = {}
        for selector in ("all", "victims" if victim else "survivors", rank):
            if selector in self.ranks:
                keys |= self.ranks[selector]._given()
        return RankExpect.model_construct(**keys)

    def _flaws(self) -> Iterable[Flaw]:
        return apply(self, _values, _store_ops)


class KnownBug(Model):
    """The failure that a scenario reproduces."""

    fails: Annotated[fields.Checks, Field(min_length=1)]
    match: fields.Regex | None = None
    link: fields.Name | None = None
    strict: bool = True

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[KnownBugKeys]) -> None: ...


def _bounds(bounds: ValueExpect | StoreOps) -> Iterator[Flaw]:
    if bounds.min is not None and bounds.max is not None and bounds.min > bounds.max:
        yield Flaw(("min",), f"{bounds.min:g} is above max, {bounds.max:g}; swap them")


def _some_bound(ops: StoreOps) -> Iterator[Flaw]:
    if ops.min is None and ops.max is None:
        yield Flaw((), "checks nothing; add min or max")


def _values(expect: Expect) -> Iterator[Flaw]:
    for name, value in expect.values.items():
        yield from under(("values", name), value._flaws())


def _store_ops(expect: Expect) -> Iterator[Flaw]:
    if expect.store_ops:
        yield from under(("store_ops",), expect.store_ops._flaws())
