"""Describes network faults to the relay: which traffic each covers, and what they do together."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

STORE = "store"
NOBODY = 0  # This is the pid of an end that could not be identified.

_SLACK_S = 0.002  # A throttle may run this far ahead, so that a small message need not wait for a timer.
_QUANTUM_S = 0.004  # A throttle sends this much time's worth at once, so that it need not wake for each byte.
_CATCH_UP_S = 0.1  # A throttle makes up for this much time in which the relay or the receiver did not run.

Peer = int | str | None  # A rank's number, STORE, or None for a process that is not a rank.


class End(NamedTuple):
    pid: int
    name: Peer


class Path(NamedTuple):
    """One direction between two processes, however many connections they have."""

    source: End
    target: End

    @property
    def is_store(self) -> bool:
        return STORE in (self.source.name, self.target.name)

    @property
    def back(self) -> Path:
        return Path(self.target, self.source)


class Pace:
    """The token bucket of one throttle on one path."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._paid_until_s = 0.0

    def resume(self, now_s: float) -> None:
        """Skip the time for which the path was idle, so that it adds nothing to the allowance."""
        self._paid_until_s = max(self._paid_until_s, now_s)

    def ready_s(self, size: int) -> float:
        """Return the time at which it is worth sending some of `size` bytes."""
        return self._paid_until_s + min(size, max(1.0, self.rate * _QUANTUM_S)) / self.rate - _SLACK_S

    def allowance(self, now_s: float) -> int:
        self.resume(now_s - _CATCH_UP_S)
        return max(1, int((now_s + _SLACK_S - self._paid_until_s) * self.rate))

    def pay(self, size: int) -> None:
        self._paid_until_s += size / self.rate


@dataclass(eq=False)
class Rule:
    """One firing of a network fault."""

    id: int
    fault: int
    state: str  # The state that it puts its links in.
    pid: int
    peers: list[int | str] | None
    direction: str
    by_s: float
    jitter_s: float
    rate: float
    budget: int | None  # The bytes still to let through. At 0, traffic waits until the rule has begun.
    seed: str
    begun: bool = False
    _paces: dict[Path, Pace] = field(default_factory=dict)
    _randoms: dict[Path, random.Random] = field(default_factory=dict)

    def far_end(self, path: Path) -> End | None:
        """Return the peer at the other end of a path, or None if the rule does not cover that path."""
        for (near, far), direction in ((path, "out"), (path.back, "in")):
            is_ours = near.pid == self.pid and near.name != STORE and far.pid not in (self.pid, NOBODY)
            is_named = far.name != STORE if self.peers is None else far.name in self.peers
            if is_ours and is_named and self.direction in ("both", direction):
                return far
        return None

    def pace(self, path: Path) -> Pace:
        return self._paces.setdefault(path, Pace(self.rate))

    def delay_s(self, path: Path) -> float:
        if path not in self._randoms:
            self._randoms[path] = random.Random(f"{self.seed} {path.source.name} {path.target.name}")
        return max(0.0, self.by_s + self._randoms[path].uniform(-self.jitter_s, self.jitter_s))


class Effect:
    """The combined effect of all rules on one path."""

    def __init__(self, path: Path, rules: list[Rule]) -> None:
        self._path = path
        self.rules = [rule for rule in rules if rule.far_end(path)]
        self.counting = [rule for rule in self.rules if not rule.begun]
        # A fault counts once, even if it fired repeatedly or at both ends of the path.
        begun = {rule.fault: rule for rule in reversed(self.rules) if rule.begun}.values()
        self._partitions = [rule for rule in begun if rule.state == "partitioned"]
        self._latencies = [rule for rule in begun if rule.state == "slow" and not rule.rate]
        self._throttles = [rule for rule in begun if rule.rate]
        self.paces = [rule.pace(path) for rule in self._throttles]

    @property
    def holds(self) -> bool:
        """Whether no traffic may pass for now."""
        return bool(self._partitions) or any(rule.budget == 0 for rule in self.counting)

    @property
    def state(self) -> tuple[str, int] | None:
        """The state of the link as the history names it, and the fault that caused it."""
        if self._partitions:
            return "partitioned", self._partitions[0].fault
        slowing = self._latencies + self._throttles
        return ("slow", slowing[0].fault) if slowing else None

    @property
    def in_flight_bytes(self) -> float:
        """How many bytes must be under way so that the latency does not limit the throughput."""
        longest_s = sum(rule.by_s + rule.jitter_s for rule in self._latencies)
        return longest_s and longest_s * min((pace.rate for pace in self.paces), default=math.inf)

    def delay_s(self) -> float:
        return sum(rule.delay_s(self._path) for rule in self._latencies)
