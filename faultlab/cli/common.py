"""What the commands share: options, output and exit codes."""

from __future__ import annotations

import enum
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from faultlab.history.folders import DEFAULT_OUT
from faultlab.report.text import printable
from faultlab.scenario import (
    Problem,
    SandboxFlags,
    Scenario,
    ScenarioError,
    build,
    load_all,
    parse_duration,
    parse_fault,
    protected,
    warnings_of,
)
from faultlab.scenario.masking import masked
from faultlab.scenario.placeholders import escape
from faultlab.search.outcomes import Outcome, worst

BAD_INPUT, BROKE, INTERRUPTED = 2, 4, 130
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
Jobs = Annotated[int, typer.Option("--jobs", "-j", min=1, max=256, help="Runs at the same time.")]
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


class _StartMethod(str, enum.Enum):
    WARM = "warm"
    COLD = "cold"


class _Clock(str, enum.Enum):
    REAL = "real"
    VIRTUAL = "virtual"


class _Gpus(str, enum.Enum):
    SIMULATED = "simulated"


Gpus = Annotated[_Gpus | None, typer.Option(help="simulated runs a CUDA and NCCL program on the CPU.")]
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


def exit_code(outcomes: list[Outcome]) -> int:
    return _EXIT_CODES[worst(outcomes)]


def print_json(fields: dict[str, Any]) -> None:
    print(json.dumps(fields), flush=True)


def warn(warnings: Iterable[object]) -> None:
    for warning in warnings:
        errors.print(printable(f"warning: {warning}"), style="yellow")


def sandbox_flags(write: list[str] | None, network: list[str] | None, off: bool) -> SandboxFlags:
    return SandboxFlags.parse(write or (), network or (), off=off)


def warn_of_unused_keys(scenarios: list[Scenario]) -> int:
    """Says how many warnings there were. The cases of a matrix share theirs."""
    warnings = dict.fromkeys(warning for scenario in scenarios for warning in warnings_of(scenario))
    warn(warnings)
    return len(warnings)


def scenarios_from(
    words: list[str],
    ranks: int | None = None,
    faults: list[str] | None = None,
    *,
    sandbox: SandboxFlags,
    time_limit: str | None = None,
    clock: _Clock | None = None,
    gpus: _Gpus | None = None,
    start_method: _StartMethod | None = None,
    is_search: bool = False,
) -> list[Scenario]:
    """Those of the files that `words` name, or the one that runs `words` in the caller's folder.

    That one, and every scenario of a search, gets a private copy of its folder and the sandbox by default.
    """
    keys: dict[str, Any] = {} if time_limit is None else {"time_limit": _time_limit_s(time_limit)}
    if ranks is not None:
        keys["ranks"] = ranks
    if start_method:
        keys["start_method"] = start_method.value
    if clock:
        keys["clock"] = clock.value
    if gpus:
        keys["gpus"] = gpus.value
    if faults:
        keys["faults"] = [parse_fault(text) for text in faults]
    warn_of_unused_keys(scenarios := _scenarios(words, keys))
    if is_search or _is_program(words):
        scenarios = [protected(scenario) for scenario in scenarios]
    return [masked(sandbox.apply(scenario)) for scenario in scenarios]


def _time_limit_s(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ScenarioError([Problem(f"--time-limit: {error}")]) from None


def _scenarios(words: list[str], keys: dict[str, Any]) -> list[Scenario]:
    if not _is_program(words):
        return [scenario.replace(**keys) if keys else scenario for scenario in load_all(words)]
    is_run = words[0] == "-m" or words[0].endswith(".py") or ":" in os.path.basename(words[0])
    if "ranks" in keys and not is_run and "gpus" not in keys:  # or else it is the number of GPUs
        raise ScenarioError([Problem(f"{words[0]} starts its own ranks; leave out -n, or give it a script")])
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[words[0] == "-m" :][-1])
    keys |= {"name": Path(script).stem or "command", "cwd": escape(os.getcwd())}
    return build(keys | ({"run": words} if is_run else {"command": [words]}), here=Path.cwd())


def _is_program(words: list[str]) -> bool:
    first = words[0]
    if first.lower().endswith((".yaml", ".yml")) or os.path.isdir(first):
        return False
    return "--" in sys.argv or first.endswith(".py") or ".py:" in first
