"""Names the two lines that race: where a rank was paused, and what another did meanwhile."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from faultlab.history.model import Call, Firing, Launch, Process
from faultlab.observe.sites import is_users
from faultlab.protocol.existing_tests import SLEEP
from faultlab.protocol.points import COLLECTIVES, covers, path_of
from faultlab.sandbox.paths import is_within
from faultlab.scenario.placeholders import literal
from faultlab.search.arrivals import Arrival
from faultlab.search.flakes.pauses import Pauses
from faultlab.search.flakes.runs import PytestRun

_JOINT = COLLECTIVES | {"init"}
_MOST_CALLS = 200  # Only this many calls of each side are compared, since each is compared with each.


class Race(NamedTuple):
    firing: Firing
    when: str
    late: Call | None  # The pause delayed this call, which is not the paused point itself.
    early: Call | None  # This call overtook it.
    failed: Process | None = None  # If no such call is known, this rank raised an error meanwhile.


def race_in(run: PytestRun, pauses: Pauses) -> Race | None:
    """Explain the last pause of a failed run. The strongest evidence is two calls on one file or key."""
    launch = run.launch
    if not (launch.firings and (paused := (firing := launch.firings[-1]).call)):
        return None
    fault, until = run.scenario.faults[firing.index], firing.until or launch.end
    meanwhile = _unordered(launch, firing, until)
    first = paused.t if fault.when == "before" else firing.t
    later = [call for call in paused.process.calls if call.t >= first and call.thread == firing.thread]
    if path_of(paused.op) and paused not in later:
        later.insert(0, paused)
    for late, early in _conflicts(later, meanwhile):
        return Race(firing, fault.when, None if late is paused else late, early)
    due = pauses.files_due(fault)  # The rank may have been ended before it got to these.
    for arrival in due:
        if other := next((call for call in meanwhile if _may_touch(arrival, call)), None):
            return Race(firing, fault.when, pauses.call_of(arrival), other)
    late_call = pauses.call_of(due[0]) if due and not path_of(paused.op) else None
    for rank in launch.ranks:
        if rank is not paused.process and rank.error and rank.error.site and not rank.error.origin:
            return Race(firing, fault.when, late_call, None, rank)
    of_ranks = [
        call for call in meanwhile if call.process.role == "rank" and (call.done or until) >= firing.t
    ]
    in_users_code = [
        call
        for call in of_ranks or meanwhile
        if call.site and is_users(call.site.file) and call.op not in ("start", "exit")
    ]
    sleeps = [call for call in in_users_code if call.op == SLEEP]
    # An idle rank, as in a Pool, can only be first to the next piece of work.
    afterwards = (call for call in _unordered(launch, firing, launch.end) if call.process.role == "rank")
    overtaking = next(reversed(sleeps or in_users_code or of_ranks), None) or next(afterwards, None)
    return Race(firing, fault.when, late_call, overtaking)


def _unordered(launch: Launch, firing: Firing, until: float) -> list[Call]:
    """Return the calls of other threads since the last collective that the paused rank has completed."""
    joint = (wait for wait in launch.waits if wait.process is firing.process and wait.op in _JOINT)
    left = max((wait.end for wait in joint if wait.end and wait.end <= firing.t), default=0.0)
    since = {call.process: call.t for call in launch.calls if call.op in _JOINT and call.t <= left}
    others = (call for call in launch.calls if call.thread != firing.thread and call.parent is None)
    return [call for call in others if since.get(call.process, left) < call.t <= until]


def _conflicts(later: list[Call], meanwhile: list[Call]) -> Iterator[tuple[Call, Call]]:
    """Yield pairs of calls on one file or key, of which one changes it. Failed calls come first."""
    touching = [[call for call in calls if _names(call)] for calls in (later, meanwhile)]
    pairs = [
        (late, early)
        for late in touching[0][:_MOST_CALLS]
        for early in touching[1][-_MOST_CALLS:]
        if not (_only_reads(late) and _only_reads(early)) and _overlap(late, early)
    ]
    yield from sorted(pairs, key=lambda pair: not (pair[0].failure or pair[1].failure))


def _names(call: Call) -> list[str]:
    if path := path_of(call.op):
        return [path, *filter(None, [call.detail.get("to")])]
    return [f"key {key}" for key in call.detail.get("keys", ())]


def _only_reads(call: Call) -> bool:
    return call.op.startswith(("read:", "store.get", "store.wait"))


def _overlap(one: Call, other: Call) -> bool:
    return any(is_within(a, b) or is_within(b, a) for a in _names(one) for b in _names(other))


def _may_touch(due: Arrival, call: Call) -> bool:
    glob, path = path_of(literal(due.at)), path_of(call.op)
    if not (glob and path) or (due.at.startswith("read:") and _only_reads(call)):
        return False
    return covers(f"read:{os.path.basename(glob)}", f"read:{os.path.basename(path)}")
