"""The relay's epoll loop. It is edge-triggered, so a socket that a fault holds back costs nothing.

Applies the fault rules to the connections, and reports each link's state to the harness.
"""

from __future__ import annotations

import functools
import math
import select
import socket
import time
from collections.abc import Callable, Iterable

from faultlab.harness.relay.rules import Effect, End, Path, Peer, Rule
from faultlab.harness.relay.streams import Connection, Memory, Stream

_CHANGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_LONGEST_WAIT_S = 3600.0


class Poller:
    def __init__(self, *plain_fds: int) -> None:
        """`plain_fds` have no callback: `wait` returns them among the descriptors that are ready."""
        self._epoll = select.epoll()
        self._plain_fds = plain_fds
        for fd in plain_fds:
            self._epoll.register(fd, select.EPOLLIN)
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, watched: socket.socket, on_change: Callable[[], object]) -> None:
        """Until it is closed. Watching it again replaces the callback."""
        self._callbacks[watched.fileno()] = on_change
        try:
            self._epoll.register(watched, _CHANGES)
        except FileExistsError:
            self._epoll.modify(watched, _CHANGES)

    def wait(self, wait_s: float) -> list[int]:
        if 0 < wait_s < math.inf:  # epoll's own timeout counts in whole milliseconds
            select.select([self._epoll], [], [], min(wait_s, _LONGEST_WAIT_S))
        ready = [fd for fd, _ in self._epoll.poll(None if wait_s == math.inf else 0)]
        for callback in [self._callbacks[fd] for fd in ready if fd not in self._plain_fds]:
            callback()
        return ready


class Router:
    def __init__(self, poller: Poller, tell: Callable[..., None]) -> None:
        self.rules: dict[int, Rule] = {}
        self._poller, self._tell = poller, tell
        self._memory = Memory()
        self._connections: set[Connection] = set()
        self._wake_s: dict[Connection, float] = {}  # of those with something to deliver
        self._counting: list[Rule] = []
        self._shown: dict[Path, tuple[str, int]] = {}  # what the history says of the paths that are not open
        self._met: set[tuple[int, int, Peer]] = set()
        # Resets that came before any link to the store, or to a peer, and whom they have hit since.
        self._early: dict[tuple[Rule, bool], set[End]] = {}

    def connect(self, path: Path, connector: socket.socket, listener: socket.socket, said: bytes) -> None:
        """`said` was read from the connector already. An unconnected `listener` acts as a refusal."""
        connection, now_s = Connection(path, connector, listener, self._memory), time.monotonic()
        self._connections.add(connection)
        for stream in connection.streams:
            self._poller.watch(stream.source, functools.partial(self._on_change, connection, stream))
            stream.effect = self.effect_on(stream.path)
        if said:
            connection.streams[0].put(said, now_s)
        connection.pump(now_s)
        self._wake(connection)
        for (rule, is_store), hit in self._early.items():
            if path.is_store == is_store and (far := rule.far_end(path)) and far not in hit:
                hit.add(far)
                self._reset(rule, [connection])

    def effect_on(self, path: Path) -> Effect:
        """Of a path that is in use."""
        effect = Effect(path, list(self.rules.values()))
        for rule in effect.rules:
            self._note_met(rule, path)
        self._show(path, effect.state)
        return effect

    def add(self, rule: Rule) -> None:
        self.rules[rule.id] = rule
        if rule.budget is None:
            self.begin(rule)
        else:
            self._counting.append(rule)
            self._apply_rules()

    def begin(self, rule: Rule) -> None:
        rule.begun = True
        if rule.state == "reset":
            del self.rules[rule.id]
            hit = [c for c in self._connections if rule.far_end(c.streams[0].path)]
            self._reset(rule, hit)
            for is_store in {False, True} - {c.streams[0].path.is_store for c in hit}:
                self._early[rule, is_store] = set()
        self._apply_rules()

    def remove(self, rule: Rule) -> None:
        del self.rules[rule.id]
        self._apply_rules()
        for path, (state, _) in list(self._shown.items()):  # those whose connections have closed since
            if state != "reset":
                self._show(path, Effect(path, list(self.rules.values())).state)

    def pump(self) -> float:
        """Gives each connection that is due one turn, and says when the next is."""
        now_s = time.monotonic()
        for connection in [c for c, wake_s in self._wake_s.items() if wake_s <= now_s]:
            wake_s = math.inf if connection.is_closed else connection.pump(now_s)
            if wake_s <= now_s or wake_s == math.inf:
                del self._wake_s[connection]  # so that one that was served goes last, where a rate is shared
            if wake_s < math.inf:
                self._wake_s[connection] = wake_s
            if connection.is_closed:
                self._connections.discard(connection)
        for rule in [rule for rule in self._counting if rule.budget == 0]:
            self._counting.remove(rule)
            self._tell("spent", rule=rule.id)
        return min(self._wake_s.values(), default=math.inf)

    def idle_s(self) -> float:
        """For how long nothing has been delivered, or waited for its time to be."""
        return 0.0 if self._wake_s else time.monotonic() - self._memory.moved_s

    def _on_change(self, connection: Connection, reader: Stream) -> None:
        reader.may_read = True
        self._wake(connection)

    def _wake(self, connection: Connection) -> None:
        self._wake_s[connection] = 0.0

    def _apply_rules(self) -> None:
        for connection in self._connections:
            for stream in () if connection.is_closed else connection.streams:
                stream.effect = self.effect_on(stream.path)
            self._wake(connection)

    def _reset(self, rule: Rule, connections: Iterable[Connection]) -> None:
        for connection in connections:
            connection.close(reset=True)
            for stream in connection.streams:
                self._note_met(rule, stream.path)
                self._show(stream.path, ("reset", rule.fault))

    def _note_met(self, rule: Rule, path: Path) -> None:
        far = rule.far_end(path)
        if far and (rule.fault, rule.pid, far.name) not in self._met:
            self._met.add((rule.fault, rule.pid, far.name))
            self._tell("met", fault=rule.fault, pid=rule.pid, peer=far.name)

    def _show(self, path: Path, state: tuple[str, int] | None) -> None:
        before = self._shown.pop(path, None)
        changes = [("open", before[1])] if before and before != state else []
        if state:
            self._shown[path] = state
            if state != before:
                changes.append(state)
        for word, fault in changes:
            ends = {"source": path.source.pid, "target": path.target.pid, "store": path.is_store}
            self._tell("link", t=time.monotonic(), state=word, fault=fault, **ends)
