"""Lists the harmless schedules to try on a test, with the likeliest first.

A `hold` keeps one rank back until all others are blocked, which is the latest that the rank could ever be. A
`delay` is used where a hold cannot see what it should outlast. A pause that makes a timeout run out is a
fault like any other and says nothing about flakiness, so pauses stay below the timeouts.

The pauses that reverse a lead come first. The others follow, since much that ranks share is not recorded.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator

from faultlab.c10d.errors import is_timeout, waited_s
from faultlab.grouping import grouped
from faultlab.history.model import Call, Launch, Process, Wait, calls_as_rank
from faultlab.observe.sites import is_users, package_of
from faultlab.protocol.actions import ACTIONS
from faultlab.protocol.existing_tests import BACKEND_CALLS, SLEEP
from faultlab.protocol.points import BUILD_GROUP, COLLECTIVES, CREATIONS, LIFE_CYCLE, OPERATIONS, path_of
from faultlab.scenario import Fault
from faultlab.search.arrivals import Arrival, Injection, Scope, arrivals_of, changed, merged, moments
from faultlab.search.flakes.happens_before import HappensBefore
from faultlab.search.flakes.leads import Clues, Kind, Lead, leads_in
from faultlab.search.flakes.runs import PytestRun, Schedule

_USUAL_HOLD_S: float = ACTIONS["hold"].keys[0].default  # type: ignore[assignment]
_LONGEST_PAUSE_S = 60.0

_SCOPE = Scope(("hold",), any_file=True)
_SYNCHRONIZING = {*OPERATIONS, *BACKEND_CALLS, *CREATIONS, BUILD_GROUP}
_NEAR_TIMEOUT = 0.9  # A pause lasts at most this share of the timeout of its rank's group.
_SHORTEST_SLEEP_S, _LONGEST_WORK_S = 0.02, 2.0
_MARGIN = 1.5  # A pause is this many times as long as what it has to outlast.
_DELAY_S = 0.25
_AFTER_COLLECTIVES = 4  # This is the place of holds after collectives in the order of `_order_of`.
_MOST_COMBINED, _MOST_REPEATED = 3, 100
_FIRST_LEADS = 6  # After this many, the holds for leads take turns with the others.
_MOST_LEADS, _MOST_FOR_TWO_LINES = 20, 3  # Of one pair of lines, so many leads give at most so many holds.
_WITH_THE_GROUPS_TIMEOUT = (COLLECTIVES | LIFE_CYCLE) - {"monitored_barrier"}
_HARMLESS_SHARE = 0.4  # Pauses may take this share of a wait's timeout. A hold can take half.


class Pauses:
    """The schedules for one test, derived from a run without faults."""

    def __init__(self, survey: PytestRun, seed: int, clues: Clues | None = None) -> None:
        self._launch, self._seed = survey.launch, seed
        self.arrivals = _arrivals_of_test(survey)
        kept = merged(self.arrivals)[0]
        self._shortest_timeout_s = _shortest_timeout_s(self._launch)
        self._unseen_sleep_s = max(
            (s for call, s in _sleeps(self._launch) if _is_unseen_by_a_hold(call)), default=0
        )
        self._longest_s = functools.cache(self._find_longest_s)
        self._hold_s = _hold_s(self._launch)
        # A combination draws from these. Holds end one at a time, whereas delays can overlap.
        self._kinds = [("hold", self._hold_s)] * 2 + [("delay", _DELAY_S), ("delay", _DELAY_S / 10)]
        self._last = {arrival.rank_key: arrival for arrival in self.arrivals if arrival.at in _SYNCHRONIZING}
        self._injections = self._in_order(_holds_at(kept))
        self.leads = leads_in(self._launch, HappensBefore(self._launch))
        self._by_time = {arrival.t: arrival for arrival in self.arrivals}
        self.from_record = self._reversing([lead for lead in self.leads if clues and clues.point_to(lead)])[
            :_FIRST_LEADS
        ]
        self._for_leads = self._reversing([lead for lead in self.leads if lead.kind < Kind.SHARED])
        self._for_shared = self._reversing([lead for lead in self.leads if lead.kind is Kind.SHARED])
        # A rank that was merged with others still gets one pause.
        covered = {arrival.rank_key for arrival in kept}
        left_out = self._in_order(_holds_at([a for a in self.arrivals if a.rank_key not in covered]))
        self._injections += [first for first, *_ in grouped(left_out, lambda hold: hold.arrival.rank_key)]

    def systematic(self, *, for_close_race: bool = False) -> list[Schedule]:
        """Return the holds for the leads, a hold at each distinct point, and the delays that do more.

        `for_close_race` is for a test that fails anyway. Such a race most likely begins as the ranks
        leave a collective together, and a pause after the race would only seem to have an effect.
        """
        injections = self._injections
        if for_close_race:
            leaving = _after(_SYNCHRONIZING, injections)
            injections = [*sorted(leaving, key=lambda injection: injection.arrival.t), *injections]
        holds = [self._fault(injection, self._hold_s) for injection in injections]
        likeliest = len(
            list(itertools.takewhile(lambda hold: self._order_of(hold) <= _AFTER_COLLECTIVES, injections))
        )
        # A rank that is late as it leaves `init` is late for all that follows, up to its next collective.
        first = _after({"init"}, injections)
        rest = [injection for injection in injections if injection.when == "before"]
        faults = [*holds[:likeliest], *self._delays(first), *holds[likeliest:], *self._delays(rest)]
        schedules = [(fault,) for fault in faults]
        # A long list of harmless leads must not keep the test from its other likely pauses.
        more_leads = [*self._for_leads[_FIRST_LEADS:], *self._for_shared]
        return _distinct([*self._for_leads[:_FIRST_LEADS], *_in_turn(schedules, more_leads)])

    def _reversing(self, leads: list[Lead]) -> list[Schedule]:
        """Return a hold for each lead, which lets its second call go first.

        Each pair of lines gets one hold before any pair gets a second, and no pair gets many.
        """
        turns: list[tuple[int, Fault]] = []
        for alike in grouped(leads, lambda lead: (lead.kind, lead.first.site, lead.second.site)):
            holds = {key_of((hold,)): hold for hold in map(self._hold_for, alike[:_MOST_LEADS]) if hold}
            turns += enumerate(list(holds.values())[:_MOST_FOR_TWO_LINES])
        in_order = [(hold,) for _, hold in sorted(turns, key=lambda turn: turn[0])]
        return _distinct(in_order)

    def _hold_for(self, lead: Lead) -> Fault | None:
        """Hold the first call or, if that is no point, the last point before it.

        In a check-then-act any rank may be the one that acts, and the race needs two, so all are held.
        """
        first = lead.first
        before = (
            call
            for call in reversed(first.process.calls)
            if call.t <= first.t and call.thread == first.thread
        )
        arrival = next((self._by_time[call.t] for call in before if call.t in self._by_time), None)
        if arrival is None:
            return None
        when = "before" if arrival.t == first.t else moments("hold", arrival.at)[-1]
        hold = self._fault(Injection("hold", when, arrival), self._hold_s)
        return changed(hold, rank="all") if lead.kind is Kind.CHECK_THEN_ACT and when == "before" else hold

    def ways_to_aim(self, fault: Fault) -> Iterator[Fault]:
        """Yield a pause, and then those to try in its place for as long as none has fired.

        A point that its rank does not reach in every run may be one that only the first rank to come by
        reaches, so it is tried on all ranks. A file's name may also vary between runs.
        """
        yield fault
        if fault.rank != "all" and fault.do == "hold":
            yield changed(fault, rank="all")
        if by_position := self._by_position(fault):
            yield by_position

    def further(self) -> Iterator[Schedule]:
        """Yield combinations, in turn with holds on the ranks and iterations that were merged away."""
        kept = {injection.arrival for injection in self._injections}
        merged_away = [arrival for arrival in self.arrivals if arrival not in kept]
        random.Random(self._seed).shuffle(merged_away)
        injections = (
            Injection("hold", "after" if a.at in _SYNCHRONIZING else "before", a) for a in merged_away
        )
        holds = ((self._fault(injection, self._hold_s),) for injection in injections)
        return _in_turn(holds, self.combinations())

    def combinations(self) -> Iterator[Schedule]:
        """Yield two or three pauses at once, until many draws in a row bring nothing new."""
        seen, generator, repeated = set[frozenset[Injection]](), random.Random(self._seed), 0
        while len(self._injections) > 1 and repeated < _MOST_REPEATED:
            count = generator.randint(2, min(_MOST_COMBINED, len(self._injections)))
            kinds = generator.choices(self._kinds, k=count)
            drawn = zip(generator.sample(self._injections, count), kinds, strict=True)
            injections = frozenset(
                injection._replace(do=do, delay_s=seconds) for injection, (do, seconds) in drawn
            )
            repeated = repeated + 1 if injections in seen else 0
            if not repeated:
                seen.add(injections)
                in_time = sorted(
                    injections, key=lambda injection: (injection.arrival.t, injection.when == "after")
                )
                yield tuple(self._fault(injection, injection.delay_s) for injection in in_time)

    def _by_position(self, fault: Fault) -> Fault | None:
        """Name the same file operation by its number alone, for a file whose name varies between runs."""
        arrival = self.arrival_of(fault)
        if not (arrival and path_of(arrival.at)):
            return None
        kind = arrival.at.partition(":")[0] + ":"
        process = self.call_of(arrival).process
        nth = sum(call.op.startswith(kind) and call.t <= arrival.t for call in calls_as_rank(process))
        return None if (fault.at, fault.nth) == (kind + "*", nth) else changed(fault, at=kind + "*", nth=nth)

    def longer(self, fault: Fault, factor: float) -> Fault:
        """Lengthen a pause, as far as the timeout of its rank's group allows."""
        arrival = self.arrival_of(fault)
        longest_s = self._longest_s(arrival) if arrival else _LONGEST_PAUSE_S
        return changed(fault, duration=min(fault.duration * factor, longest_s))

    def call_of(self, arrival: Arrival) -> Call:
        """Return the call of an arrival in the survey."""
        calls = (
            call for rank in self._launch.ranks if rank.rank == arrival.rank_key.rank for call in rank.calls
        )
        return next(call for call in calls if call.t == arrival.t)

    def calls_due(self, fault: Fault, paused: Process) -> list[Call]:
        """Return the calls that follow a pause in the survey, up to its thread's next collective."""
        if not (arrival := self.arrival_of(changed(fault, rank=paused.rank))):
            return []
        here = self.call_of(arrival)
        later = (call for call in here.process.calls if call.t > here.t and call.thread == here.thread)
        own = [here] if fault.when == "before" else []
        return [*own, *itertools.takewhile(lambda call: call.op not in _SYNCHRONIZING, later)]

    def arrival_of(self, fault: Fault) -> Arrival | None:
        """Return the first arrival of the survey at which a fault fires."""
        if fault.rank == "all":
            return next((a for a in self.arrivals if (a.at, a.nth) == (fault.at, fault.nth)), None)
        return next((arrival for arrival in self.arrivals if arrival.is_aimed_at_by(fault)), None)

    def _find_longest_s(self, arrival: Arrival) -> float:
        """Return the longest pause at this arrival that stays below the timeout of the rank's group."""
        timeout_s = _group_timeout_s(self._launch, arrival)
        return min(_LONGEST_PAUSE_S, round(_NEAR_TIMEOUT * timeout_s, 4))

    def _fault(self, injection: Injection, seconds: float) -> Fault:
        fault, seconds = injection.fault(), min(seconds, self._longest_s(injection.arrival))
        return fault if seconds == fault.duration else changed(fault, duration=seconds)

    def _delays(self, injections: list[Injection]) -> Iterator[Fault]:
        for injection in injections:
            for seconds in self._delays_s(injection.arrival):
                yield self._fault(injection._replace(do="delay"), seconds)

    def _delays_s(self, arrival: Arrival) -> list[float]:
        """Return the delays that do more than a hold.

        A hold ends at half of a timeout, and takes no notice of pytest's process or of a daemon thread.
        """
        sizes = set()
        if (shortest_s := self._shortest_timeout_s) < 2 * self._hold_s:
            sizes |= {shortest_s * _NEAR_TIMEOUT, min(self._hold_s, self._longest_s(arrival))}
        if self._unseen_sleep_s:
            sizes.add(_MARGIN * round(self._unseen_sleep_s, 1) + _DELAY_S)  # It is to be the same each time.
        return sorted(round(seconds, 3) for seconds in sizes)

    def _in_order(self, injections: list[Injection]) -> list[Injection]:
        """Sort the holds so that each line is tried once on each rank before any is tried twice."""
        turns: dict[Injection, int] = {}
        for alike in grouped(
            injections[::-1],
            lambda injection: (injection.arrival.rank_key, injection.arrival.place, injection.when),
        ):
            turns |= {injection: turn for turn, injection in enumerate(alike)}
        return sorted(
            injections,
            key=lambda injection: (turns[injection], self._order_of(injection), -injection.arrival.t),
        )

    def _order_of(self, injection: Injection) -> int:
        """Rank a hold by how likely it is to find a race, with the likeliest lowest.

        A hold after one point does much the same as a hold before the next, so one of each pair comes last.
        """
        arrival, is_before = injection.arrival, injection.when == "before"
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


