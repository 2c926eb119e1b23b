"""Which schedule a hunt tries next.

A second harmful fault is worth trying only where the program goes after the first, and a fault-free run
does not show that. So a run that got somewhere after its faults becomes a lead, which later schedules extend.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from hypothesis import strategies as st

from faultlab.scenario import Fault
from faultlab.search import drawing
from faultlab.search.arrivals import Arrival, Move, arrivals_of, ends_and_middle, loops
from faultlab.search.candidate_runner import CandidateRun
from faultlab.search.scope import BENIGN_ACTIONS, Scope

_MOST_HARMS = 3
_MOST_DELAYS = 3
_MOST_LEADS = 32  # of each kind
_DRAWN, _CHOSEN = 48, 6  # in a round of size 1
_ROUNDS_OF_A_SIZE, _LARGEST_ROUND = 20, 10


class _Draw(NamedTuple):
    lead: tuple[Fault, ...]
    moves: list[Move]  # what it is about
    delays: list[Move]  # thrown in


class Schedules:
    def __init__(self, arrivals: Sequence[Arrival], scope: Scope, delay_s: float, seed: int) -> None:
        self._aim, self._delay_s, self._random = scope, delay_s, random.Random(seed)
        self._places = {_place(arrival) for arrival in arrivals}
        self._last = {line[-1] for line in loops(arrivals)}
        self._tried: Counter[Hashable] = Counter()
        self._to_new_places: deque[st.SearchStrategy[_Draw]] = deque(maxlen=_MOST_LEADS)
        self._that_went_on: deque[st.SearchStrategy[_Draw]] = deque(maxlen=_MOST_LEADS)
        self._fresh = self._extending((), arrivals)

    def __iter__(self) -> Iterator[tuple[Fault, ...]]:
        """Endless. Of what Hypothesis draws, the schedules that are least like earlier ones are run."""
        for number in itertools.count():
            # Rounds grow, since Hypothesis never frees a few kilobytes each time that it is called.
            size = min(_LARGEST_ROUND, 1 + number // _ROUNDS_OF_A_SIZE)
            kinds = self._to_new_places, self._that_went_on
            leads = [lead for kind in kinds for lead in self._random.sample(kind, min(size, len(kind)))]
            strategy = st.one_of(self._fresh, *leads)
            drawn = drawing.sample(strategy, _DRAWN * size, self._random.getrandbits(32))
            self._random.shuffle(drawn)  # Hypothesis always begins with the simplest
            for _ in range(min(_CHOSEN * size, len(drawn))):
                drawn.remove(best := min(drawn, key=self._staleness))
                self._tried.update(itertools.chain(*(self._traits(best.lead, move) for move in best.moves)))
                yield (*best.lead, *(move.fault() for move in (*best.delays, *best.moves)))

    def learn(self, attempt: CandidateRun) -> None:
        faults = attempt.candidate.faults
        harms = sum(not fault.is_benign for fault in faults)
        if (
            attempt.outcome != "pass"
            or not 0 < harms < _MOST_HARMS
            or len(faults) > _MOST_HARMS + _MOST_DELAYS
        ):
            return
        launch = attempt.run.history.launches[0]
        last = max(f.t for f in launch.firings if not attempt.run.scenario.faults[f.index].is_benign)
        after = [arrival for arrival in arrivals_of(attempt.run, self._aim) if arrival.t > last]
        if new := [arrival for arrival in after if _place(arrival) not in self._places]:
            self._places.update(map(_place, new))
            self._add(self._to_new_places, faults, new)
        if any(w.start > last and w.ended == "completed" and w.op != "destroy" for w in launch.waits):
            self._add(self._that_went_on, faults, after)

    def _add(
        self, leads: deque[st.SearchStrategy[_Draw]], lead: tuple[Fault, ...], arrivals: list[Arrival]
    ) -> None:
        strategy = self._extending(
            lead, [arrival for loop in loops(arrivals) for arrival in ends_and_middle(loop)]
        )
        leads.extend([] if strategy.is_empty else [strategy])

    def _extending(self, lead: tuple[Fault, ...], arrivals: Sequence[Arrival]) -> st.SearchStrategy[_Draw]:
        """One more harmful fault, perhaps with a delay before it; or delays alone."""
        actions = self._aim.actions
        harm = drawing.moves(arrivals, [do for do in actions if do not in BENIGN_ACTIONS], self._delay_s)
        delay = drawing.moves(arrivals, [do for do in actions if do in BENIGN_ACTIONS], self._delay_s)

        def harmful(move: Move, delays: list[Move]) -> _Draw:
            return _Draw(lead, [move], [delay for delay in delays if delay.arrival.t <= move.arrival.t])

        kinds = (
            [] if harm.is_empty else [st.builds(harmful, harm, st.lists(delay, max_size=not delay.is_empty))]
        )
        if not delay.is_empty:
            delays = drawing.several(delay, 1, 1 if lead else _MOST_DELAYS)
            kinds.append(delays.map(lambda moves: _Draw(lead, moves, [])))
        return st.one_of(kinds)

    def _staleness(self, draw: _Draw) -> float:
        counts = (self._tried[trait] for move in draw.moves for trait in self._traits(draw.lead, move))
        return sum(counts) / len(draw.moves)

    def _traits(self, lead: tuple[Fault, ...], move: Move) -> tuple[Hashable, ...]:
        """From coarse to fine: every line is tried before every rank, and every rank before every arrival."""
        line = tuple(fault.do for fault in lead if not fault.is_benign), move.do, _place(move.arrival)
        part = "last" if move.arrival in self._last else min(move.arrival.nth, 2)
        aspects = (
            (),
            part,
            move.when,
            move.arrival.rank_key,
            (part, move.when, move.arrival.rank_key, move.delay_s),
        )
        return tuple((line, aspect) for aspect in aspects)


def _place(arrival: Arrival) -> Hashable:
    return arrival.place, arrival.rank_key.attempt > 1
