"""The file operations at which a search or an audit may aim a fault.

The arrivals of a run at which a fault could strike, and which of them are alike.

The fault that a search makes of an action and an arrival.
"""

from __future__ import annotations

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from faultlab.grouping import grouped
from faultlab.history.model import Call, Process, calls_as_rank
from faultlab.protocol.actions import ACTIONS
from faultlab.protocol.points import counts_bytes, covers, path_of, point_of
from faultlab.runner.result import Run
from faultlab.runner.specs import WORK_FOLDER
from faultlab.sandbox.paths import is_in_a_cache, is_within
from faultlab.scenario import Fault, Scenario
from faultlab.scenario.placeholders import escape, literal
from faultlab.search.scope import Scope
from faultlab.wording import counted, rank_numbers


def may_aim_at(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """False for a file that is not private to the run, and for a compiler's or a cache's."""
    return path_of(call.op) is None or (
        "compiler" not in call.detail and is_own(run, call, anywhere=anywhere)
    )


def is_own(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """Whether a file operation acts on a file of the run's own. A rename is judged by the new name."""
    assert run.dir, "a run that made calls has a folder"
    folder, path = os.path.realpath(run.dir), call.detail.get("to") or path_of(call.op) or ""
    is_inside = anywhere or "copy" in call.detail or not os.path.isabs(path) or is_within(path, folder)
    return is_inside and "cache" not in call.detail and not is_in_a_cache(path.removeprefix(folder))


T = TypeVar("T")

# Masked secrets, temporary names, ids, pids, steps and ranks.
_VARYING = re.compile(r"MASKED_\w+|(?<=tmp)[a-z0-9_]{8}|[0-9a-f]{8,}|\d+")
_MOST_GLOBS = 100


class RankKey(NamedTuple):
    """A process, as a fault names it. `launcher` is set only where there are several."""

    rank: int
    launcher: int | None = None
    attempt: int = 1

    def __str__(self) -> str:
        launcher = "" if self.launcher is None else f"{self.launcher}/"
        return f"{launcher}{self.rank}" + f"#{self.attempt}" * (self.attempt > 1)


@dataclass(frozen=True, slots=True)
class Arrival:
    """One arrival of one process at a point."""

    rank_key: RankKey
    at: str
    nth: int
    site: str = ""
    t: float = 0.0
    is_root: bool = False
    callers: tuple[str, ...] = ()  # the lines that led to `site`, innermost first

    @property
    def place(self) -> tuple[str, ...]:
        """What the iterations of a loop have in common, and two calls of one helper do not."""
        is_named = not path_of(self.at) or counts_bytes(self.at)  # a data set or a tree may hold any number
        return self.at if is_named else self.at.partition(":")[0], self.site, *self.callers


def runs_a_function(scenario: Scenario) -> bool:
    """A closure and a marked test are functions too."""
    return not scenario.command and not (scenario.run and scenario.function is None)


def arrivals_of(run: Run, scope: Scope) -> list[Arrival]:
    """Those of the first launch that `scope` admits, in order of time."""
    is_function = runs_a_function(run.scenario)
    arrivals = []
    for process in run.history.launches[0].ranks if run.history.launches else ():
        rank_key = _rank_key(run, process)
        inside = not is_function  # a function's group is faultlab's to create and destroy
        for call, at, nth in _arrivals(run, process, scope):
            inside |= call.op == "start"
            wanted = scope.admits(call) and (scope.points or (inside and (scope.full or call.parent is None)))
            # At a call that is left out, another fault strikes first.
            if wanted and not call.left_out and may_aim_at(run, call, anywhere=scope.any_file):
                site = str(call.site) if call.site and call.op not in ("start", "exit") else ""
                callers = tuple(map(str, call.callers)) if site else ()
                arrivals.append(Arrival(rank_key, at, nth, site, call.t, _is_root(call), callers))
            inside &= not (is_function and call.op == "exit")
    return sorted(arrivals, key=lambda arrival: arrival.t)


def _rank_key(run: Run, process: Process) -> RankKey:
    return RankKey(
        process.rank or 0, process.launcher if len(run.scenario.command) > 1 else None, process.attempt
    )


def _is_root(call: Call) -> bool:
    """A root is recorded by its rank within the group."""
    member = call.group.members.get(call.detail.get("root", -1)) if call.group else None
    return member is not None and member.process is call.process


def was_reached(run: Run, arrival: Arrival) -> bool:
    """Whether another run got there. How often a program polls its store is a matter of timing."""
    point = literal(arrival.at) or arrival.at
    processes = (
        p
        for launch in run.history.launches[:1]
        for p in launch.ranks
        if _rank_key(run, p) == arrival.rank_key
    )
    calls = (call for process in processes for call in calls_as_rank(process))
    arrivals = sum(covers(point, call.op, call.detail.get("to")) for call in calls)
    return arrivals >= (1 if point.startswith("store.") else arrival.nth)


def _arrivals(run: Run, process: Process, scope: Scope) -> Iterator[tuple[Call, str, int]]:
    """Each call, with the `at` and `nth` that name it in another run too."""
    calls = calls_as_rank(process)
    globs = {call.op: _glob(run, call.op, scope) for call in calls if path_of(call.op) and scope.admits(call)}
    if len(set(globs.values())) > _MOST_GLOBS:  # each call is matched against each of them
        globs = {op: glob if counts_bytes(op) else op.partition(":")[0] + ":*" for op, glob in globs.items()}
    distinct, counts = set(globs.values()), Counter[str]()
    for call in calls:
        if path_of(call.op):
            point, to = globs.get(call.op), call.detail.get("to")
            counts.update(other for other in distinct if other == point or covers(other, call.op, to))
            if point:
                yield call, escape(point), counts[point]
        elif call.op != "connect":  # a wait, but no point
            counts[call.op] += 1
            yield call, escape(call.op), counts[call.op]


def _glob(run: Run, op: str, scope: Scope) -> str:
    """A file below `${workdir}` that is not below `cwd` has the run's own folder in its name."""
    named = glob.escape(op).replace(glob.escape(f":{run.dir}/{WORK_FOLDER}/"), ":*/", 1)
    if scope.any_file and os.sep in named:
        named = f"{op.partition(':')[0]}:*/{os.path.basename(named)}"
    return re.sub(r"\*{2,}", "*", _VARYING.sub("*", named))


def ends_and_middle(items: Sequence[T]) -> list[T]:
    return [items[index] for index in sorted({0, (len(items) - 1) // 2, len(items) - 1})]


def loops(arrivals: Sequence[Arrival]) -> list[list[Arrival]]:
    """The arrivals of each process from each call stack."""
    return grouped(arrivals, lambda arrival: (arrival.rank_key, arrival.place))


def merged(arrivals: Sequence[Arrival]) -> tuple[list[Arrival], list[str]]:
    """The first, a middle one and the last of ranks that do the same, and of each loop; and that in words."""
    kept, notes = list[Arrival](), list[str]()
    processes = sorted(grouped(arrivals, lambda arrival: arrival.rank_key), key=lambda own: own[0].rank_key)
    for alike in grouped(processes, _conduct):
        chosen = ends_and_middle(alike)
        if len(chosen) < len(alike):
            every, some = (rank_numbers(own[0].rank_key.rank for own in these) for these in (alike, chosen))
            notes.append(f"{every} reach the same points: tried {some}")
        for loop in loops([arrival for own in chosen for arrival in own]):
            picked = ends_and_middle(loop)
            kept += picked
            if len(picked) < len(loop):
                where = " at ".join(filter(None, [loop[0].at, " from ".join(loop[0].place[1:])]))
                numbers = ", ".join(f"#{arrival.nth}" for arrival in picked)
                notes.append(f"{where} is reached {counted(len(loop), 'time')}: tried {numbers}")
    return sorted(kept, key=lambda arrival: arrival.t), list(dict.fromkeys(notes))


def _conduct(own: list[Arrival]) -> tuple[object, ...]:
    return own[0].rank_key[1:], *((arrival.place, arrival.is_root) for arrival in own)


LONGEST_DELAY_S = 0.25

_DEFAULTS = {"nth": 1, "when": "before", "attempt": 1, "launcher": None}


class Move(NamedTuple):
    do: str
    when: str
    arrival: Arrival
    delay_s: float = LONGEST_DELAY_S  # how much time it may cost the program, if it only slows things down

    def fault(self) -> Fault:
        arrival = self.arrival
        trigger = arrival.rank_key._asdict() | {"at": arrival.at, "nth": arrival.nth, "when": self.when}
        return _fault({"do": self.do} | trigger | dict(ACTIONS[self.do].search_keys(self.delay_s)))


def changed(fault: Fault, **keys: object) -> Fault:
    return _fault(fault._given() | keys)


def rank_key_of(fault: Fault) -> RankKey:
    assert isinstance(fault.rank, tuple), "a search aims at one rank"
    return RankKey(fault.rank[0], fault.launcher, fault.attempt or 1)


@functools.lru_cache(1024)
def moments(do: str, at: str) -> tuple[str, ...]:
    """When the action can strike at this point. A point that takes no time has no `after` of its own."""
    point = point_of(at)
    wanted = (when for when in ACTIONS[do].moments if point and when in point.moments)
    return tuple(when for when in wanted if _is_valid(Move(do, when, Arrival(RankKey(0), at, 1))))


def _is_valid(move: Move) -> bool:
    try:
        move.fault()
    except ValidationError:
        return False
    return True


def _fault(keys: dict[str, Any]) -> Fault:
    return Fault(**{key: value for key, value in keys.items() if (key, value) not in _DEFAULTS.items()})
