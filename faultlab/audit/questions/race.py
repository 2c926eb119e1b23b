"""The question `race`: does the job end the same way if one rank is late?"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

from faultlab.audit.alike import line_of
from faultlab.audit.profile import Place, Profile, Visit, late
from faultlab.checks.file_blame import TORN_CHECKPOINT
from faultlab.findings import Untested
from faultlab.grouping import grouped
from faultlab.history.model import Call, Launch
from faultlab.protocol.points import path_of
from faultlab.runner.result import Run
from faultlab.search.arrivals import RankKey
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.training.files import Folder, Read
from faultlab.wording import at

_EXPECT = {"complete_on_success": True}
_MARGIN_S = 1.0  # A hold outlasts a peer's wait by this much. Its default duration does so for shorter waits.
_MOST_HOLDS = 40  # On real time, each may add its whole duration to a run.
_BARRIER = "Put a barrier between one rank's file operation and another's that depends on it."
_RENAME = (
    "Write under another name, and move the file into place with os.replace. "
    "Unless the reader waits for the file to appear, also put a barrier between the write and the read."
)


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if len(profile.launch.ranks) < 2:
        yield Untested("one-rank", "the job has one rank")
        return

    durations = _long_holds(profile.training.folder)

    def hold(visit: Visit, priority: Priority, *, is_inside: bool = False) -> Experiment:
        keys: dict[str, Any] = {"do": "hold", "duration": durations.get(visit.call)}
        keys |= (
            {"bytes": visit.half_written} if is_inside else {"when": "after" if visit.is_operation else None}
        )
        return visit.experiment(priority, _EXPECT, may_not_fire=True, **keys)

    on_files = (
        [] if profile.saved_outside else profile.places(lambda v: v.is_file, profile.reads_of_own_files)
    )
    is_contended = _contention(profile)
    runs, passed_over = _SharedRuns(profile), _middle_files(on_files, is_contended)
    for place in on_files + profile.places(lambda visit: visit.is_operation):
        for visits in place.ranks:
            chosen = late(visits)
            # Which rank is late decides a race on files. After a collective, the next file is held anyway.
            is_first_round = chosen.is_file or visits is place.highest
            # A peer that waits for a file to appear is only fooled while the writer is in the middle of it.
            for is_inside in (False, True) if _can_be_half_written(chosen) else (False,):
                yield hold(chosen, Priority.ALIKE if is_first_round else Priority.DEPTH, is_inside=is_inside)
                if len(visits) > 1 and chosen.is_file and (_can_be_half_written(visits[0]) or not is_inside):
                    yield hold(visits[0], Priority.DEPTH, is_inside=is_inside)
                # Of a file that no peer opens, a peer can only notice that it is not there yet.
                is_first = not is_inside and not profile.signals_to_peers.isdisjoint(visits)
                may_race = chosen.is_operation or (is_contended(chosen) and chosen not in passed_over)
                if is_first_round and (is_first or may_race):
                    later = (v for v in reversed(visits[1:]) if _can_be_half_written(v) or not is_inside)
                    runs.add(
                        [chosen, *later], partial(hold, priority=Priority.EVERY_POINT, is_inside=is_inside)
                    )
    yield from runs.experiments()


def _middle_files(places: list[Place], is_contended: Callable[[Visit], bool]) -> set[Visit]:
    """Of the files that one statement handles in a loop, the first and the last stand for all."""
    chosen = filter(is_contended, (late(visits) for place in places for visits in place.ranks))
    in_order = sorted(chosen, key=lambda visit: visit.call.t)
    loops = grouped(in_order, lambda visit: (visit.call.process, line_of(visit), visit.call.callers))
    return {visit for loop in loops for visit in loop[1:-1]}


def _can_be_half_written(visit: Visit) -> bool:
    return visit.half_written is not None and visit.call.detail.get("mode") != "append"


class _SharedRuns:
    """Puts many holds of one rank into one run.

    A hold lets the peers run on to their next collective, which would hide what a second hold before that
    could show. So a run has at most one hold between two collectives.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._runs: dict[RankKey, list[dict[int, Experiment]]] = {}

    def add(self, visits: list[Visit], hold: Callable[[Visit], Experiment]) -> None:
        """Add a hold at the first of these visits for which a run has room."""
        runs = self._runs.setdefault(visits[0].arrival.rank_key, [])
        for run in [*(run for run in runs if len(run) < _MOST_HOLDS), {}]:
            for visit in visits:
                if (gap := self._profile.gap_of(visit.call)) not in run:
                    runs += [] if run else [run]
                    run[gap] = hold(visit)
                    return

    def experiments(self) -> Iterator[Experiment]:
        for run in (run for runs in self._runs.values() for run in runs):
            yield Experiment.combining([run[gap] for gap in sorted(run)])


