"""Follows a scheduler's signal from the process that gets it to the ranks that have a handler for it.

Slurm and Kubernetes signal only the top process, and kill the rest once that has ended.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from signal import Signals

from faultlab.adapters import slurm
from faultlab.audit import evidence, symptoms
from faultlab.audit.profile import Profile
from faultlab.history.model import Process
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.runner.result import Run
from faultlab.search.experiments import Symptom
from faultlab.training.model import Training
from faultlab.wording import at, exit_text

# These end a process by default, and come from outside it. So each can be meant as a warning.
WARNINGS = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP", "SIGQUIT", "SIGXCPU")
AHEAD = ("SIGUSR1", "SIGUSR2")  # `sbatch --signal` usually sends one of these, some time before SIGTERM.

_IN_SHELL = "Start the job with `exec`, or trap the signal, pass it on, and wait until the job has ended."
_IN_PYTHON = (
    "Give the parent a handler that passes the signal on to each rank, and wait for them. Or start the ranks "
    "with torchrun, which does that."
)
_IN_TORCHRUN = "Have torchrun pass it on too: `--signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,{signal}`."


def signals_of(profile: Profile) -> list[str]:
    """Return the warnings for which a rank has a handler, and the one that the batch script asks for."""
    handlers = (each for rank in profile.launch.ranks for each in rank.signal_handlers)
    # A native handler for another signal is `faulthandler`'s, or a debugger's.
    handled = {
        each.signal
        for each in handlers
        if each.kind == "python" or (each.runs_code and each.signal == "SIGTERM")
    }
    return [signal for signal in WARNINGS if signal in handled or signal == asked_of_slurm(profile)]


def asked_of_slurm(profile: Profile) -> str | None:
    scenario = profile.run.scenario
    words = scenario.command[0] if scenario.command and scenario.scheduled_by == "slurm" else ()
    options = map(slurm.directives, evidence.scripts_in(profile.run, words).values())
    return slurm.warning_of({**next(options, {}), **slurm.parse(words[1:], waits_is_flag=True)[0]})


def lost_signal(profile: Profile, run: Run, training: Training, signal: str) -> Iterator[Symptom]:
    """Find ranks whose handler never ran, or that were killed before they had acted on it."""
    launch = symptoms.faulty_launch(run)
    handlers = [each for rank in launch.ranks if (each := rank.handler_of(signal, launch.firings[0].t))]
    top = next(
        (process for process in launch.processes if any(signal == name for _, name in process.sent)), None
    )
    if not any(each.kind == "python" for each in handlers) or symptoms.saved_after_fault(launch, training):
        return
    has_arrived = any(
        rank.handler_of(name, t)
        for rank in launch.ranks
        for t, name in rank.handled
        if t >= launch.firings[0].t
    )
    # The scheduler's SIGKILL at the end of the grace is another bug.
    is_cut_short = (
        symptoms.killed_by_scheduler(launch) and top and top.role != "rank" and not launch.firings[0].killed
    )
    if has_arrived and not (is_cut_short and profile.exits_after_saving):
        return
    handler, command = handlers[0].site, _name_of(top) if top else ""
    fate = f"{exit_text(top.exit)}" if top and top.exit and not top.exit.ended_as else "does not pass it on"
    never_runs = f"the ranks' handler{at(handler)} never runs"
    if top is None:
        message = f"Slurm sends {signal} only to what srun has started, so {never_runs}"
    elif has_arrived:
        message = f"after {signal}, {command} {fate}, so the ranks were killed before they had saved"
    else:
        message = f"a scheduler sends {signal} to {command} alone, which {fate}, so {never_runs}"
    site, hint = _remedy(run, top, signal)
    is_meant_to_act = profile.exits_after_saving or (handler and is_users(handler.file))
    yield Symptom(
        "failure" if is_meant_to_act else "warning",
        "preempt|signal lost",
        message,
        hint,
        expect={"ranks": {"all": {"exit": profile.exits_after_saving or [0, 1, 128 + Signals[signal]]}}},
        site=site,
        code="signal-never-arrives",
    )


def _name_of(top: Process) -> str:
    """Return a program's name, and that of its script if it is an interpreter."""
    words = [word for word in top.argv[:2] if not word.startswith("-")]
    return "the batch script" if top.name == "batch script" else f"`{' '.join(map(os.path.basename, words))}`"


def _remedy(run: Run, top: Process | None, signal: str) -> tuple[Site | None, str]:
    """Return the line at which the top process starts the job, and how it should pass the signal on."""
    ranks = symptoms.faulty_launch(run).ranks
    command = run.scenario.command[0] if run.scenario.command else ()
    if top and signal in AHEAD and any(rank.is_elastic and rank.parent == top.id for rank in ranks):
        return None, _IN_TORCHRUN.format(signal=signal)
    if top and os.path.basename(top.argv[0]).startswith("python"):
        scripts = [word for word in top.argv[1:] if word.endswith(".py")]
        return evidence.line_that_starts_ranks(run, scripts), _IN_PYTHON
    site = evidence.line_that_starts_ranks(run, [*(top.argv[:2] if top else ()), *command])
    return site, _IN_SHELL if top else "Start the job with `srun`."
