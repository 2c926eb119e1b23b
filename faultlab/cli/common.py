"""What the commands share: their options, their output, the progress bar and the exit codes."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from faultlab.adapters.slurm import is_slurm_command
from faultlab.cli.arguments import is_script
from faultlab.history.folders import DEFAULT_OUT
from faultlab.report.text import one_line, printable, printable_json
from faultlab.runner.out_folder import check_out_folder
from faultlab.scenario import (
    Problem,
    SandboxFlags,
    Scenario,
    ScenarioError,
    build,
    limits,
    load_all,
    parse_duration,
    parse_fault,
    protected,
    warnings_of,
)
from faultlab.scenario.launch import name_of_program
from faultlab.scenario.loader import is_yaml
from faultlab.scenario.masking import masked
from faultlab.scenario.placeholders import escape
from faultlab.search.engine import Search
from faultlab.search.experiments import Bug, Outcome, worst

BAD_INPUT, BROKE, INTERRUPTED = 2, 4, 130
_SETTING = re.compile(r"[A-Za-z_]\w*=")
_EXIT_CODES: dict[Outcome, int] = {
    "pass": 0,
    "known": 0,
    "fail": 1,
    "fixed": 1,
    "invalid": 3,
    "skip": 3,
    "error": 4,
}

console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
errors = Console(soft_wrap=True, markup=False, highlight=False, emoji=False, stderr=True)


class _StartMethod(str, enum.Enum):
    WARM = "warm"
    COLD = "cold"


class _Clock(str, enum.Enum):
    REAL = "real"
    VIRTUAL = "virtual"


class _Gpus(str, enum.Enum):
    SIMULATED = "simulated"


class StorageChoice(str, enum.Enum):
    SHARED = "shared"
    LOCAL = "local"
    NFS = "nfs"


class _Scheduler(str, enum.Enum):
    SLURM = "slurm"
    KUBERNETES = "kubernetes"


Words = Annotated[
    list[str],
    typer.Argument(
        metavar="SCENARIO... | -- PROGRAM [ARGS]...",
        help="Scenario files, folders or globs; or a script, a function or a launch command.",
    ),
]
Ranks = Annotated[
    int | None, typer.Option("--ranks", "-n", min=1, help="World size, for a script or function.")
]
Jobs = Annotated[int, typer.Option("--jobs", "-j", min=1, max=limits.JOBS, help="Runs at the same time.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also show how the runs were made.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Seed of faultlab's choices.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line, and nothing else.")]
Out = Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Where runs are stored.")]
TimeLimit = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Bound on one launch of the program.  [default: 60s]")
]
AllowWrite = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Let the job change this file or folder in the sandbox. Repeatable."),
]
AllowNetwork = Annotated[
    list[str] | None,
    typer.Option(metavar="HOST[:PORT]|all", help="Let the job connect there from the sandbox. Repeatable."),
]
NoSandbox = Annotated[
    bool, typer.Option("--no-sandbox", help="Let the job change any file and connect anywhere.")
]
Gpus = Annotated[_Gpus | None, typer.Option(help="simulated runs a CUDA and NCCL program on the CPU.")]
Nodes = Annotated[int | None, typer.Option(min=1, help="Spread the ranks over this many simulated nodes.")]
Storage = Annotated[StorageChoice | None, typer.Option(help="The disks of the nodes.  [default: shared]")]
Scheduler = Annotated[_Scheduler | None, typer.Option(help="What starts, signals and requeues the job.")]
Clock = Annotated[
    _Clock | None,
    typer.Option(help="virtual skips time while every process waits.  [default: real; virtual in a search]"),
]
StartMethod = Annotated[
    _StartMethod | None,
    typer.Option(
        help="Fork processes, or start new ones.  [default: warm; cold for a single run of a command]"
    ),
]
OUT = Path(DEFAULT_OUT)

_Command = Callable[..., None]


@dataclass(frozen=True)
class ScenarioOptions:
    """The arguments that say what to run and how, which several commands share."""

    words: Words
    ranks: Ranks = None
    nodes: Nodes = None
    storage: Storage = None
    scheduler: Scheduler = None
    time_limit: TimeLimit = None
    clock: Clock = None
    gpus: Gpus = None
    start_method: StartMethod = None
    allow_write: AllowWrite = None
    allow_network: AllowNetwork = None
    no_sandbox: NoSandbox = False

    def scenarios(self, faults: Sequence[str] = (), *, is_search: bool = False) -> list[Scenario]:
        """Load the named scenario files, or build the scenario that runs the given program in this folder.

        A program, and every scenario of a search, gets a private copy and the sandbox by default.
        """
        sandbox = SandboxFlags.parse(self.allow_write or (), self.allow_network or (), off=self.no_sandbox)
        keys, is_program = self._keys(faults), _is_program(self.words)
        if is_program:
            scenarios = _scenarios_of_program(self.words, keys)
        else:
            scenarios = [scenario.replace(**keys) if keys else scenario for scenario in load_all(self.words)]
        warn_of_unused_keys(scenarios)
        if is_search or is_program:
            scenarios = [protected(scenario) for scenario in scenarios]
        return [masked(sandbox.apply(scenario)) for scenario in scenarios]

    def _keys(self, faults: Sequence[str]) -> dict[str, Any]:
        """Return the scenario keys that the options replace."""
        keys: dict[str, Any] = {}
        if self.time_limit is not None:
            keys["time_limit"] = _time_limit_s(self.time_limit)
        keys |= {key: count for key in ("ranks", "nodes") if (count := getattr(self, key))}
        choices = ("start_method", "clock", "gpus", "storage", "scheduler")
        keys |= {key: choice.value for key in choices if (choice := getattr(self, key))}
        if faults:
            keys["faults"] = [parse_fault(text) for text in faults]
        return keys


def with_scenario_options(
    *, without: Collection[str] = (), default_file: str | None = None
) -> Callable[[_Command], _Command]:
    """Give a command the fields of `ScenarioOptions` as options. Its first parameter receives their values.

    Typer has no groups of options. It reads them from a function's signature, so this extends the signature.
    With a `default_file`, the command needs no argument.
    """
    fields = inspect.signature(ScenarioOptions).parameters
    hints = get_type_hints(ScenarioOptions, include_extras=True)
    shared = [field.replace(annotation=hints[name]) for name, field in fields.items() if name not in without]
    if default_file:
        shared[0] = shared[0].replace(default=None)

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def call(**values: Any) -> None:
            if default_file and not values["words"]:
                values["words"] = [_existing(default_file)]
            options = ScenarioOptions(**{field.name: values.pop(field.name) for field in shared})
            check_out_folder(values["out"], "--out")
            command(options, **values)

        _, *parameters = inspect.signature(command, eval_str=True).parameters.values()
        call.__signature__ = inspect.Signature([*shared, *parameters])  # type: ignore[attr-defined]
        return call

    return decorate


def _existing(default_file: str) -> str:
    if not os.path.exists(default_file):
        message = (
            f"no job is given, and this folder has no {default_file}; put the job's command after `--`:\n"
            f"  faultlab audit --save-as {default_file} -- torchrun --nproc-per-node 2 train.py"
        )
        raise ScenarioError([Problem(message)])
    return default_file


def exit_code(outcomes: list[Outcome]) -> int:
    return _EXIT_CODES[worst(outcomes)]


def print_json(fields: dict[str, Any]) -> None:
    print(printable_json(json.dumps(fields)), flush=True)


def warn(warnings: Iterable[object]) -> None:
    for warning in warnings:
        errors.print(printable(f"warning: {warning}"), style="yellow")


def warn_of_unused_keys(scenarios: list[Scenario]) -> int:
    """Print each warning once, because the cases of a matrix share theirs. Return how many there were."""
    warnings = dict.fromkeys(warning for scenario in scenarios for warning in warnings_of(scenario))
    warn(warnings)
    return len(warnings)


def _time_limit_s(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ScenarioError([Problem(f"--time-limit: {error}")]) from None


def _scenarios_of_program(words: list[str], keys: dict[str, Any]) -> list[Scenario]:
    """Build the scenario for a script, a module or a function, or else for a launch command."""
    env, words = _leading_variables(words)
    keys = keys | {"env": env} if env else keys
    is_command = not (words[0] == "-m" or words[0].endswith(".py") or ":" in os.path.basename(words[0]))
    # With --gpus, -n is the number of GPUs. On simulated nodes, it replaces the command's own number.
    takes_ranks = not is_command or keys.keys() & {"gpus", "nodes", "scheduler"} or is_slurm_command(words[0])
    if "ranks" in keys and not takes_ranks:
        raise ScenarioError([Problem(f"{words[0]} starts its own ranks; leave out -n, or give it a script")])
    program = {"command": [words]} if is_command else {"run": words}
    defaults = {"name": escape(name_of_program(words)), "cwd": escape(os.getcwd())}
    return build(keys | defaults | program, here=Path.cwd())


def _leading_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split `NAME=value ... COMMAND`, as a shell or `env` would take it, into variables and the command."""
    rest = words[1:] if words[0] == "env" else words
    settings = list(itertools.takewhile(_SETTING.match, rest))
    command = rest[len(settings) :]
    if not (settings and command) or command[0].startswith("-") or command[0].endswith(".py"):
        return {}, words
    return dict(word.split("=", 1) for word in settings), command


