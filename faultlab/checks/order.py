"""The order in which operations reached the backend, which is how it pairs them up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import inf

from faultlab.history.model import Call, Group, Launch, Process, Wait
from faultlab.protocol.points import COLLECTIVES, POINT_TO_POINT
from faultlab.scenario import Fault

_Channel = tuple[Group, Process, str, int | None, int]  # group, caller, op, peer, tag


class Order:
    """A call is an arrival, recorded before a fault can hold it back or keep it from being issued."""

    def __init__(self, launch: Launch, faults: Sequence[Fault]) -> None:
        self._held = _held_back(launch, faults)
        self.collectives: dict[Group, dict[Process, list[Call]]] = defaultdict(lambda: defaultdict(list))
        self.omitted: dict[Group, list[Call]] = defaultdict(list)
        self._channels: dict[_Channel, list[Call]] = defaultdict(list)
        self._positions: dict[Call, int] = {}
        self._indices = {
            (group, member.process): index
            for group in launch.groups
            for index, member in group.members.items()
        }
        for call in sorted(launch.calls, key=self.issued) if self._held else launch.calls:
            if call.group:
                self._add(call, call.group)

    def _add(self, call: Call, group: Group) -> None:
        if call.left_out or self._held.get(call) == inf:
            if call.op in COLLECTIVES:
                self.omitted[group].append(call)
            return
        if call.op in COLLECTIVES:
            line = self.collectives[group][call.process]
        elif call.op in POINT_TO_POINT:
            line = self._channels[group, call.process, call.op, call.detail.get("peer"), _tag(call)]
        else:
            return
        self._positions[call] = len(line)
        line.append(call)

    def issued(self, call: Call) -> float:
        """When the call reached the backend; infinity if it never did."""
        return inf if call.left_out else self._held.get(call, call.t)

    def index(self, call: Call) -> int | None:
        """The caller's rank within the call's group."""
        return self._indices.get((call.group, call.process)) if call.group else None

    def counterpart(self, call: Call, peer: Process, t: float = inf) -> Call | None:
        """The peer's half of an operation, if it was issued by `t`."""
        if call.group is None or call not in self._positions:
            return None
        position = self._positions[call]
        if call.op in COLLECTIVES:
            line = self.collectives[call.group].get(peer, [])
        else:
            other = "recv" if call.op == "send" else "send"
            line = self._channels.get((call.group, peer, other, self.index(call), _tag(call)), [])
            if call.op == "recv" and call.detail.get("peer") is None:
                position = 0  # which sender fed which earlier recv is not recorded
            elif position >= len(line) and call.op == "send":
                line, position = self._channels.get((call.group, peer, other, None, _tag(call)), []), 0
        return line[position] if position < len(line) and self.issued(line[position]) <= t else None

    def peers(self, call: Call) -> list[Process]:
        """The members that an operation may have to wait for."""
        if call.group is None:
            return []
        members, only = call.group.members, call.detail.get("peer")
        if call.op in ("gather", "scatter") and call.detail.get("root") != self.index(call):
            only = call.detail.get("root")
        if only is not None:
            return [members[only].process] if only in members else []
        return [member.process for member in members.values() if member.process is not call.process]


def failed_wait(call: Call) -> Wait | None:
    return next((wait for wait in call.waits if wait.ended in ("raised", "aborted")), None)


def completed(call: Call) -> bool:
    return any(wait.ended == "completed" for wait in call.waits)


def _tag(call: Call) -> int:
    return int(call.detail.get("tag") or 0)


def _held_back(launch: Launch, faults: Sequence[Fault]) -> dict[Call, float]:
    held: dict[Call, float] = {}
    for firing in launch.firings:
        call, fault = firing.call, faults[firing.index]
        if call is None or fault.when != "before" or fault.later or call.process not in firing.targets:
            continue
        if fault.do in ("delay", "freeze"):
            held[call] = max(held.get(call, 0.0), inf if firing.until is None else firing.until)
        elif fault.do == "raise" or (fault.makes_victim and not call.waits and call.done is None):
            held[call] = inf
    return held
