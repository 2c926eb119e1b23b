"""The keys of one launch, the program that `run` names, and the rules about which of these keys go together.

A scenario has these keys for its first launch, and each entry of `then` has them for a later one. An entry
inherits the keys that it leaves out, so the rules here are applied only after `Scenario` has merged those in.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from faultlab.adapters import is_launcher
from faultlab.scenario import fields, limits, vocabulary
from faultlab.scenario.base import Model, apply, under
from faultlab.scenario.expect import Expect, KnownBug
from faultlab.scenario.fault import Fault
from faultlab.scenario.fields import between, one_of
from faultlab.scenario.placeholders import PATTERN, RUN_TIME_NAME
from faultlab.scenario.problems import Flaw, KeyPath, shown, unknown
from faultlab.scenario.vocabulary import TARGETS, VERSION, is_dotted_name

SCRIPT_SUFFIXES = (".py", ".sh", ".sbatch", ".slurm")

_INTERPRETERS = re.compile(r"python[\d.]*|bash|sh")


def starts_another_program(word: str) -> bool:
    """Return whether `word` is an interpreter or a launcher, whose arguments name the real program."""
    return is_launcher(word) or bool(_INTERPRETERS.fullmatch(word))


def function_in(run: tuple[str, ...]) -> tuple[str, str] | None:
    """Return the file or module and the function's name, if `run` is `file.py:name` or `module:name`."""
    home, _, name = run[0].rpartition(":")
    if (home.endswith(".py") or is_dotted_name(home)) and is_dotted_name(name) and not name.endswith(".py"):
        return home, name
    return None


def file_in(run: tuple[str, ...]) -> str | None:
    """Return the file that `run` names, or None if it names a module."""
    if function := function_in(run):
        return function[0] if function[0].endswith(".py") else None
    return None if run[0].startswith("-") or starts_another_program(run[0]) else run[0]


def name_of_program(words: Sequence[str]) -> str:
    """Return a name for what a command runs, after its script, or else its module or its program."""
    parts: list[str] = []
    for before, word in pairwise(["", *words]):
        parts += word.split() if re.fullmatch("-[a-z]*c", before) else [word]  # That is a line for a shell.
    module, takes_module = "", False
    for before, word in pairwise(["", *parts]):
        file = word.rpartition(":")[0] if ".py:" in word else word
        # In `-m pkg.train --config small.py`, the file is no script.
        if file.endswith(SCRIPT_SUFFIXES) and not (
            word.startswith("-") or (module and before.startswith("-"))
        ):
            return Path(file).stem
        if takes_module and not module and is_dotted_name(word):
            is_a_launcher = is_launcher(word) or is_launcher(word.partition(".")[0])
            module, takes_module = "" if is_a_launcher else word, False
        takes_module |= word in ("-m", "--module")
    return module or Path(words[0]).stem or "command"


def absolute(path: str, here: str = "") -> str:
    """Resolve `path` from the folder `here`, or from the current one, unless it is in `${workdir}`."""
    if path.startswith("${workdir}"):
        return path
    return os.path.abspath(os.path.join(here, os.path.expanduser(path)))


def with_absolute_file(run: tuple[str, ...], here: str = "") -> tuple[str, ...]:
    path = file_in(run)
    return run if path is None else (absolute(path, here) + run[0].removeprefix(path), *run[1:])


def _checked_run(run: tuple[str, ...]) -> tuple[str, ...]:
    if starts_another_program(run[0]):
        raise ValueError(f"faultlab starts the ranks itself; leave out {run[0]!r}, or use `command` instead")
    if run[0].startswith("-") and not (run[0] == "-m" and len(run) > 1 and is_dotted_name(run[1])):
        forms = "`train.py args`, `-m package.module args`, `file.py:name` or `package.module:name`"
        raise ValueError(f"{shown(' '.join(run))} names no program; write {forms}")
    if function_in(run) and len(run) > 1:
        raise ValueError(f"a function takes no arguments; remove {shown(' '.join(run[1:]))}, or use `env`")
    return with_absolute_file(run)


def _checked_version(version: int) -> int:
    if version > VERSION:
        raise ValueError(f"this faultlab reads version {VERSION}, not {version}; upgrade faultlab")
    return version


