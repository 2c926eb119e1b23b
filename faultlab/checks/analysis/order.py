"""Pairs each operation with its counterparts on the other ranks.

A backend matches operations by the order in which each member of a group issued them. `Order` rebuilds that
order from the history. It leaves out the calls that never reached the backend, because a fault replaced them
or because their arguments were refused.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from math import inf
from operator import attrgetter

from faultlab.c10d.errors import is_refusal_at_issue
from faultlab.history.model import Call, Group, Launch, Process, Wait
from faultlab.protocol.points import COLLECTIVES, POINT_TO_POINT

Lane = tuple[Group, str | None]  # a group and one of its backends, each of which numbers its own operations
_Channel = tuple[Lane, Process, str, int | None, int]  # lane, caller, op, peer, tag


class Order:
    """A collective has a position in its group; a send or recv has one among those with its peer and tag."""

    def __init__(self, launch: Launch) -> None:
        self.collectives: dict[Lane, dict[Process, list[Call]]] = defaultdict(lambda: defaultdict(list))
        self.omitted: dict[Group, list[Call]] = defaultdict(list)
        self._channels: dict[_Channel, list[Call]] = defaultdict(list)
        self._indices = {
            (group, member.process): index
            for group in launch.groups
            for index, member in group.members.items()
        }
        for call in launch.calls:
            if group := call.group:
                self._add(call, group)

    def _add(self, call: Call, group: Group) -> None:
        if call.left_out:
            if call.op in COLLECTIVES:
                self.omitted[group].append(call)
            return
        if call.waits and is_refusal_at_issue(call.waits[0].error or ""):
            return
        if call.op in COLLECTIVES:
            self.collectives[_lane(call, group)][call.process].append(call)
        elif call.op in POINT_TO_POINT:
            self._channels[_channel(call, group)].append(call)

    def _position(self, call: Call, group: Group) -> int | None:
        """Find a call's position by its time. A table of positions would take a fifth of a run's memory."""
        if call.op in COLLECTIVES:
            issued = self.collectives.get(_lane(call, group), {}).get(call.process, [])
        else:
            issued = self._channels.get(_channel(call, group), [])
        position = bisect_left(issued, call.t, key=attrgetter("t"))
        while position < len(issued) and issued[position].t == call.t:
            if issued[position] is call:
                return position
            position += 1
        return None

    def index(self, call: Call) -> int | None:
        """Return the caller's rank within the call's group."""
        return self._indices.get((call.group, call.process)) if call.group else None

    def counterpart(self, call: Call, peer: Process, t: float = inf) -> Call | None:
        """Return the peer's matching call, if the peer had issued it by time `t`."""
        if call.group is None or (position := self._position(call, call.group)) is None:
            return None
        lane = _lane(call, call.group)
        if call.op in COLLECTIVES:
            issued = self.collectives[lane].get(peer, [])
        else:
            other = "recv" if call.op == "send" else "send"
            issued = self._channels.get((lane, peer, other, self.index(call), _tag(call)), [])
            if call.op == "recv" and call.detail.get("peer") is None:
                position = 0  # The history does not say which sender fed each earlier recv.
            elif position >= len(issued) and call.op == "send":
                issued, position = self._channels.get((lane, peer, other, None, _tag(call)), []), 0
        return issued[position] if position < len(issued) and issued[position].t <= t else None

    def counterparts(self, call: Call, t: float = inf) -> list[Call]:
        """Return the matching calls that the peers had issued by time `t`."""
        return [other for peer in self.peers(call) if (other := self.counterpart(call, peer, t))]

    def peers(self, call: Call) -> list[Process]:
        """Return the members that an operation may have to wait for."""
        if call.group is None:
            return []
        members, only_peer = call.group.members, call.detail.get("peer")
        if call.op in ("gather", "scatter") and call.detail.get("root") != self.index(call):
            only_peer = call.detail.get("root")
        if only_peer is not None:
            return [members[only_peer].process] if only_peer in members else []
        return [member.process for member in members.values() if member.process is not call.process]


def failed_wait(call: Call) -> Wait | None:
    return next((wait for wait in call.waits if wait.ended in ("raised", "aborted")), None)


def completed(call: Call) -> bool:
    return any(wait.ended == "completed" for wait in call.waits)


def _lane(call: Call, group: Group) -> Lane:
    return group, call.detail.get("backend")


def _channel(call: Call, group: Group) -> _Channel:
    return _lane(call, group), call.process, call.op, call.detail.get("peer"), _tag(call)


def _tag(call: Call) -> int:
    """Return the tag by which a send or recv is matched. NCCL ignores tags."""
    return 0 if call.backend.is_queued else int(call.detail.get("tag") or 0)