def key_of(schedule: Schedule) -> str:
    """Name a single pause in the same way in every search. The length of a hold depends on the survey."""
    (fault,) = schedule
    keys = fault.do, fault.rank, fault.attempt or 1, fault.when, fault.at, fault.nth
    key = " ".join(map(str, keys)) + (f" {fault.duration:g}" if fault.do == "delay" else "")
    return key.encode(errors="backslashreplace").decode()


def _distinct(pauses: Iterable[Schedule]) -> list[Schedule]:
    return list({key_of(pause): pause for pause in pauses}.values())


def _in_turn(first: Iterable[Schedule], second: Iterable[Schedule]) -> Iterator[Schedule]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(first, second)))


def _holds_at(arrivals: list[Arrival]) -> list[Injection]:
    return [Injection("hold", when, arrival) for arrival in arrivals for when in moments("hold", arrival.at)]


def _after(points: set[str], injections: list[Injection]) -> list[Injection]:
    return [hold for hold in injections if hold.when == "after" and hold.arrival.at in points]


def _arrivals_of_test(survey: PytestRun) -> list[Arrival]:
    """Return the arrivals, without those at pytest's own files, which ranks use under torchrun.

    `start` is left out too, because for a spawned rank it is the moment before its `init`.
    """
    calls = (call for call in survey.launch.calls if path_of(call.op))
    of_pytest = {call.t for call in calls if call.site and package_of(call.site.file) == "_pytest"}
    return [
        arrival
        for arrival in arrivals_of(survey, _SCOPE)
        if arrival.at != "start" and arrival.t not in of_pytest
    ]


