"""The harmless schedules to try on a test, the likeliest first.

A pause that runs a timeout out is a fault like any other, and says nothing of flakiness.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator

from faultlab.c10d.errors import is_timeout, waited_s
from faultlab.grouping import grouped
from faultlab.history.model import Call, Launch, Wait, calls_as_rank
from faultlab.observe.sites import is_users, package_of
from faultlab.protocol.actions import ACTIONS
from faultlab.protocol.existing_tests import BACKEND_CALLS, SLEEP
from faultlab.protocol.points import COLLECTIVES, LIFE_CYCLE, OPERATIONS, path_of
from faultlab.scenario import Fault
from faultlab.search.arrivals import Arrival, Injection, arrivals_of, changed, merged, moments
from faultlab.search.flakes.runs import Result, Schedule
from faultlab.search.scope import Scope

USUAL_HOLD_S: float = ACTIONS["hold"].keys[0].default  # type: ignore[assignment]
LONGEST_PAUSE_S = 60.0

_SCOPE = Scope(("hold",), any_file=True)
_SYNCHRONIZING = {*OPERATIONS, *BACKEND_CALLS, "init", "new_group"}
_NEAR_TIMEOUT = 0.9  # a pause is at most this share of the timeout of its rank's group
_SHORTEST_SLEEP_S, _LONGEST_WORK_S = 0.02, 2.0
_MARGIN = 1.5  # a pause is so much longer than what it has to outlast
_DELAY_S = 0.25
_AFTER_COLLECTIVES = 4  # a stage
_MOST_COMBINED, _MOST_REPEATED = 3, 100


class Schedules:
    """Of one test, from a run without faults."""

    def __init__(self, survey: Result, seed: int) -> None:
        self._launch, self._seed = survey.launch, seed
        self.arrivals = _tests_own(survey)
        kept = merged(self.arrivals)[0]
        self._shortest_timeout_s = shortest(self._launch)
        self._unseen_sleep_s = max(
            (s for call, s in _sleeps(self._launch) if _is_unseen_by_a_hold(call)), default=0
        )
        self.longest_s = functools.cache(self._longest_s)
        self._hold_s = _hold_s(self._launch)
        # Of a combination. Holds end one at a time, whereas delays can overlap and change the order.
        self._kinds = [("hold", self._hold_s)] * 2 + [("delay", _DELAY_S), ("delay", _DELAY_S / 10)]
        self._last = {one.rank_key: one for one in self.arrivals if one.at in _SYNCHRONIZING}
        self._moves = self._in_order(
            [Injection("hold", when, a) for a in kept for when in moments("hold", a.at)]
        )

    def systematic(self, *, from_the_start: bool = False) -> list[Schedule]:
        """A hold at each distinct point, and then the delays that a hold does not stand for.

        `from_the_start` is for a test that fails anyway. Its race is a close one, so it most likely begins as
        the ranks leave a collective together; and a pause after the race would only seem to have an effect.
        """
        moves = self._moves
        if from_the_start:
            leaving = [move for move in moves if move.when == "after" and move.arrival.at in _SYNCHRONIZING]
            moves = [*sorted(leaving, key=lambda move: move.arrival.t), *moves]
        holds = [self._fault(move, self._hold_s) for move in moves]
        likeliest = len(list(itertools.takewhile(lambda m: self._stage(m) <= _AFTER_COLLECTIVES, moves)))
        # A rank that is late as it leaves `init` is late for all that follows, up to its next collective.
        first = [move for move in moves if move.arrival.at == "init" and move.when == "after"]
        rest = [move for move in moves if move.when == "before"]
        faults = [*holds[:likeliest], *self._delays(first), *holds[likeliest:], *self._delays(rest)]
        return [(fault,) for fault in {fault.describe(): fault for fault in faults}.values()]

    def further(self) -> Iterator[Schedule]:
        """Combinations, in turn with holds on the ranks and loop iterations that were merged with others."""
        kept = {move.arrival for move in self._moves}
        merged_away = [arrival for arrival in self.arrivals if arrival not in kept]
        random.Random(self._seed).shuffle(merged_away)
        moves = (Injection("hold", "after" if a.at in _SYNCHRONIZING else "before", a) for a in merged_away)
        holds = ((self._fault(move, self._hold_s),) for move in moves)
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(holds, self.combinations())))

    def combinations(self) -> Iterator[Schedule]:
        """Until many draws in a row bring nothing new."""
        seen, generator, repeated = set[frozenset[Injection]](), random.Random(self._seed), 0
        while len(self._moves) > 1 and repeated < _MOST_REPEATED:
            count = generator.randint(2, min(_MOST_COMBINED, len(self._moves)))
            kinds = generator.choices(self._kinds, k=count)
            drawn = zip(generator.sample(self._moves, count), kinds, strict=True)
            moves = frozenset(move._replace(do=do, delay_s=seconds) for move, (do, seconds) in drawn)
            repeated = repeated + 1 if moves in seen else 0
            if not repeated:
                seen.add(moves)
                in_time = sorted(moves, key=lambda move: (move.arrival.t, move.when == "after"))
                yield tuple(self._fault(move, move.delay_s) for move in in_time)

    def by_position(self, fault: Fault) -> Fault | None:
        """The same file operation by its number alone, for a file whose name changes from run to run."""
        arrival = self.arrival_of(fault)
        if not (arrival and path_of(arrival.at)):
            return None
        kind = arrival.at.partition(":")[0] + ":"
        process = self.call_of(arrival).process
        nth = sum(call.op.startswith(kind) and call.t <= arrival.t for call in calls_as_rank(process))
        return None if (fault.at, fault.nth) == (kind + "*", nth) else changed(fault, at=kind + "*", nth=nth)

    def call_of(self, arrival: Arrival) -> Call:
        """In the survey."""
        calls = (
            call for rank in self._launch.ranks if rank.rank == arrival.rank_key.rank for call in rank.calls
        )
        return next(call for call in calls if call.t == arrival.t)

    def files_due(self, fault: Fault) -> list[Arrival]:
        """The file operations that follow a pause there, up to the rank's next collective."""
        here = self.arrival_of(fault)
        later = (one for one in self.arrivals if here and one.rank_key == here.rank_key and one.t > here.t)
        return [
            one for one in itertools.takewhile(lambda a: a.at not in _SYNCHRONIZING, later) if path_of(one.at)
        ]

    def arrival_of(self, fault: Fault) -> Arrival | None:
        return next(
            (
                one
                for one in self.arrivals
                if ((one.rank_key.rank,), one.rank_key.attempt) == (fault.rank, fault.attempt or 1)
                and (one.at, one.nth) == (fault.at, fault.nth)
            ),
            None,
        )

    def _longest_s(self, arrival: Arrival) -> float:
        """No pause there may reach the timeout of the rank's group."""
        timeout_s = of_group(self._launch, arrival)
        return min(LONGEST_PAUSE_S, round(_NEAR_TIMEOUT * timeout_s, 4))

    def _fault(self, move: Injection, seconds: float) -> Fault:
        fault, seconds = move.fault(), min(seconds, self.longest_s(move.arrival))
        return fault if seconds == fault.duration else changed(fault, duration=seconds)

    def _delays(self, moves: list[Injection]) -> Iterator[Fault]:
        for move in moves:
            for seconds in self._delays_s(move.arrival):
                yield self._fault(move._replace(do="delay"), seconds)

    def _delays_s(self, arrival: Arrival) -> list[float]:
        """A hold ends at half of a timeout, and takes no notice of pytest's process or of a daemon thread."""
        sizes = set()
        if (shortest_s := self._shortest_timeout_s) < 2 * self._hold_s:
            sizes |= {shortest_s * _NEAR_TIMEOUT, min(self._hold_s, self.longest_s(arrival))}
        if self._unseen_sleep_s:
            sizes.add(_MARGIN * self._unseen_sleep_s + _DELAY_S)
        return sorted(round(seconds, 3) for seconds in sizes)

    def _in_order(self, moves: list[Injection]) -> list[Injection]:
        """Each line is tried once on each rank before any is tried twice."""
        turns: dict[Injection, int] = {}
        for alike in grouped(
            moves[::-1], lambda move: (move.arrival.rank_key, move.arrival.place, move.when)
        ):
            turns |= {move: turn for turn, move in enumerate(alike)}
        return sorted(moves, key=lambda move: (turns[move], self._stage(move), -move.arrival.t))

    def _stage(self, move: Injection) -> int:
        """A hold after one point does much the same as one before the next, so those come last."""
        arrival, is_before = move.arrival, move.when == "before"
        if arrival == self._last.get(arrival.rank_key):
            return 5 if is_before else 0
        if path_of(arrival.at):
            return 1 if is_before else 5
        if arrival.at == "exit":
            return 2
        if arrival.at == "init" and not is_before:
            return 3
        if arrival.at in _SYNCHRONIZING:
            return 7 if is_before else _AFTER_COLLECTIVES
        return 6 if is_before else 7


