"""Applies the rules of network faults to the connections, and reports each link's state to the harness."""

from __future__ import annotations

import functools
import math
import select
import socket
import time
from collections.abc import Callable, Iterable

from faultlab.harness.relay.rules import Effect, End, Path, Peer, Rule
from faultlab.harness.relay.streams import Buffers, Connection, Stream

_CHANGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_LONGEST_WAIT_S = 3600.0


class Poller:
    """Waits for sockets with an edge-triggered epoll, so a socket that a fault holds back costs nothing."""

    def __init__(self, *plain_fds: int) -> None:
        """`plain_fds` have no callback. `wait` only returns them among the ready descriptors."""
        self._epoll = select.epoll()
        self._plain_fds = plain_fds
        for fd in plain_fds:
            self._epoll.register(fd, select.EPOLLIN)
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, watched: socket.socket, on_change: Callable[[], object]) -> None:
        """Call `on_change` whenever a socket changes. Watching the socket again replaces the callback."""
        self._callbacks[watched.fileno()] = on_change
        try:
            self._epoll.register(watched, _CHANGES)
        except FileExistsError:
            self._epoll.modify(watched, _CHANGES)

    def wait(self, wait_s: float) -> list[int]:
        if 0 < wait_s < math.inf:  # epoll's own timeout is too coarse: it counts in milliseconds.
            select.select([self._epoll], [], [], min(wait_s, _LONGEST_WAIT_S))
        ready = [fd for fd, _ in self._epoll.poll(None if wait_s == math.inf else 0)]
        for callback in [self._callbacks[fd] for fd in ready if fd not in self._plain_fds]:
            callback()
        return ready


class Router:
    def __init__(self, poller: Poller, tell: Callable[..., None]) -> None:
        self.rules: dict[int, Rule] = {}
        self._poller, self._tell = poller, tell
        self._buffers = Buffers()
        self._connections: set[Connection] = set()
        self._wake_s: dict[Connection, float] = {}  # When each connection with data is next due.
        self._counting: list[Rule] = []
        self._reported: dict[Path, tuple[str, int]] = {}  # The last report on each path that is not open.
        self._met: set[tuple[int, int, Peer]] = set()
        # A reset that fires before there is a link hits the first one to each peer. The flag is true for
        # links to a store, and the set holds the peers that have been hit.
        self._early: dict[tuple[Rule, bool], set[End]] = {}

    def connect(self, path: Path, connector: socket.socket, listener: socket.socket, greeting: bytes) -> None:
        """Begin to relay between two sockets.

        `greeting` has already been read from `connector`. If `listener` is not connected, the effect is that
        of a refused connection.
        """
        connection, now_s = Connection(path, connector, listener, self._buffers), time.monotonic()
        self._connections.add(connection)
        for stream in connection.streams:
            self._poller.watch(stream.source, functools.partial(self._on_change, connection, stream))
            stream.effect = self.effect_on(stream.path)
        if greeting:
            connection.streams[0].put(greeting, now_s)
        connection.pump(now_s)
        self._wake(connection)
        for (rule, is_store), hit in self._early.items():
            if path.is_store == is_store and (far := rule.far_end(path)) and far not in hit:
                hit.add(far)
                self._reset(rule, [connection])

    def effect_on(self, path: Path) -> Effect:
        """Return the effect of the rules on a path that is in use, and report it to the harness."""
        effect = Effect(path, list(self.rules.values()))
        for rule in effect.rules:
            self._note_met(rule, path)
        self._report(path, effect.state)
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
            hit = [conn for conn in self._connections if rule.far_end(conn.streams[0].path)]
            self._reset(rule, hit)
            for is_store in {False, True} - {conn.streams[0].path.is_store for conn in hit}:
                self._early[rule, is_store] = set()
        self._apply_rules()

    def remove(self, rule: Rule) -> None:
        del self.rules[rule.id]
        self._apply_rules()
        for path, (state, _) in list(self._reported.items()):  # Some have no connection any more.
            if state != "reset":
                self._report(path, Effect(path, list(self.rules.values())).state)

    def pump(self) -> float:
        """Give one turn to each connection that is due, and return when the next one is due."""
        now_s = time.monotonic()
        for connection in [conn for conn, wake_s in self._wake_s.items() if wake_s <= now_s]:
            wake_s = math.inf if connection.is_closed else connection.pump(now_s)
            if wake_s <= now_s or wake_s == math.inf:
                del self._wake_s[connection]  # It goes to the back, so connections share a rate fairly.
            if wake_s < math.inf:
                self._wake_s[connection] = wake_s
            if connection.is_closed:
                self._connections.discard(connection)
        for rule in [rule for rule in self._counting if rule.budget == 0]:
            self._counting.remove(rule)
            self._tell("spent", rule=rule.id)
        return min(self._wake_s.values(), default=math.inf)

    def idle_s(self) -> float:
        """Return for how long nothing has been delivered, and nothing has been waiting for its time."""
        return 0.0 if self._wake_s else time.monotonic() - self._buffers.moved_s

    def _on_change(self, connection: Connection, reader: Stream) -> None:
        reader.may_read = True
        self._wake(connection)

    def _wake(self, connection: Connection) -> None:
        self._wake_s[connection] = 0.0

    def _apply_rules(self) -> None:
        for connection in self._connections:
            if not connection.is_closed:
                for stream in connection.streams:
                    stream.effect = self.effect_on(stream.path)
            self._wake(connection)

    def _reset(self, rule: Rule, connections: Iterable[Connection]) -> None:
        for connection in connections:
            connection.close(reset=True)
            for stream in connection.streams:
                self._note_met(rule, stream.path)
                self._report(stream.path, ("reset", rule.fault))

    def _note_met(self, rule: Rule, path: Path) -> None:
        far = rule.far_end(path)
        if far and (rule.fault, rule.pid, far.name) not in self._met:
            self._met.add((rule.fault, rule.pid, far.name))
            self._tell("met", fault=rule.fault, pid=rule.pid, peer=far.name)

    def _report(self, path: Path, state: tuple[str, int] | None) -> None:
        """Tell the harness if the state of a path has changed."""
        before = self._reported.pop(path, None)
        changes = [("open", before[1])] if before and before != state else []
        if state:
            self._reported[path] = state
            if state != before:
                changes.append(state)
        for word, fault in changes:
            ends = {"source": path.source.pid, "target": path.target.pid, "store": path.is_store}
            self._tell("link", t=time.monotonic(), state=word, fault=fault, **ends)
