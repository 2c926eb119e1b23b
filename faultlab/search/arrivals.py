"""Finds the places in a run at which a search can inject a fault, and turns them into faults.

A `Scope` says which actions and points the user wants. An `Arrival` is one time that one process reaches a
point. It has to be named so that another run reaches it too: by rank, point and number, with a glob in place
of the parts of a file name that change between runs.
"""

from __future__ import annotations

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from faultlab.grouping import grouped
from faultlab.history.model import Call, Process, calls_as_rank
from faultlab.protocol.actions import ACTIONS, default_actions
from faultlab.protocol.points import counts_bytes, covers, path_of, point_of
from faultlab.runner.result import Run
from faultlab.runner.specs import WORK_FOLDER
from faultlab.sandbox.paths import is_in_a_cache, is_within
from faultlab.scenario import Fault, Problem, Scenario, ScenarioError, vocabulary
from faultlab.scenario.placeholders import escape, literal
from faultlab.wording import counted, rank_numbers

SWEEP_ACTIONS = default_actions("sweep")
HUNT_ACTIONS = default_actions("hunt")
HARMLESS_ACTIONS = tuple(name for name, action in ACTIONS.items() if action.is_harmless)

T = TypeVar("T")
# These parts of a file name vary: masked secrets, temporary names, ids, pids, steps and ranks.
_VARYING = re.compile(r"MASKED_\w+|(?<=tmp)[a-z0-9_]{8}|[0-9a-f]{8,}|\d+")
_MOST_GLOBS = 100  # Each file operation is matched against each glob, so their number is bounded.
LONGEST_DELAY_S = 0.25
_DEFAULTS = {"nth": 1, "when": "before", "attempt": 1, "launcher": None}


@dataclass(frozen=True)
class Scope:
    actions: tuple[str, ...]
    points: tuple[str, ...] = ()  # If there are none, all points of the program itself are tried.
    full: bool = False  # Similar ranks and iterations are not merged.
    any_file: bool = False  # Every file operation in any folder is a point, named by the file's base name.

    @property
    def is_harmless(self) -> bool:
        return all(action in HARMLESS_ACTIONS for action in self.actions)

    def names(self, op: str) -> bool:
        return any(covers(point, op) for point in self.points)

    def admits(self, call: Call) -> bool:
        """Return whether a call may get a fault. Of file operations, by default only writes may."""
        if self.points:
            return any(covers(point, call.op, call.detail.get("to")) for point in self.points)
        if path_of(call.op) is None or counts_bytes(call.op) or self.any_file:
            return True
        return any("file" in ACTIONS[action].points for action in self.actions)


def scope_of(do: Iterable[str], at: Iterable[str], default: tuple[str, ...], *, full: bool = False) -> Scope:
    """Parse `--do` and `--at`, whose words may be lists with commas. Raise ScenarioError for wrong names."""
    problems: list[Problem] = []
    actions = _names(do, lambda name: vocabulary.choose("action", name, tuple(ACTIONS)), problems)
    points = _names(at, vocabulary.point_name, problems)
    if problems:
        raise ScenarioError(problems)
    return Scope(actions or default, points, full)


def _names(words: Iterable[str], spelled: Callable[[str], str], problems: list[Problem]) -> tuple[str, ...]:
    names = []
    for word in [words] if isinstance(words, str) else words:
        for name in re.split(r"\s*,\s*", word.strip(", ")):
            try:
                names.append(spelled(name))
            except ValueError as error:
                problems.append(Problem(str(error)))
    return tuple(dict.fromkeys(names))


def parse_budget(text: str, flag: str) -> float:
    """Parse the time that a search may take into seconds, or raise a ScenarioError that names the flag."""
    try:
        return vocabulary.parse_budget(text)
    except ValueError as error:
        raise ScenarioError([Problem(f"{flag}: {error}")]) from None