def _tests_own(survey: Result) -> list[Arrival]:
    """A spawned rank's `start` is the moment before its `init`. Under torchrun, ranks use pytest's files."""
    calls = (call for call in survey.launch.calls if path_of(call.op))
    of_pytest = {call.t for call in calls if call.site and package_of(call.site.file) == "_pytest"}
    return [one for one in arrivals_of(survey.run, _SCOPE) if one.at != "start" and one.t not in of_pytest]


def _sleeps(launch: Launch) -> Iterator[tuple[Call, float]]:
    """Those that the test's own code has made, with their lengths."""
    for call in launch.calls:
        is_own = call.op == SLEEP and call.site and is_users(call.site.file) and not call.library
        if is_own and call.done and call.done - call.t >= _SHORTEST_SLEEP_S:
            yield call, call.done - call.t


def _is_unseen_by_a_hold(call: Call) -> bool:
    return call.process.role != "rank" or call.thread != call.process.pid


def _hold_s(launch: Launch) -> float:
    """A hold has to outlast what the other ranks do before they block.

    Work counts only up to a bound, since a survey's may be mostly imports, and a longer pause would run into
    deadlines of the test's own that faultlab cannot see.
    """
    slept_s = max((seconds for call, seconds in _sleeps(launch) if call.process.role == "rank"), default=0.0)
    needed_s = min(_longest_stretch_s(launch), slept_s + _LONGEST_WORK_S)
    return min(max(USUAL_HOLD_S, math.ceil(_MARGIN * needed_s)), LONGEST_PAUSE_S)


