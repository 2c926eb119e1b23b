"""The fault that a search makes of an action and an arrival."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from pydantic import ValidationError

from faultlab.protocol.actions import ACTIONS
from faultlab.protocol.points import point_of
from faultlab.scenario import Fault
from faultlab.search.space.arrivals import Arrival, RankKey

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