def _is_program(words: list[str]) -> bool:
    """Return whether the words are a program with its arguments, rather than the names of scenario files."""
    first = words[0]
    if is_yaml(first) or os.path.isdir(first):
        return False
    return "--" in sys.argv or is_script(first)


_LINE_INTERVAL_S = 10.0


def run_with_progress(search: Search, name: str | None, announcement: Callable[[Bug], str]) -> None:
    """Run a search, and announce each bug as it is found. After Ctrl-C, `search.interrupted` is set."""
    with contextlib.suppress(KeyboardInterrupt), Bar(name) as bar:
        search.on_progress = bar.advance
        search.on_bug = lambda bug: bar.say(announcement(bug))
        search.run()


class Bar:
    """A progress bar. With a `name`, a pipe gets a line as each phase begins, and one every few seconds."""

    def __init__(self, name: str | None = None) -> None:
        self._name, self._line_s = name, time.monotonic()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[rate]}"),
            TimeRemainingColumn(),
            console=errors,
            transient=True,
            redirect_stdout=False,  # Otherwise, output that is meant for a pipe would go to the terminal.
            refresh_per_second=4,
            disable=not sys.stderr.isatty(),
        )
        self._doing, self._runs, self._since_s = "starting", 0, time.monotonic()
        self._task = self._progress.add_task(self._doing, total=None, rate="")

    def __enter__(self) -> Bar:
        self._show(True)
        return self

    def __exit__(self, *_: object) -> None:
        self._show(False)

    def advance(self, doing: str, share: float | None) -> None:
        """Update the bar after a run. `share` says how much of `doing` is done, if that is known."""
        if is_new := doing != self._doing:
            self._progress.remove_task(self._task)
            self._task = self._progress.add_task(
                one_line(doing, 40), total=None if share is None else 1, rate=""
            )
            self._doing, self._runs, self._since_s = doing, 0, time.monotonic()
        else:
            self._runs += 1
        rate = f"{self._runs / (time.monotonic() - self._since_s):.1f} runs/s" if self._runs else ""
        self._progress.update(self._task, completed=share, rate=rate)
        if (
            self._name
            and self._progress.disable
            and (is_new or time.monotonic() > self._line_s + _LINE_INTERVAL_S)
        ):
            self._line_s = time.monotonic()
            done = "" if share is None else f"{share:.0%}"
            self.say(", ".join(filter(None, [doing, done, rate])))

    def say(self, text: str) -> None:
        """Print one line at once, if the bar has a name."""
        if self._name:
            with self.aside():
                errors.print(f"{one_line(self._name)}: {text}")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Hide the bar while the caller prints."""
        self._show(False)
        yield
        self._show(True)

    def _show(self, shown: bool) -> None:
        if not self._progress.disable:  # Some releases of rich print a blank line when a disabled bar stops.
            (self._progress.start if shown else self._progress.stop)()
