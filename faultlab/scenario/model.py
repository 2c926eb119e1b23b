"""The `Scenario` class, the rules that span its launches, and its forms as YAML and as a JSON Schema."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from pydantic import Field, PrivateAttr

from faultlab.adapters.slurm import is_slurm_command
from faultlab.protocol.nodes import Scheduler, Storage
from faultlab.scenario import fields, limits, vocabulary, writer
from faultlab.scenario.audit import AuditSettings
from faultlab.scenario.base import apply, examine, under
from faultlab.scenario.expect import Expect, KnownBug
from faultlab.scenario.fault import Fault
from faultlab.scenario.fields import CommandLike, DurationLike, Keys, NamesLike, between, one_of
from faultlab.scenario.launch import LaunchSettings, launch_flaws, texts_that_start_program
from faultlab.scenario.placeholders import escape, literal, names_checkpoint, too_early, without_checkpoint
from faultlab.scenario.problems import Flaw, KeyPath, Problem, ScenarioError, explain
from faultlab.scenario.sandbox import Sandbox, SandboxSetting
from faultlab.scenario.stop_after import StopAfter, StopSetting

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A tag becomes a pytest marker. pytest gives these markers a meaning, and `-m` does so for the last three.
_RESERVED_TAGS = (
    "skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings", "faultlab", "timeout",
    "and", "or", "not",
)  # fmt: skip


class ScenarioKeys(TypedDict, total=False):
    """The keywords of `Scenario(...)` and of `run(...)`, for type checkers and editors."""

    version: int
    name: str
    description: str
    tags: NamesLike
    run: CommandLike | None
    command: str | Sequence[CommandLike]
    services: Mapping[str, CommandLike]
    ranks: int
    nodes: int | None
    hosts: Sequence[int]
    backend: vocabulary.Backend
    store: vocabulary.Store
    comm_timeout: DurationLike | None
    time_limit: DurationLike
    env: Mapping[str, fields.WordLike]
    cwd: str | PathLike[str] | None
    start_method: vocabulary.StartMethod
    preload: NamesLike
    values: Mapping[str, fields.RegexLike]
    faults: Sequence[Fault | Keys]
    expect: Expect | Keys
    known_bug: KnownBug | Keys | None
    then: Sequence[LaunchSettings | Keys]
    root_marker: str | None
    copy_cwd: bool
    copy_exclude: NamesLike
    sandbox: bool | Sandbox | Keys | None
    clock: vocabulary.Clock
    gpus: vocabulary.Gpus | None
    storage: Storage
    scheduler: Scheduler | None
    fixed_entropy: bool
    stop_after: StopAfter | Keys | None
    repeat: int
    seed: int | None
    audit: AuditSettings | Keys | None
    matrix: Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class UnusedName:
    """A name in the matrix that no placeholder uses."""

    name: str
    value: object  # This is plain data, and is kept only if the name contradicts a key.
    contradicts: bool  # It is also the name of a key, and that key has another value.
    flaw: Flaw


@dataclass(frozen=True)
class Origin:
    """What the loader learned about a case that its keys do not show."""

    unused_names: tuple[UnusedName, ...] = ()
    places: Mapping[Flaw, Problem] = field(default_factory=dict)  # Each warning, with its file and line.
    # These are the places of the entries of `audit.only` and `audit.accept`, which only an audit can judge.
    audit_entries: Mapping[KeyPath, Problem] = field(default_factory=dict)


class Scenario(LaunchSettings):
    """One case. Its attributes are the YAML keys, with durations in seconds and commands as argv words."""

    then: Annotated[tuple[LaunchSettings, ...], fields.Listed, Field(max_length=limits.LAUNCHES)] = ()
    root_marker: fields.Name | None = None  # The loader applies this key, and leaves it out of its result.
    copy_cwd: bool = False
    copy_exclude: fields.Names = ()
    sandbox: SandboxSetting = None
    clock: Annotated[vocabulary.Clock, one_of("clock", vocabulary.Clock)] = "real"
    gpus: Annotated[vocabulary.Gpus, one_of("kind of GPU", vocabulary.Gpus)] | None = None
    storage: Annotated[Storage, one_of("storage", Storage)] = "shared"
    scheduler: Annotated[Scheduler, one_of("scheduler", Scheduler)] | None = None
    fixed_entropy: bool = False
    stop_after: StopSetting = None
    repeat: Annotated[int, between(1)] = 1
    seed: Annotated[int, between(0)] | None = None
    audit: AuditSettings = Field(default_factory=AuditSettings)
    matrix: dict[str, list[Any]] = Field(default_factory=dict)

    _here: Path | None = PrivateAttr(default=None)
    _source: Path | None = PrivateAttr(default=None)
    _origin: Origin = PrivateAttr(default_factory=Origin)

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[ScenarioKeys]) -> None: ...

    def __eq__(self, other: object) -> bool:
        """Compare only the values, and not where they were read from or which defaults were spelled out."""
        return isinstance(other, Scenario) and self.__dict__ == other.__dict__

    @property
    def source(self) -> Path | None:
        """The file that the scenario was loaded from."""
        return self._source

    @property
    def here(self) -> Path | None:
        """The folder at which the paths of its file start."""
        return self._here

    @property
    def confinement(self) -> Sandbox | None:
        """The exceptions to the sandbox, or None if the sandbox is off."""
        return self.sandbox or None

    @property
    def has_private_copy(self) -> bool:
        """Whether each run works in a private copy of `cwd`, as a run in the sandbox always does."""
        needs_copy = self.copy_cwd or self.confinement or self.storage == "local"
        return bool(needs_copy and self.cwd and literal(self.cwd))

    @property
    def scheduled_by(self) -> Scheduler | None:
        """The scheduler. A command such as `sbatch` implies Slurm, so that it never reaches a real one."""
        commands = (words for launch in (self, *self.then) for words in launch.command)
        return self.scheduler or ("slurm" if any(is_slurm_command(words[0]) for words in commands) else None)

    @property
    def is_on_nodes(self) -> bool:
        """Whether the job runs on simulated nodes. A scheduler has at least one."""
        return bool(self.nodes or self.scheduled_by)

    def target_of(self, fault: Fault) -> str:
        """Return a fault's target. A scheduler pre-empts the whole job, unless the fault names another."""
        is_by_scheduler = (
            self.scheduled_by and fault.effect.preempts and "target" not in fault.model_fields_set
        )
        return "job" if is_by_scheduler else fault.target

    @property
    def program_keys(self) -> Hashable:
        """A value that is equal for two launches if they do the same work."""
        program = self.run, self.command, frozenset(self.env.items()), self.cwd, self.stop_after
        return *program, self.ranks, self.nodes, self.storage

    def problem_with_audit_entry(self, key: str, index: int, message: str) -> Problem:
        """Return a problem with an entry of `audit.only` or `audit.accept`, with its line if it has one."""
        path = ("audit", key, index)
        place = self._origin.audit_entries.get(path, Problem(""))
        return Problem(explain(Flaw(path, message)), place.file, place.line, place.column)

    def program_words(self) -> list[tuple[str, ...]]:
        """Return the words of each command that this launch starts, and each variable as `NAME=value`."""
        run = [self.run] if self.run else []
        variables = [(f"{name}={value}",) for name, value in self.env.items()]
        return [*run, *self.command, *self.services.values(), *variables]

    def launches(self) -> tuple[Scenario, ...]:
        """Return the written launches, and then the relaunch that `expect.resumes` may need."""
        written = self.written_launches()
        last = written[-1]
        resumes = last.expect.resumes
        if not resumes:
            return written
        # The last written launch has the arguments already if it is itself a resume.
        has_args = len(written) > 1 and last.program_keys == written[-2]._with_args(resumes.args).program_keys
        relaunch = last._without("faults")._with_args(() if has_args else resumes.args)
        keys: dict[str, Any] = {"env": last.env | resumes.env, "expect": last.expect.of_relaunch()}
        if resumes.ranks:
            nodes = len(resumes.hosts) or (last.nodes and min(last.nodes, resumes.ranks))
            keys |= {"ranks": resumes.ranks, "nodes": nodes}
        if resumes.hosts:
            keys["hosts"] = resumes.hosts
        return (*written, relaunch.model_copy(update=keys))

    def continues(self, earlier: Scenario) -> bool:
        """Return whether this launch runs an earlier one's program, at most with arguments to resume."""
        args = self.expect.resumes.args if self.expect.resumes else ()
        return (
            self.program_keys == earlier._with_args(args).program_keys
            or self._without_checkpoint().program_keys == earlier._without_checkpoint().program_keys
        )

    def _without_checkpoint(self) -> Scenario:
        env = {name: value for name, value in self.env.items() if not names_checkpoint([value])}
        run, command = self.run and without_checkpoint(self.run), tuple(map(without_checkpoint, self.command))
        return self.model_copy(update={"run": run, "command": command, "env": env})

    def _with_args(self, args: tuple[str, ...]) -> Scenario:
        if self.command:
            return self.model_copy(update={"command": tuple((*words, *args) for words in self.command)})
        return self.model_copy(update={"run": (*self.run, *args)}) if self.run else self

    def written_launches(self) -> tuple[Scenario, ...]:
        """Return the first launch, and then each entry of `then` with the keys that it inherits."""
        if not self.then:
            return (self,)
        return (self._without("then"), *map(self._merged_with, self.then))

    def replace(self, **keys: Unpack[ScenarioKeys]) -> Scenario:
        """Return a validated copy with other values for some keys. Raises ScenarioError.

        Unlike `load`, this does not check that the program's files exist.
        """
        copy, flaws = examine(Scenario, {**self.given_keys(), **keys})
        if flaws:
            raise ScenarioError(Problem(explain(flaw)) for flaw in flaws)
        copy._source, copy._here, copy._origin = self._source, self._here, self._origin
        return copy

    def replace_in_launch(self, index: int, **keys: object) -> Scenario:
        """Do as `replace` does, in the launch at this index of `written_launches`."""
        launches: list[dict[str, Any]] = [{}, *(entry.given_keys() for entry in self.then)]
        launches[index] |= keys
        first, *later = launches
        first["then"] = later or None
        return self.replace(**first)

    def _without(self, *keys: str) -> Scenario:
        """Return a copy in which these keys were never set."""
        defaults = {key: Scenario.model_fields[key].get_default(call_default_factory=True) for key in keys}
        copy = self.model_copy(update=defaults)
        copy.model_fields_set.difference_update(keys)
        return copy

    def _merged_with(self, entry: LaunchSettings) -> Scenario:
        """Return the launch that an entry of `then` describes, with the keys that it inherits."""
        # getattr ends the calling rule at a key that was wrong; see `base.apply`.
        keys = {key: getattr(entry, key) for key in entry.model_fields_set}
        for merged in {"env", "values"} & keys.keys():
            keys[merged] = getattr(self, merged) | keys[merged]
        dropped = ["then", "faults", "expect"]
        if keys.keys() & {"run", "command"}:
            dropped += ["run", "command"]
        inherited = self._without(*dropped)
        if "command" in keys:  # A command starts its own ranks, so only the entry can state their number.
            inherited.model_fields_set.discard("ranks")
        return inherited.model_copy(update=keys)

    def _flaws(self) -> Iterable[Flaw]:
        return apply(
            self,
            _flaws_in_launch,
            lambda scenario: flaws_in_then(scenario, _flaws_in_launch),
            _tags_are_not_reserved,
            _matrix_is_expanded,
            _root_is_found,
            _copy_has_a_folder,
            _first_launch_names_no_checkpoint,
            _flaws_in_stop,
            _resumes_only_in_last_launch,
        )