def _longest_stretch_s(launch: Launch) -> float:
    """The longest time for which a rank did not wait for another."""
    waits = defaultdict(list)
    for wait in launch.waits:
        waits[wait.process].append((wait.start, wait.end or launch.end))
    stretches = [0.0]
    for rank in launch.ranks:
        if calls := calls_as_rank(rank):
            spans = [*waits[rank], (calls[-1].done or calls[-1].t,) * 2]
            stretches += [start - end for (_, end), (start, _) in itertools.pairwise(spans)]
    return max(stretches)


_WITH_THE_GROUPS_TIMEOUT = (COLLECTIVES | LIFE_CYCLE) - {"monitored_barrier"}
_HARMLESS_SHARE = 0.4  # of a wait's timeout. A hold may use half, and the rest is then left to chance


def shortest(launch: Launch) -> float:
    of_groups = (member.timeout_s for group in launch.groups for member in group.members.values())
    return min([*of_groups, *(wait.timeout_s for wait in launch.waits if wait.timeout_s)], default=math.inf)


def of_group(launch: Launch, arrival: Arrival) -> float:
    """The timeout of the rank's next collective, or else of its last, or else of its groups."""
    own = [rank for rank in launch.ranks if (rank.rank, rank.attempt) == arrival.rank_key[::2]]
    waits = [w for w in launch.waits if w.process in own and w.timeout_s and w.op in _WITH_THE_GROUPS_TIMEOUT]
    nearest = [*(wait for wait in waits if wait.start >= arrival.t), *reversed(waits)]
    members = (member for group in launch.groups for member in group.members.values())
    of_groups = (member.timeout_s for member in members if member.process in own)
    return nearest[0].timeout_s or math.inf if nearest else min(of_groups, default=math.inf)


def is_tripped(result: Result, survey: Result) -> bool:
    """Whether a wait timed out that does not without faults, and the pauses took much of its time."""
    launch = result.launch
    pauses = [(firing.t, firing.until or launch.end) for firing in launch.firings]
    expected = set(map(_place, _timed_out(survey.launch)))
    timed_out = _timed_out(launch)
    for wait in timed_out:
        paused_s = sum(max(0, min(end, wait.end or end) - max(start, wait.start)) for start, end in pauses)
        if _place(wait) not in expected and paused_s >= _HARMLESS_SHARE * (wait.seconds or 0):
            return True
    if not timed_out and (timeout_s := waited_s(result.details)):  # the wait itself was not observed
        return sum(end - start for start, end in pauses) >= _HARMLESS_SHARE * timeout_s
    return False


def _timed_out(launch: Launch) -> list[Wait]:
    """monitored_barrier has words of its own for it, so the time decides too."""
    return [
        wait
        for wait in launch.waits
        if wait.error and (is_timeout(wait.error) or (wait.seconds or 0) >= (wait.timeout_s or math.inf))
    ]


def _place(wait: Wait) -> object:
    return wait.rank, wait.op, wait.call.site and str(wait.call.site), wait.call.nth
