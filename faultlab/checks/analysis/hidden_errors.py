"""Crashes that no final exit status shows: on a side thread, or in an attempt that a restart replaced."""

from __future__ import annotations

from faultlab.checks.analysis import endings
from faultlab.checks.analysis.facts import Trial
from faultlab.history.model import Error, Exit, Process


def on_side_threads(trial: Trial) -> list[tuple[Process, float, Error]]:
    return [
        (process, t, error)
        for process in trial.launch.ranks
        for t, error in process.thread_errors.values()
        if endings.is_programming_error(error)
    ]


def replaced_attempts(trial: Trial) -> list[tuple[Process, Exit]]:
    last = set(trial.ranks)
    replaced = [(p, p.exit) for p in trial.launch.ranks if p not in last and p.exit and not p.exit.ended_as]
    return [(process, end) for process, end in replaced if not _is_explained(trial, process, end)]


def _is_explained(trial: Trial, process: Process, end: Exit) -> bool:
    asked = trial.expect.for_rank(process.rank or 0, victim=trial.is_victim(process))
    if endings.states_ending(asked) and endings.unmet(trial, asked, process, end) is None:
        return True
    if process.error and endings.is_programming_error(process.error):
        return False
    if endings.is_clean(process, end) or endings.ended_by_launcher(trial, process):
        return True
    left = (process.leaving or end).t
    harms = [f.t for f in trial.launch.firings if not trial.fault(f).is_benign]
    if any(process.started <= t <= left for t in harms):
        return True
    # A launcher also restarts a sound job, as when a node joins, and some ranks then lose their peers.
    stopping = any(s.t <= left and s.sender.role == "launcher" for s in trial.launch.signals)
    return (trial.harm_s <= left or stopping) and endings.is_tolerated(trial, process, end)