class LaunchSettings(Model):
    """The keys of one launch, as an entry of `then` gives them."""

    version: Annotated[int, between(1), AfterValidator(_checked_version)] = VERSION
    name: fields.Name = "scenario"
    description: fields.Text = ""
    tags: fields.Tags = ()
    run: Annotated[fields.Words, AfterValidator(_checked_run)] | None = None
    command: fields.Commands = ()
    services: dict[fields.PlainName, fields.Words] = Field(default_factory=dict)
    ranks: Annotated[int, between(1, limits.RANKS)] = 2
    nodes: Annotated[int, between(1, limits.RANKS)] | None = None
    hosts: fields.Hosts = ()
    backend: Annotated[vocabulary.Backend, one_of("backend", vocabulary.Backend)] = "gloo"
    store: Annotated[vocabulary.Store, one_of("store", vocabulary.Store)] = "tcp"
    comm_timeout: fields.Period | None = None
    time_limit: fields.Period = 60.0
    env: dict[fields.Variable, fields.Text] = Field(default_factory=dict)
    cwd: Annotated[fields.Name, AfterValidator(absolute)] | None = None
    start_method: Annotated[vocabulary.StartMethod, one_of("start method", vocabulary.StartMethod)] = "warm"
    preload: fields.Modules = ()
    values: dict[fields.Name, fields.CapturingRegex] = Field(default_factory=dict)
    faults: Annotated[tuple[Fault, ...], fields.Listed, Field(max_length=limits.FAULTS)] = ()
    expect: Expect = Field(default_factory=Expect)
    known_bug: KnownBug | None = None

    @property
    def function(self) -> tuple[str, str] | None:
        """The file or module and the function's name, if `run` is a function."""
        return function_in(self.run) if self.run else None


def texts_that_start_program(launch: LaunchSettings) -> dict[str, Iterable[str]]:
    """Return the words of the launch's commands and the values of its variables, by key."""
    return {
        "run": launch.run or (),
        "command": chain(*launch.command),
        "services": chain(*launch.services.values()),
        "env": launch.env.values(),
    }


def launch_flaws(launch: LaunchSettings) -> Iterator[Flaw]:
    """Apply the rules for one launch, which must already have the keys that it inherits."""
    return apply(
        launch,
        _has_one_program,
        _nodes_can_be_filled,
        _hosts_are_distinct,
        _placeholders_are_filled,
        _services_are_not_named_as_targets,
        _flaws_in_faults,
        _follows_names_a_fault,
        _flaws_in_expect,
        _resume_args_can_be_passed,
        _expected_ranks_exist,
    )


def _has_one_program(launch: LaunchSettings) -> Iterator[Flaw]:
    if launch.run and launch.command:
        yield Flaw(("command",), "stands in place of `run`; remove one of the two", in_key=True)


def _nodes_can_be_filled(launch: LaunchSettings) -> Iterator[Flaw]:
    nodes, commands = launch.nodes or 1, len(launch.command)
    if launch.nodes and commands > 1 and commands != nodes:
        hint = "give one command, which runs on each node, or one for each node"
        yield Flaw(("nodes",), f"there are {commands} commands for {nodes} nodes; {hint}")
    elif nodes > launch.ranks and (launch.run or "ranks" in launch.model_fields_set):
        yield Flaw(
            ("nodes",), f"{nodes} nodes need {nodes} ranks, and there are {launch.ranks}; raise `ranks`"
        )


def _hosts_are_distinct(launch: LaunchSettings) -> Iterator[Flaw]:
    resumes = launch.expect.resumes
    for path, hosts, other_size in (
        (("hosts",), launch.hosts, None),
        (("expect", "resumes", "hosts"), resumes and resumes.hosts, resumes and resumes.ranks),
    ):
        if hosts and len(set(hosts)) < len(hosts):
            yield Flaw(path, "names a host twice; give each node a host of its own")
        elif hosts and other_size and len(hosts) > other_size:
            yield Flaw(path, f"{len(hosts)} hosts need {len(hosts)} ranks; raise `ranks`, or name fewer")
        elif hosts and not other_size and launch.nodes and len(hosts) != launch.nodes:
            yield Flaw(path, f"needs one host for each of the {launch.nodes} nodes, and has {len(hosts)}")


def _placeholders_are_filled(launch: LaunchSettings) -> Iterator[Flaw]:
    """Catch `${here}` or a matrix name in a direct call of `Scenario(...)`, which expands nothing."""
    texts = texts_that_start_program(launch) | {"cwd": [launch.cwd or ""]}
    for key, words in texts.items():
        for placeholder in _unknown_placeholders(words):
            hint = "give these keys in a file or as keywords of run(), or write $${ for a literal ${"
            yield Flaw((key,), f"{placeholder} has no value in a finished Scenario; {hint}")
    if resumes := launch.expect.resumes:
        for placeholder in _unknown_placeholders([*resumes.args, *resumes.env.values()]):
            hint = "write ${checkpoint} or ${step} for the newest checkpoint, or $${ for a literal ${"
            yield Flaw(("expect", "resumes"), f"{placeholder} has no value; {hint}")


def _unknown_placeholders(words: Iterable[str]) -> Iterator[str]:
    for match in chain(*map(PATTERN.finditer, words)):
        if match[1] is not None and not (match[2] and RUN_TIME_NAME.fullmatch(match[1])):
            yield match[0]


def _services_are_not_named_as_targets(launch: LaunchSettings) -> Iterator[Flaw]:
    for name in launch.services:
        # Older scenarios may have a service named `children`. That is ambiguous only if a fault targets it.
        if name.lower() == "children" and all(fault.target != "children" for fault in launch.faults):
            continue
        # A service may be named `node` or `job`. A fault with that target then hits the service.
        if name.lower() in TARGETS and name not in ("node", "job"):
            yield Flaw(("services", name), f"{name!r} is a built-in target; rename the service", in_key=True)


