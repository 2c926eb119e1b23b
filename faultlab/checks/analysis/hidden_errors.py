"""Crashes that no final exit status shows: on a side thread, or in an attempt that a restart replaced."""

from __future__ import annotations

from faultlab.checks.analysis import endings
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.history.model import Error, Exit, Process


def on_side_threads(facts: LaunchFacts) -> list[tuple[Process, float, Error]]:
    return [
        (process, t, error)
        for process in facts.launch.ranks
        for t, error in process.thread_errors.values()
        if endings.is_programming_error(error)
    ]


def replaced_attempts(facts: LaunchFacts) -> list[tuple[Process, Exit]]:
    last = set(facts.ranks)
    replaced = [(p, p.exit) for p in facts.launch.ranks if p not in last and p.exit and not p.exit.ended_as]
    return [(process, end) for process, end in replaced if not _is_explained(facts, process, end)]


def _is_explained(facts: LaunchFacts, process: Process, end: Exit) -> bool:
    asked = facts.expect.for_rank(process.rank or 0, victim=facts.is_victim(process))
    if endings.states_ending(asked) and endings.unmet(facts, asked, process, end) is None:
        return True
    if process.error and endings.is_programming_error(process.error):
        return False
    if endings.is_clean(process, end) or endings.ended_by_launcher(facts, process):
        return True
    left = (process.leaving or end).t
    harms = [f.t for f in facts.launch.firings if not facts.fault(f).is_benign]
    if any(process.started <= t <= left for t in harms):
        return True
    # A launcher also restarts a healthy job, as when a node joins, and some ranks then lose their peers.
    stopping = any(s.t <= left and s.sender.role == "launcher" for s in facts.launch.signals)
    return (facts.harm_s <= left or stopping) and endings.is_tolerated(facts, process, end)
