"""Recognizes a program that needs a GPU, or a feature of one that the simulation lacks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from faultlab.c10d import errors
from faultlab.checks.analysis.endings import chain
from faultlab.history.model import History, Launch, Process
from faultlab.protocol.events import Error
from faultlab.wording import at, first_line

SIMULATED = (
    "GPUs were simulated: the program ran on the CPU over gloo, which imitated how NCCL fails "
    "(docs/environment.md)"
)
HINT = (
    "The program needs a GPU, and this machine has none that torch can use. To run it on the CPU, "
    "set `gpus: simulated`, or pass `--gpus simulated`."
)
_LONGEST_QUOTE = 160  # characters; CUDA's messages go on with long instructions


def lacked_gpu(processes: Iterable[Process]) -> bool:
    """Return whether any of the processes ended with an error that says that there is no GPU."""
    return any(errors.is_lack_of_gpu(error.message) for process in processes for error in _errors(process))


def unsimulated(history: History, *, has_failed: bool) -> list[str]:
    """Return one message for each call that could not be simulated, in the run or in its baselines."""
    launches = [*history.launches, *(launch for run in history.baselines for launch in run.launches)]
    processes = [process for launch in launches for process in launch.processes]
    calls = [f"{call}{at(site)}" for process in processes for call, site in process.unsimulated]
    calls = calls or [call for process in processes for call in _from_errors(process)]
    if has_failed and not calls:
        calls = [call for launch in launches for call in _from_output(launch)]
    return [f"{call} {errors.NOT_SIMULATED}; test this program on real GPUs" for call in dict.fromkeys(calls)]


def _errors(process: Process) -> Iterator[Error]:
    for outermost in (process.error, *(error for _, error in process.thread_errors.values())):
        for error in chain(outermost):
            yield from (error, *error.members)


def _from_errors(process: Process) -> Iterator[str]:
    for error in _errors(process):
        if what := errors.needs_real_gpu(error.type, error.message):
            yield f"{what}{at(error.site)}"
        elif errors.is_lack_of_gpu(error.message) or errors.is_demand_for_gpu(error.message, error.traceback):
            yield f"the call{at(error.site, error.library)} ({first_line(error.message)[:_LONGEST_QUOTE]})"


def _from_output(launch: Launch) -> Iterator[str]:
    """Search the output, because a program may print the error and exit, and a child can only print it."""
    for process in launch.processes:
        for text in process.output.tails():
            yield from (re.sub(r"\s+", " ", what) for what in errors.missing_kernels(text))