def _sleeps(launch: Launch) -> Iterator[tuple[Call, float]]:
    """Yield the sleeps of the test's own code, with their lengths."""
    for call in launch.calls:
        is_own = call.op == SLEEP and call.site and is_users(call.site.file) and not call.library
        if is_own and call.done and call.done - call.t >= _SHORTEST_SLEEP_S:
            yield call, call.done - call.t


def _is_unseen_by_a_hold(call: Call) -> bool:
    return call.process.role != "rank" or call.thread != call.process.pid


def _hold_s(launch: Launch) -> float:
    """Return the length of a hold, which has to outlast what the other ranks do before they block.

    Work counts only up to a bound, since a survey's may be mostly imports, and a longer pause would run into
    deadlines of the test's own that faultlab cannot see.
    """
    slept_s = max((seconds for call, seconds in _sleeps(launch) if call.process.role == "rank"), default=0.0)
    needed_s = min(_longest_stretch_s(launch), slept_s + _LONGEST_WORK_S)
    return min(max(_USUAL_HOLD_S, math.ceil(_MARGIN * needed_s)), _LONGEST_PAUSE_S)


def _longest_stretch_s(launch: Launch) -> float:
    """Return the longest time for which a rank did not wait for another."""
    waits = defaultdict(list)
    for wait in launch.waits:
        waits[wait.process].append((wait.start, wait.end or launch.end))
    stretches = [0.0]
    for rank in launch.ranks:
        if calls := calls_as_rank(rank):
            spans = [*waits[rank], (calls[-1].done or calls[-1].t,) * 2]
            stretches += [start - end for (_, end), (start, _) in itertools.pairwise(spans)]
    return max(stretches)


