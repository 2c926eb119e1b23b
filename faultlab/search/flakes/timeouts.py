"""A pause that runs a timeout out is a fault like any other, and says nothing of flakiness."""

from __future__ import annotations

import math

from faultlab.c10d.errors import is_timeout, waited_s
from faultlab.history.model import Launch, Wait
from faultlab.protocol.points import COLLECTIVES, LIFE_CYCLE
from faultlab.search.flakes.runs import Result
from faultlab.search.space.arrivals import Arrival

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