def may_aim_at(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """Return False for an operation on a file that is shared between runs, or that a compiler wrote."""
    return path_of(call.op) is None or (
        "compiler" not in call.detail and is_own(run, call, anywhere=anywhere)
    )


def is_own(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """Return whether a file operation acts on the run's own files. For a rename, the new name counts."""
    assert run.dir, "a run that made calls has a folder"
    folder, path = os.path.realpath(run.dir), call.detail.get("to") or path_of(call.op) or ""
    is_inside = anywhere or "copy" in call.detail or not os.path.isabs(path) or is_within(path, folder)
    return is_inside and "cache" not in call.detail and not is_in_a_cache(path.removeprefix(folder))


class RankKey(NamedTuple):
    """A process, as a fault names it. `launcher` is set only where there are several."""

    rank: int
    launcher: int | None = None
    attempt: int = 1

    def __str__(self) -> str:
        launcher = "" if self.launcher is None else f"{self.launcher}/"
        attempt = f"#{self.attempt}" if self.attempt > 1 else ""
        return f"{launcher}{self.rank}{attempt}"


@dataclass(frozen=True, slots=True)
class Arrival:
    """One arrival of one process at a point."""

    rank_key: RankKey
    at: str
    nth: int
    site: str = ""
    t: float = 0.0
    is_root: bool = False
    callers: tuple[str, ...] = ()  # These are the lines that led to `site`, innermost first.

    @property
    def place(self) -> tuple[str, ...]:
        """The point and its call stack. Iterations of a loop share it, and two calls of a helper do not."""
        # Only written files are told apart by name, since a data set may have any number of files.
        is_named = not path_of(self.at) or counts_bytes(self.at)
        return self.at if is_named else self.at.partition(":")[0], self.site, *self.callers

    def is_aimed_at_by(self, fault: Fault) -> bool:
        return (self.at, self.nth) == (fault.at, fault.nth) and self.rank_key == rank_key_of(fault)


def _runs_a_function(scenario: Scenario) -> bool:
    """Return whether the program is a function. A closure and a marked test are functions too."""
    return not scenario.command and not (scenario.run and scenario.function is None)


def arrivals_of(run: Run, scope: Scope) -> list[Arrival]:
    """Return the arrivals of the first launch that the scope admits, in order of time."""
    is_function = _runs_a_function(run.scenario)
    arrivals = []
    for process in run.history.launches[0].ranks if run.history.launches else ():
        rank_key = _rank_key(run, process)
        inside = not is_function  # faultlab itself creates and destroys a function's group.
        for call, at, nth in _arrivals(run, process, scope):
            inside |= call.op == "start"
            wanted = scope.admits(call) and (scope.points or (inside and (scope.full or call.parent is None)))
            # A call is left out if another fault fires before it.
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
    """Return whether the caller is the operation's root, which is recorded by its rank in the group."""
    member = call.group.members.get(call.detail.get("root", -1)) if call.group else None
    return member is not None and member.process is call.process


def was_reached(run: Run, arrival: Arrival) -> bool:
    """Return whether another run had this arrival. At a store, any arrival counts, as polling varies."""
    point = literal(arrival.at) or arrival.at
    ranks = run.history.launches[0].ranks if run.history.launches else ()
    processes = (process for process in ranks if _rank_key(run, process) == arrival.rank_key)
    calls = (call for process in processes for call in calls_as_rank(process))
    arrivals = sum(covers(point, call.op, call.detail.get("to")) for call in calls)
    return arrivals >= (1 if point.startswith("store.") else arrival.nth)


def _arrivals(run: Run, process: Process, scope: Scope) -> Iterator[tuple[Call, str, int]]:
    """Yield each call, with the `at` and `nth` that name it in another run too."""
    calls = calls_as_rank(process)
    globs = {call.op: _glob(run, call.op, scope) for call in calls if path_of(call.op) and scope.admits(call)}
    if len(set(globs.values())) > _MOST_GLOBS:
        globs = {op: glob if counts_bytes(op) else op.partition(":")[0] + ":*" for op, glob in globs.items()}
    distinct, counts = set(globs.values()), Counter[str]()
    for call in calls:
        if path_of(call.op):
            point, to = globs.get(call.op), call.detail.get("to")
            counts.update(other for other in distinct if other == point or covers(other, call.op, to))
            if point:
                yield call, escape(point), counts[point]
        elif point_of(call.op):  # Connecting and looking a path up are calls, but not points.
            counts[call.op] += 1
            yield call, escape(call.op), counts[call.op]


def _glob(run: Run, op: str, scope: Scope) -> str:
    """Turn a file operation into a glob, without the run's own folder and the parts that vary."""
    named = glob.escape(op).replace(glob.escape(f":{run.dir}/{WORK_FOLDER}/"), ":*/", 1)
    if scope.any_file and os.sep in named:
        named = f"{op.partition(':')[0]}:*/{os.path.basename(named)}"
    return re.sub(r"\*{2,}", "*", _VARYING.sub("*", named))


def ends_and_middle(items: Sequence[T]) -> list[T]:
    return [items[index] for index in sorted({0, (len(items) - 1) // 2, len(items) - 1})]


def loops(arrivals: Sequence[Arrival]) -> list[list[Arrival]]:
    """Group the arrivals by process and call stack."""
    return grouped(arrivals, lambda arrival: (arrival.rank_key, arrival.place))


def merged(arrivals: Sequence[Arrival]) -> tuple[list[Arrival], list[str]]:
    """Keep only the first, middle and last of identical ranks, and of the iterations of each loop.

    This saves runs. Return the arrivals that are kept, and sentences that say what was left out.
    """
    kept, notes = list[Arrival](), list[str]()
    processes = sorted(
        grouped(arrivals, lambda arrival: arrival.rank_key), key=lambda process: process[0].rank_key
    )
    for alike in grouped(processes, _behaviour):
        chosen = ends_and_middle(alike)
        if len(chosen) < len(alike):
            every, some = (
                rank_numbers(process[0].rank_key.rank for process in group) for group in (alike, chosen)
            )
            notes.append(f"{every} reach the same points: tried {some}")
        for loop in loops([arrival for process in chosen for arrival in process]):
            picked = ends_and_middle(loop)
            kept += picked
            if len(picked) < len(loop):
                where = " at ".join(filter(None, [loop[0].at, " from ".join(loop[0].place[1:])]))
                numbers = ", ".join(f"#{arrival.nth}" for arrival in picked)
                notes.append(f"{where} is reached {counted(len(loop), 'time')}: tried {numbers}")
    return sorted(kept, key=lambda arrival: arrival.t), list(dict.fromkeys(notes))


def _behaviour(arrivals: list[Arrival]) -> tuple[object, ...]:
    """Return a key that is equal for processes that reach the same points in the same roles."""
    return arrivals[0].rank_key[1:], *((arrival.place, arrival.is_root) for arrival in arrivals)


class Injection(NamedTuple):
    """An action at an arrival. It is much cheaper to make than the validated `Fault` that it stands for."""

    do: str
    when: str
    arrival: Arrival
    delay_s: float = LONGEST_DELAY_S  # A harmless action may cost the program this much time.

    def fault(self) -> Fault:
        arrival = self.arrival
        trigger = arrival.rank_key._asdict() | {"at": arrival.at, "nth": arrival.nth, "when": self.when}
        return _fault({"do": self.do} | trigger | dict(ACTIONS[self.do].search_keys(self.delay_s)))


def changed(fault: Fault, **keys: object) -> Fault:
    """Return a copy of the fault with other values for some keys."""
    return _fault(fault.given_keys() | keys)


def rank_key_of(fault: Fault) -> RankKey:
    assert isinstance(fault.rank, tuple), "a search aims at one rank"
    return RankKey(fault.rank[0], fault.launcher, fault.attempt or 1)


@functools.lru_cache(1024)
def moments(do: str, at: str) -> tuple[str, ...]:
    """Return the values of `when` with which the action can be injected at this point."""
    point = point_of(at)
    wanted = (when for when in ACTIONS[do].moments if point and when in point.moments)
    return tuple(when for when in wanted if _is_valid(Injection(do, when, Arrival(RankKey(0), at, 1))))


def _is_valid(injection: Injection) -> bool:
    try:
        injection.fault()
    except ValidationError:
        return False
    return True


def _fault(keys: dict[str, Any]) -> Fault:
    """Make a fault without the keys that have their defaults, so that a reproducer stays short."""
    return Fault(**{key: value for key, value in keys.items() if (key, value) not in _DEFAULTS.items()})