def _contention(profile: Profile) -> Callable[[Visit], bool]:
    """Return a function that tells whether another rank uses a visit's path, or moves a folder above it."""
    used, moved = defaultdict[str, set[int | None]](set), defaultdict[str, set[int | None]](set)
    for call in profile.launch.calls:
        for path in _paths_of(call):
            for each in (path, *map(str, PurePath(path).parents)):
                used[each].add(call.process.rank)
            if call.op.startswith(("rename:", "remove:")):
                moved[path].add(call.process.rank)

    def is_contended(visit: Visit) -> bool:
        paths = _paths_of(visit.call)
        users = [used[path] for path in paths]
        users += [moved[str(folder)] for path in paths for folder in PurePath(path).parents]
        return any(ranks - {visit.call.process.rank} for ranks in users)

    return is_contended


def _paths_of(call: Call) -> list[str]:
    return [path for path in (path_of(call.op), call.detail.get("to")) if path]


def _long_holds(folder: Folder) -> dict[Call, int]:
    """Return the seconds for which to hold the writes and renames of files that a peer reads much later.

    That peer may be asleep in place of a barrier, or between two looks for the file, and a hold has to last
    until it wakes. If it waits in a collective instead, the hold ends at once.
    """
    first_reads: dict[Call, float] = {}
    for read in folder.reads:
        for change in read.file.changes if read.file else ():
            if change.process is not read.call.process and change.call.t < read.call.t:
                first_reads.setdefault(change.call, read.call.t)
    lags = {call: t - call.t for call, t in first_reads.items()}
    return {call: math.ceil(lag_s + _MARGIN_S) for call, lag_s in lags.items() if lag_s > _MARGIN_S}


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    if not run.findings:
        return
    symptom = Symptom.of(run.findings[0], hint=_BARRIER)
    launch = run.history.launches[0]
    if read := _read_of_half_written_file(launch):
        symptom = _torn(symptom, read)
    # One line that runs too early can find a file missing, half written or stale, and that is one bug.
    errors = (process.error for process in run.findings[0].processes if process.error)
    site = next((error.site for error in errors if not error.origin), None)
    if site:
        symptom = replace(symptom, signature=f"race|{site}")
    # The barrier belongs before the read that came too early.
    reads = (call for p in run.findings[0].processes for call in p.calls if call.op.startswith("read:"))
    if early := next((call for call in reads if site and call.site == site), None):
        symptom = replace(symptom, site=early.site, library=early.library)
    yield symptom


def _read_of_half_written_file(launch: Launch) -> Read | None:
    """Return a read of a file in the middle of which another process was being held."""
    held = {firing.call: firing for firing in launch.firings}
    for read in Folder([launch]).reads if held else ():
        firing = held.get(read.file.write) if read.file else None
        if not firing or firing.process is read.call.process:
            continue
        if firing.t <= read.call.t < (firing.until or launch.end):
            return read
    return None


def _torn(symptom: Symptom, read: Read) -> Symptom:
    """Blame the write, since it lets the file be seen before it is whole."""
    assert read.file
    write, finding = read.file.write, symptom.findings[0]
    message = (
        f"{read.call.process.name} read {read.path}{at(read.call.site, read.call.library)} "
        f"while {write.process.name} had written only half of it"
    )
    blamed = replace(
        finding,
        code=TORN_CHECKPOINT,
        message=message,
        hint=_RENAME,
        site=write.site,
        library=write.library,
        culprits=(write.process.rank or 0,),
        culprit_processes=(write.process,),
        detail=(f"as a result: {finding.message}", *finding.detail),
    )
    return replace(Symptom.of(blamed), code=TORN_CHECKPOINT)
