"""The scenario: a program, its faults and what is expected of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, PrivateAttr

from faultlab.scenario import fields, limits, program, validation
from faultlab.scenario import vocabulary as words
from faultlab.scenario.base import Model
from faultlab.scenario.expect import Expect, KnownBug
from faultlab.scenario.fault import Fault
from faultlab.scenario.fields import between, one_of
from faultlab.scenario.origin import Origin
from faultlab.scenario.placeholders import literal
from faultlab.scenario.problems import Flaw
from faultlab.scenario.rules import scenario_rules
from faultlab.scenario.sandbox import Sandbox, Setting

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from faultlab.scenario.keys import ScenarioKeys


def _readable(version: int) -> int:
    if version > words.VERSION:
        raise ValueError(f"this faultlab reads version {words.VERSION}, not {version}; upgrade faultlab")
    return version


class Launch(Model):
    """The keys of one launch, as an entry of `then` gives them."""

    version: Annotated[int, between(1), AfterValidator(_readable)] = words.VERSION
    name: fields.Name = "scenario"
    description: fields.Text = ""
    tags: fields.Tags = ()
    run: Annotated[fields.Words, AfterValidator(program.checked)] | None = None
    command: fields.Commands = ()
    services: dict[fields.PlainName, fields.Words] = Field(default_factory=dict)
    ranks: Annotated[int, between(1, limits.RANKS)] = 2
    backend: Annotated[words.Backend, one_of("backend", words.Backend)] = "gloo"
    store: Annotated[words.Store, one_of("store", words.Store)] = "tcp"
    comm_timeout: fields.Period | None = None
    time_limit: fields.Period = 60.0
    env: dict[fields.Variable, fields.Text] = Field(default_factory=dict)
    cwd: Annotated[fields.Name, AfterValidator(program.absolute)] | None = None
    start_method: Annotated[words.StartMethod, one_of("start method", words.StartMethod)] = "warm"
    preload: fields.Modules = ()
    values: dict[fields.Name, fields.CapturingRegex] = Field(default_factory=dict)
    faults: Annotated[tuple[Fault, ...], fields.Listed, Field(max_length=limits.FAULTS)] = ()
    expect: Expect = Field(default_factory=Expect)
    known_bug: KnownBug | None = None


class Scenario(Launch):
    """One case. Attributes are the YAML keys; durations are seconds and commands are argv words."""

    then: Annotated[tuple[Launch, ...], fields.Listed, Field(max_length=limits.LAUNCHES)] = ()
    copy_cwd: bool = False
    copy_exclude: fields.Names = ()
    sandbox: Setting = None
    clock: Annotated[words.Clock, one_of("clock", words.Clock)] = "real"
    gpus: Annotated[words.Gpus, one_of("kind of GPU", words.Gpus)] | None = None
    repeat: Annotated[int, between(1)] = 1
    seed: Annotated[int, between(0)] | None = None
    matrix: dict[str, list[Any]] = Field(default_factory=dict)

    _source: Path | None = PrivateAttr(default=None)
    _origin: Origin = PrivateAttr(default_factory=Origin)

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[ScenarioKeys]) -> None: ...

    def __eq__(self, other: object) -> bool:
        """Where a scenario was read from, and which defaults it spells out, make no difference."""
        return isinstance(other, Scenario) and self.__dict__ == other.__dict__

    @property
    def source(self) -> Path | None:
        """The file that it was loaded from."""
        return self._source

    @property
    def function(self) -> tuple[str, str] | None:
        """The file or module, and the name, if `run` is a function."""
        return program.function(self.run) if self.run else None

    @property
    def confinement(self) -> Sandbox | None:
        """The exceptions to the sandbox, or None if the sandbox is off."""
        return self.sandbox or None

    @property
    def has_private_copy(self) -> bool:
        """Whether each run works in a private copy of `cwd`, as a run in the sandbox always does."""
        return bool((self.copy_cwd or self.confinement) and self.cwd and literal(self.cwd))

    @property
    def program_keys(self) -> Hashable:
        """Equal for two launches that do the same work."""
        return self.run, self.command, self.ranks, frozenset(self.env.items()), self.cwd

    def program_words(self) -> list[tuple[str, ...]]:
        """Return the words of each command that this launch starts, and each variable as `NAME=value`."""
        variables = [(f"{name}={value}",) for name, value in self.env.items()]
        return [*filter(None, [self.run]), *self.command, *self.services.values(), *variables]

    def launches(self) -> tuple[Scenario, ...]:
        """All that may take place: those written, then the relaunch that `expect.resumes` asks for."""
        *_, last = written = self.written_launches()
        if not (resumes := last.expect.resumes):
            return written
        keys: dict[str, Any] = {"env": last.env | resumes.env, "expect": last.expect.of_relaunch()}
        if last.command:
            keys["command"] = tuple((*words, *resumes.args) for words in last.command)
        elif last.run:
            keys["run"] = (*last.run, *resumes.args)
        return (*written, last._without("faults").model_copy(update=keys))

    def written_launches(self) -> tuple[Scenario, ...]:
        """This launch, then each entry of `then` with what it inherits."""
        if not self.then:
            return (self,)
        return (self._without("then"), *map(self._followed_by, self.then))

    def replace(self, **keys: Unpack[ScenarioKeys]) -> Scenario:
        """A validated copy with other keys. Raises ScenarioError. Program files are not looked for again."""
        copy = validation.validated(Scenario, self._given() | keys)
        copy._source, copy._origin = self._source, self._origin
        return copy

    def _without(self, *keys: str) -> Scenario:
        defaults = {key: Scenario.model_fields[key].get_default(call_default_factory=True) for key in keys}
        copy = self.model_copy(update=defaults)
        copy.model_fields_set.difference_update(keys)
        return copy

    def _followed_by(self, entry: Launch) -> Scenario:
        # Read through getattr, so that a key that is already reported stops the rule that asked.
        keys = {key: getattr(entry, key) for key in entry.model_fields_set}
        for merged in {"env", "values"} & keys.keys():
            keys[merged] = getattr(self, merged) | keys[merged]
        dropped = ["then", "faults", "expect"]
        if keys.keys() & {"run", "command"}:
            dropped += ["run", "command"]
        inherited = self._without(*dropped)
        if "command" in keys:  # it starts its own ranks, so only the entry itself can state their number
            inherited.model_fields_set.discard("ranks")
        return inherited.model_copy(update=keys)

    def _flaws(self) -> Iterable[Flaw]:
        return scenario_rules.flaws(self)
