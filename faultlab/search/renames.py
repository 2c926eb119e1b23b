"""Aims a fault at a file that the program now saves under another name, and then moves into place.

That is the usual fix of a torn checkpoint, and a reproducer that kills in `write:state.pt` has to test it.
Nothing in a run tells in advance which name a file will get. But a run in which the fault never fired has
recorded every rename, so it shows which write became the file. The run is made again with the fault there.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from faultlab.history.model import Call, Launch, Process, calls_as_rank
from faultlab.protocol.points import covers, path_of
from faultlab.runner.result import Run
from faultlab.scenario import Fault, Scenario
from faultlab.scenario.placeholders import escape, literal
from faultlab.search.arrivals import changed


@dataclass(frozen=True)
class Move:
    """A fault that has to be aimed at another name."""

    launch: int  # This counts the scenario's written launches from 0.
    index: int
    fault: Fault
    calls: tuple[Call, ...]  # It is meant for these calls, one on each of its ranks.
    name: str  # The file of the first call has this name too.

    def describe(self) -> str:
        return f"the job renames {self.name}, so its fault was aimed at {self.calls[0].op}"

    def applied_to(self, scenario: Scenario) -> Scenario:
        faults = list(scenario.written_launches()[self.launch].faults)
        faults[self.index] = self.fault
        return scenario.replace_in_launch(self.launch, faults=faults)

    def has_missed(self, run: Run) -> bool:
        """Return whether the fault fired at another line, as it may if the job's writes vary between runs."""
        firings = (firing for launch in run.history.launches[self.launch :][:1] for firing in launch.firings)
        fired = (firing.call for firing in firings if firing.index == self.index and firing.call)
        # Each run has its own copy of the source, so lines are compared without their folders.
        return not {str(call.site) for call in fired} <= {str(call.site) for call in self.calls}


def next_move(run: Run) -> Move | None:
    """Return the first fault of an invalid run that never fired, only because its file had another name."""
    if run.verdict != "invalid":
        return None
    launches = zip(run.scenario.written_launches(), run.history.launches, strict=False)
    for number, (scenario, launch) in enumerate(launches):
        fired = {firing.index for firing in launch.firings}
        for index, fault in enumerate(scenario.faults):
            at = literal(fault.at or "") or ""
            if index in fired or fault.follows or not at.startswith(("write:", "mkdir:", "remove:")):
                continue
            aims = [aim for process in _aimed_at(fault, launch) if (aim := _aim(fault, at, launch, process))]
            if len({(aim.at, aim.nth) for aim in aims}) == 1:
                moved = changed(fault, at=escape(aims[0].at), nth=aims[0].nth)
                return Move(number, index, moved, tuple(aim.call for aim in aims), aims[0].name)
    return None


class _Aim(NamedTuple):
    at: str
    nth: int
    call: Call
    name: str


def _aimed_at(fault: Fault, launch: Launch) -> Iterator[Process]:
    for process in launch.ranks:
        is_of_ranks = fault.rank == "all" or process.rank in (fault.rank or ())
        is_of_launcher = fault.launcher in (None, process.launcher)
        if is_of_ranks and is_of_launcher and process.attempt == (fault.attempt or 1):
            yield process


def _aim(fault: Fault, at: str, launch: Launch, process: Process) -> _Aim | None:
    """Find the call that the fault means, and the `at` and `nth` that name it in the next run too."""
    point = at.partition(":")[0] + ":"
    calls = [call for call in calls_as_rank(process) if call.op.startswith(point)]
    names = _names_that_match(at, launch, set(calls))
    meant = [call for call in calls if call in names]
    if len(meant) < fault.nth or covers(at, (call := meant[fault.nth - 1]).op):
        return None
    new = point + _glob(path_of(call.op) or "", names[call])
    covered = [other for other in calls if covers(new, other.op)]
    if call not in covered or (fault.times != 1 and covered != meant):
        return None
    return _Aim(new, covered.index(call) + 1, call, names[call])


def _names_that_match(at: str, launch: Launch, calls: set[Call]) -> dict[Call, str]:
    """Follow the path of each call through the renames, and return those that get a name which `at` covers.

    A file that is written has that name later. One that is removed had it earlier.
    """
    point = at.partition(":")[0] + ":"
    is_backwards = point == "remove:"
    matched: dict[Call, str] = {}
    followed: dict[str, Call] = {}
    for call in reversed(launch.calls) if is_backwards else launch.calls:
        path, to = path_of(call.op) or "", call.detail.get("to")
        arrived = {path: call} if call in calls else {}
        if call.op.startswith("rename:") and to and call.done is not None and not call.failure:
            old, new = (to, path) if is_backwards else (path, to)
            inside = [name for name in followed if name == old or name.startswith(old + os.sep)]
            arrived = {new + name.removeprefix(old): followed.pop(name) for name in inside}
        for name, each in arrived.items():
            if covers(at, point + name):
                matched[each] = name
            else:
                followed[name] = each
    return matched


def _glob(temporary: str, final: str) -> str:
    """Keep the parts of a temporary name that the final one has too. Any other may be random."""
    kept = {".", os.sep, "", *re.split(r"[./]", final)}
    parts = (glob.escape(part) if part in kept else "*" for part in re.split(r"([./])", temporary))
    return re.sub(r"\*([./]+\*)+", "*", "".join(parts))