def flaws_in_then(scenario: Scenario, rule: Callable[[Scenario], Iterable[Flaw]]) -> Iterator[Flaw]:
    """Apply `rule` to each entry of `then`. A flaw in an inherited key is left to the first launch."""

    def flaws_in_entry(entry: LaunchSettings) -> Iterator[Flaw]:
        return (flaw for flaw in rule(scenario._merged_with(entry)) if flaw.path[0] in entry.model_fields_set)

    for index, entry in enumerate(scenario.then):
        yield from under(("then", index), apply(entry, flaws_in_entry))


def _flaws_in_launch(launch: Scenario) -> Iterator[Flaw]:
    return apply(launch, launch_flaws, _known_bug_is_checked)


def _known_bug_is_checked(launch: Scenario) -> Iterator[Flaw]:
    if launch.known_bug and not launch.then and set(launch.known_bug.fails) <= set(launch.expect.ignore):
        yield Flaw(("known_bug", "fails"), "`expect.ignore` leaves this check out; remove it there")


def _tags_are_not_reserved(scenario: Scenario) -> Iterator[Flaw]:
    for index, tag in enumerate(scenario.tags):
        if tag in _RESERVED_TAGS:
            yield Flaw(("tags", index), f"{tag!r} means something else to pytest; choose another tag")


