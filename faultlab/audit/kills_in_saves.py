"""Chooses the moments of a save at which to kill the job.

What a relaunch finds changes with each file operation. So a kill goes before each, and inside each write. Two
moments are one point if they differ only in a file that still has its temporary name, or if the same
statements bring both about in different saves. Of the files that one line writes, a few stand for all.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from faultlab.audit.alike import line_of, users_line
from faultlab.audit.profile import Profile, Visit, late
from faultlab.grouping import by_key, grouped
from faultlab.history.model import Call
from faultlab.protocol.points import counts_bytes, path_of
from faultlab.search.experiments import Priority
from faultlab.training.files import Folder
from faultlab.training.saves import is_numbered, pattern_of


class Kill(NamedTuple):
    visit: Visit
    keys: dict[str, Any]  # These are the fault's `bytes` or `when`, unless it comes before the operation.
    priority: Priority
    family: Hashable = None  # This is equal for the writes into the folder of one save.


def kills_in_saves(profile: Profile) -> Iterator[Kill]:
    def is_of_a_save(visit: Visit) -> bool:
        return visit.call in profile.checkpoint_writes if counts_bytes(visit.call.op) else visit.is_file

    places, moments, tried = profile.places(is_of_a_save), _Moments(profile), set[Hashable]()
    chosen_writes = [late(place.highest) for place in places if counts_bytes(place.highest[0].call.op)]
    telling = {
        moment
        for writes in grouped(sorted(chosen_writes, key=lambda visit: visit.call.t), moments.series)
        for moment in _telling_moments(writes, moments.is_loaded)
    }
    places.sort(key=lambda place: -(late(place.highest).half_written or 0))  # The weights come first.
    # The first save has no earlier one to fall back on. Nobody tells a job to resume from it, though.
    writes = [visit for place in places for visits in place.ranks for visit in visits if visit.half_written]
    first = None if profile.resume_args else min(writes, key=lambda visit: visit.call.t, default=None)
    for place in places:
        visits, chosen = place.highest, late(place.highest)
        for keys in reversed(_moments_of(chosen)):
            is_telling = chosen not in chosen_writes or (chosen, bool(keys)) in telling
            point = moments.point(chosen, is_inside=bool(keys)) if is_telling else None
            priority = Priority.ALIKE if point is None or point in tried else Priority.LIKELIEST
            tried.add(point)
            yield Kill(chosen, keys, priority, moments.family(chosen))
        others = [late(place.lowest)] if place.lowest else []
        others += visits[:1] if len(visits) > 1 else []
        others += visits[-1:] if len(visits) > 2 else []
        yield from (Kill(visit, keys, Priority.DEPTH) for visit in others for keys in _moments_of(visit))
        if not counts_bytes(chosen.call.op):
            yield Kill(chosen, {"when": "after"}, Priority.DEPTH)
    if first:
        yield Kill(first, _moments_of(first)[-1], Priority.EVERY_POINT, moments.family(first))


def _moments_of(visit: Visit) -> list[dict[str, Any]]:
    """Kill before and inside a file operation. The moment after it is the one before the next."""
    return [{}] if visit.half_written is None else [{}, {"bytes": visit.half_written}]


def _telling_moments(writes: list[Visit], is_loaded: Callable[[Visit], bool]) -> set[tuple[Visit, bool]]:
    """Choose among the files that one line writes in a row. Return each with whether the kill is inside it.

    A job that takes a few of them for a whole save takes more of them for one too, so the last say the most.
    """
    loaded = list(filter(is_loaded, writes))
    inside = [writes[-1]]
    if loaded:
        inside += [writes[0], max(loaded, key=lambda visit: visit.half_written or 0), loaded[-1]]
    before = [(visit, False) for visit in loaded[-1:]]
    return {*before, *((visit, visit.half_written is not None) for visit in inside)}


class _Moments:
    """Knows what has happened to the job's files before each of their operations."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        changes = [v for v in profile.visits if v.is_file and v.call.detail.get("mode") != "append"]
        self._by_turn = by_key(changes, lambda visit: profile.turn_of(visit.call))
        self._numbered_lines = {line_of(visit) for visit in changes if is_numbered(_folder_of(visit))}
        # For each write under a temporary name, this has the rename that makes it visible.
        self._staged: dict[Call, Call] = {}
        for file in profile.training.folder.written:
            rename = next((change.call for change in file.changes if change.kind == "rename"), None)
            if rename and profile.turn_of(rename) == profile.turn_of(file.write):
                self._staged[file.write] = rename
        self._final_paths = {file.write: file.path for file in profile.training.folder.written}
        relaunched = profile.runs.get(profile.after_kill) if profile.after_kill else None
        reads = Folder(relaunched.history.launches).reads if relaunched else []
        self._loaded = {pattern_of(r.file.path) for r in reads if r.file and r.file.launch is not r.launch}

    def is_loaded(self, write: Visit) -> bool:
        """Return False if a relaunch was seen to resume without a file like this one."""
        return not self._loaded or pattern_of(self._final_paths.get(write.call, "")) in self._loaded

    def series(self, write: Visit) -> Hashable:
        """Return a key that is equal for what one of the user's lines writes in a row into one folder."""
        call, turn = write.call, self._profile.turn_of(write.call)
        earlier = (other.call for other in self._by_turn[turn] if other.call.t < call.t)
        moves = (c for c in earlier if c.process is call.process and c.op.startswith(("rename:", "remove:")))
        breaks = sum(move not in self._staged.values() for move in moves)
        where = call.process, users_line(call), call.callers, _folder_of(write)
        return where, turn, breaks, call in self._staged

    def point(self, visit: Visit, *, is_inside: bool) -> Hashable:
        """Return a key that is equal for kills that leave the same, or None if another kind of kill does."""
        call, turn = visit.call, self._by_turn[self._profile.turn_of(visit.call)]
        earlier = [other for other in turn if other.call.t < call.t]
        visible = next((other for other in reversed(earlier) if other.call not in self._staged), None)
        after = visible and (line_of(visible), visible.arrival.at)
        if rename := self._staged.get(call):
            is_last_chance = is_inside or visit.half_written is None
            return (after, rename.site, rename.library, call.process) if is_last_chance else None
        if not is_inside and self._changes_nothing_yet(visit, earlier, turn):
            return None
        return after, line_of(visit), visit.arrival.at, is_inside

    def _changes_nothing_yet(self, visit: Visit, earlier: list[Visit], turn: list[Visit]) -> bool:
        """Return whether a kill before this operation leaves what one at a step, or at another file, does."""
        call, writes = visit.call, self._profile.checkpoint_writes
        if call not in writes:
            is_in_a_save = any(other.call in writes for other in turn)
            is_temporary = (path_of(call.op) or "").startswith("$TMPDIR") and "to" not in call.detail
            if call.op.startswith("mkdir:") or is_temporary or not (is_in_a_save or earlier):
                return True
        if call.thread != call.process.pid:  # A thread's save may span several steps.
            return False
        if earlier:
            return earlier[-1].call in self._staged and earlier[-1].call in writes
        return all(other.call.process is call.process for other in turn)

    def family(self, visit: Visit) -> Hashable:
        """Return the statement that begins a save, for a write in place into a folder of that save's own."""
        if not counts_bytes(visit.call.op) or visit.call in self._staged:
            return None
        line = line_of(self._first_write_beside(visit))
        return line if line in self._numbered_lines else None

    def _first_write_beside(self, visit: Visit) -> Visit:
        turn, writes = self._by_turn[self._profile.turn_of(visit.call)], self._profile.checkpoint_writes
        return next((v for v in turn if v.call in writes and _folder_of(v) == _folder_of(visit)), visit)


def _folder_of(visit: Visit) -> str:
    return os.path.dirname(path_of(visit.call.op) or "")