def _flaws_in_faults(launch: LaunchSettings) -> Iterator[Flaw]:
    """Apply each fault's own rules, and check that what the fault names exists in this launch."""
    rules: list[Callable[[Fault], Iterable[Flaw]]] = [
        lambda fault: _ranks_exist(launch, ("rank",), fault.rank),
        lambda fault: _ranks_exist(launch, ("group",), fault.group),
        *(
            partial(rule, launch)
            for rule in (_peers_exist, _launcher_exists, _target_exists, _attempt_exists)
        ),
    ]
    for index, fault in enumerate(launch.faults):
        yield from under(("faults", index), [*fault._flaws(), *apply(fault, *rules)])


def _ranks_exist(launch: LaunchSettings, path: KeyPath, ranks: Iterable[int | str] | None) -> Iterator[Flaw]:
    # A command chooses its own world size, and so does a marked test unless the scenario gives one.
    if launch.command or not (launch.run or "ranks" in launch.model_fields_set):
        return
    for rank in ranks or ():
        if isinstance(rank, int) and rank >= launch.ranks:
            hint = f"the highest is {launch.ranks - 1}, so lower it or raise `ranks`"
            yield Flaw(path, f"rank {rank} is out of range with `ranks: {launch.ranks}`; {hint}")


def _peers_exist(launch: LaunchSettings, fault: Fault) -> Iterator[Flaw]:
    yield from _ranks_exist(launch, ("peers",), fault.peers)
    if len(fault.peers or ()) == 1 and fault.peers == fault.rank:
        yield Flaw(("peers",), "a rank has no link to itself; name another rank, or store")


def _launcher_exists(launch: LaunchSettings, fault: Fault) -> Iterator[Flaw]:
    launchers = launch.nodes or len(launch.command) if launch.command else 0
    if fault.launcher is not None and fault.launcher >= launchers:
        hint = f"use 0 to {launchers - 1}" if launchers else "only `command` has launchers"
        yield Flaw(("launcher",), f"there is no launcher {fault.launcher}; {hint}")


def _target_exists(launch: LaunchSettings, fault: Fault) -> Iterator[Flaw]:
    if fault.target not in TARGETS and fault.target not in launch.services:
        yield Flaw(("target",), unknown("target or service", fault.target, [*TARGETS, *launch.services]))
    elif fault.target == "launcher" and not launch.command:
        yield Flaw(("target",), "only `command` has a launcher; use `command`, or another target")


def _attempt_exists(launch: LaunchSettings, fault: Fault) -> Iterator[Flaw]:
    if (fault.attempt or 1) > 1 and launch.run:
        message = "`run` starts each rank once; use a `command` that restarts ranks, or `then`"
        yield Flaw(("attempt",), message)


def _follows_names_a_fault(launch: LaunchSettings) -> Iterator[Flaw]:
    """Check that ids are unique, that each `follows` names one, and that no fault waits for itself."""
    follows: dict[str, str | None] = {}
    for index, fault in enumerate(launch.faults):
        if fault.id in follows:
            yield Flaw(("faults", index, "id"), f"another fault is already {fault.id!r}; rename one")
        elif fault.id is not None:
            follows[fault.id] = fault.follows
    for index, fault in enumerate(launch.faults):
        if fault.follows is not None and fault.follows not in follows:
            yield Flaw(("faults", index, "follows"), unknown("fault id", fault.follows, follows))
        elif cycle := _cycle_through(fault.id, follows):
            yield Flaw(("faults", index, "follows"), f"forms a cycle ({cycle}); remove one `follows`")


def _cycle_through(start: str | None, follows: dict[str, str | None]) -> str | None:
    """Return the chain of ids that leads from `start` back to it, as in `a -> b -> a`, if there is one."""
    seen: dict[str, None] = {}
    name = start
    while name is not None and name not in seen:
        seen[name] = None
        name = follows.get(name)
    return " -> ".join([*seen, name]) if name is not None and name == start else None


def _flaws_in_expect(launch: LaunchSettings) -> Iterator[Flaw]:
    yield from under(("expect",), launch.expect._flaws())
    if launch.expect.command_exit and launch.run:
        message = "applies only to a `command`; for the ranks of a `run`, write `ranks: {all: {exit: ...}}`"
        yield Flaw(("expect", "command_exit"), message, in_key=True)


def _resume_args_can_be_passed(launch: LaunchSettings) -> Iterator[Flaw]:
    is_function = launch.function or not (launch.run or launch.command)  # With neither, it is a marked test.
    if launch.expect.resumes and launch.expect.resumes.args and is_function:
        yield Flaw(("expect", "resumes", "args"), "a function takes no arguments; use `env` instead")


def _expected_ranks_exist(launch: LaunchSettings) -> Iterator[Flaw]:
    for rank in launch.expect.ranks:
        for flaw in _ranks_exist(launch, ("expect", "ranks", rank), [rank]):
            yield flaw._replace(in_key=True)