def _matrix_is_expanded(scenario: Scenario) -> Iterator[Flaw]:
    if scenario.matrix:
        yield Flaw(("matrix",), "a Scenario is one case; give `matrix` in a file, or as a keyword of run()")


def _root_is_found(scenario: Scenario) -> Iterator[Flaw]:
    if scenario.root_marker:
        yield Flaw(("root_marker",), "a Scenario has its paths already; give this key in a file")


def _copy_has_a_folder(scenario: Scenario) -> Iterator[Flaw]:
    if scenario.copy_cwd and not (scenario.cwd and literal(scenario.cwd)):
        yield Flaw(("copy_cwd",), "has no folder to copy; name one that exists in `cwd`, such as `cwd: .`")
    if scenario.copy_exclude and not (scenario.copy_cwd or scenario.has_private_copy):
        yield Flaw(("copy_exclude",), "has no copy to leave files out of; add `copy_cwd: true`")


def _first_launch_names_no_checkpoint(scenario: Scenario) -> Iterator[Flaw]:
    for key, words in texts_that_start_program(scenario).items():
        if names_checkpoint(words):
            yield Flaw((key,), too_early("${checkpoint} or ${step}"))


def _flaws_in_stop(scenario: Scenario) -> Iterator[Flaw]:
    return under(("stop_after",), scenario.stop_after._flaws() if scenario.stop_after else ())