def _shortest_timeout_s(launch: Launch) -> float:
    of_groups = (member.timeout_s for group in launch.groups for member in group.members.values())
    return min([*of_groups, *(wait.timeout_s for wait in launch.waits if wait.timeout_s)], default=math.inf)


def _group_timeout_s(launch: Launch, arrival: Arrival) -> float:
    """Return the timeout of the rank's next collective, or else of its last, or else of its groups."""
    processes = [rank for rank in launch.ranks if (rank.rank, rank.attempt) == arrival.rank_key[::2]]
    waits = [
        w for w in launch.waits if w.process in processes and w.timeout_s and w.op in _WITH_THE_GROUPS_TIMEOUT
    ]
    nearest = [*(wait for wait in waits if wait.start >= arrival.t), *reversed(waits)]
    members = (member for group in launch.groups for member in group.members.values())
    of_groups = (member.timeout_s for member in members if member.process in processes)
    if nearest:
        return nearest[0].timeout_s or math.inf
    return min(of_groups, default=math.inf)


def has_used_up_a_timeout(run: PytestRun, survey: PytestRun) -> bool:
    """Return whether a wait timed out that does not in the survey, and the pauses took much of its time."""
    launch = run.launch
    pauses = [(firing.t, firing.until or launch.end) for firing in launch.firings]
    expected = set(map(_place, _timed_out(survey.launch)))
    timed_out = _timed_out(launch)
    for wait in timed_out:
        paused_s = sum(max(0, min(end, wait.end or end) - max(start, wait.start)) for start, end in pauses)
        if _place(wait) not in expected and paused_s >= _HARMLESS_SHARE * (wait.seconds or 0):
            return True
    if not timed_out and (timeout_s := waited_s(run.details)):  # The wait itself was not observed.
        return sum(end - start for start, end in pauses) >= _HARMLESS_SHARE * timeout_s
    return False


def _timed_out(launch: Launch) -> list[Wait]:
    """Return the waits that timed out. The time counts too, as monitored_barrier has its own error text."""
    return [
        wait
        for wait in launch.waits
        if wait.error and (is_timeout(wait.error) or (wait.seconds or 0) >= (wait.timeout_s or math.inf))
    ]


def _place(wait: Wait) -> object:
    return wait.rank, wait.op, wait.call.site and str(wait.call.site), wait.call.nth