def _resumes_only_in_last_launch(scenario: Scenario) -> Iterator[Flaw]:
    launches: list[tuple[KeyPath, LaunchSettings]] = [((), scenario)]
    launches += [(("then", index), entry) for index, entry in enumerate(scenario.then)]
    message = "launches the job again by itself, so none can follow it; remove it or the later launches"
    for path, launch in launches[:-1]:
        if launch.expect.resumes:
            yield Flaw((*path, "expect", "resumes"), message, in_key=True)


def dump(scenario: Scenario) -> str:
    """Return YAML that loads as an equal scenario from any folder. To store it, use `masking.dump_masked`."""
    data: dict[str, Any] = {"version": scenario.version, "name": escape(scenario.name)}
    data |= {"root_marker": None} if scenario.root_marker else {}  # It comes before the paths.
    data |= writer.to_data(scenario)
    # A matrix name that contradicts a key makes a run invalid, and must make its replay invalid too.
    matrix = {unused.name: [unused.value] for unused in scenario._origin.unused_names if unused.contradicts}
    if matrix:
        data["matrix"] = matrix
    return writer.document(data)


def schema() -> dict[str, Any]:
    """Return the JSON Schema of a scenario file, for editors.

    It knows the keys and their canonical spellings. Only loading checks which keys go together.
    """
    result = Scenario.model_json_schema()
    for model in (result, *result["$defs"].values()):
        for key, value in model.get("properties", {}).items():
            model["properties"][key] = _allowing_placeholder(value)
    result["description"] = "A faultlab scenario."
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **result}


def _allowing_placeholder(key_schema: dict[str, Any]) -> dict[str, Any]:
    """Widen the schema of a key, because any key may be left empty or take its value from the matrix."""
    bare = {name: item for name, item in key_schema.items() if name not in ("title", "default")}
    forms = [form for form in bare.get("anyOf", [bare]) if form != {"type": "null"}]
    placeholder = {"type": "string", "pattern": r"\$\{[\w.-]+\}"}
    widened: dict[str, Any] = {"anyOf": [*forms, placeholder, {"type": "null"}]}
    if key_schema.get("default") not in (None, [], ""):
        widened["default"] = key_schema["default"]
    return widened
