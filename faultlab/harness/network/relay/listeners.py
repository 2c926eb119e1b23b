"""The relay's listeners. Each stands for one listener of the run's, and knows who comes in by it."""

from __future__ import annotations

import contextlib
import ipaddress
import math
import socket
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from faultlab.harness.network.relay.connection import abort
from faultlab.harness.network.relay.poller import Poller
from faultlab.harness.network.relay.router import Board
from faultlab.harness.network.relay.rules import NOBODY, STORE, End, Path
from faultlab.harness.network.relay.servers import Server, Stranger, server_at
from faultlab.system import linux

_GREETING = struct.Struct("n")  # gloo's dialler first says which of the listener's pairs it is
_FARTHEST = 2000  # of the ports tried, in gloo's order
_LOWEST_PORT = 1024
_STORE_POLL_S = 0.02  # nothing announces that a port has begun to accept


class NoDoor(Exception):
    """Says why the relay cannot get between two processes."""


@dataclass(eq=False)
class Door:
    host: str
    port: int  # the real one
    asker: End  # the member that listens there, or the store's client
    server: Server | None = None
    listener: socket.socket = field(init=False)
    own_port: int = 0

    def __post_init__(self) -> None:
        if not ipaddress.ip_address(self.host).is_loopback:
            raise NoDoor(f"{self.host} is not a loopback address")
        self.listener = self.new_socket()

    def new_socket(self) -> socket.socket:
        made = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        made.setblocking(False)
        return made

    def bind(self, port: int) -> None:
        self.listener.bind((self.host, port))
        self.own_port = self.listener.getsockname()[1]

    def arrivals(self) -> Iterator[socket.socket]:
        with contextlib.suppress(BlockingIOError):
            while self.listener.fileno() >= 0:
                arrival = self.listener.accept()[0]
                arrival.setblocking(False)
                yield arrival

    def dial(self) -> socket.socket:
        onward = self.new_socket()
        if self.server and self.server.listens:
            onward.connect_ex((self.host, self.port))
        return onward


class Doors:
    def __init__(self, board: Board, poller: Poller, tell: Callable[..., None], keeper: int) -> None:
        self._board, self._poller, self._tell, self._keeper = board, poller, tell, keeper
        self._open: set[Door] = set()
        self._groups: dict[str, dict[int, Door]] = {}  # the latest member to publish, by its index
        self._waiting: list[Door] = []  # for their store to listen, or for a partition to heal
        self._retry_s = 0.0

    def to_member(self, door: Door, group: str, index: int, pairs: list[int]) -> None:
        """Opens the port that a member of a gloo group publishes in place of its own."""
        self._close_stale()
        members = self._groups.setdefault(group, {})
        members[index] = door  # even if it gets no port, it may dial the others
        self._find_server(door)
        if door.server is None:
            raise NoDoor(f"its listener on port {door.port} could not be found")
        _bind_in_order(door, [other for other in members.values() if other in self._open])

        def on_arrival(dialler: socket.socket) -> None:
            self._poller.watch(dialler, lambda: self._greet(door, dialler, members, pairs))

        self._listen(door, on_arrival)

    def to_store(self, door: Door) -> None:
        """The port refuses connections for as long as the store could not be reached."""
        self._close_stale()
        self._find_server(door)
        door.bind(0)
        self._try_store(door)

    def retry(self) -> float:
        """Looks after the doors that wait, and says when to do so again."""
        if self._waiting and time.monotonic() >= self._retry_s:
            waiting, self._waiting = self._waiting, []
            for door in waiting:
                self._retry(door)
            self._retry_s = time.monotonic() + _STORE_POLL_S
        return self._retry_s if self._waiting else math.inf

    def _retry(self, door: Door) -> None:
        if not linux.is_running(door.asker.pid):
            door.listener.close()
            return
        try:
            self._find_server(door)
        except NoDoor as trouble:
            self._tell("missed", pid=door.asker.pid, store=True, why=str(trouble))
        else:
            self._try_store(door)

    def _try_store(self, door: Door) -> None:
        if door.server:
            path = Path(door.asker, End(door.server.pid, STORE))
            effects = [self._board.effect_on(each) for each in (path, path.back)]
            if not any(effect.holds for effect in effects):
                self._listen(door, lambda client: self._board.connect(path, client, door.dial(), b""))
                return
        self._waiting.append(door)

    def _find_server(self, door: Door) -> None:
        try:
            if not (door.server and door.server.listens):
                door.server = server_at(door.host, door.port, self._keeper, door.asker.pid)
        except Stranger:
            raise NoDoor(f"port {door.port} belongs to a process outside the run") from None

    def _listen(self, door: Door, on_arrival: Callable[[socket.socket], None]) -> None:
        def accept() -> None:
            for arrival in door.arrivals():
                on_arrival(arrival)

        door.listener.listen(socket.SOMAXCONN)
        self._open.add(door)
        self._poller.watch(door.listener, accept)

    def _greet(self, door: Door, dialler: socket.socket, members: dict[int, Door], pairs: list[int]) -> None:
        try:
            said = dialler.recv(_GREETING.size)
        except BlockingIOError:
            return
        except OSError:
            said = b""
        if len(said) < _GREETING.size:  # gloo writes it in one piece
            abort(dialler)
            return
        (pair,) = _GREETING.unpack(said)
        member = members.get(pairs.index(pair) if pair in pairs else pair)
        if member is None:
            self._tell("missed", pid=door.asker.pid, store=False, why="an unknown process connected to it")
        path = Path(member.asker if member else End(NOBODY, None), door.asker)
        self._board.connect(path, dialler, door.dial(), said)

    def _close_stale(self) -> None:
        """So that an address left in the store is refused, as it would be with no relay."""
        for door in [door for door in self._open if not (door.server and door.server.listens)]:
            self._open.remove(door)
            door.listener.close()


def _bind_in_order(door: Door, others: list[Door]) -> None:
    """Of two members, the one whose own address is higher than the other's published one dials.

    Exactly one must, so the published port has to sort among the others as the real one does. Ports
    are compared without being converted from network byte order.
    """
    place = socket.htons(door.port)
    rivals = [other for other in others if other.host == door.host and other.port != door.port]
    for key in (place + sign * step for step in range(1, _FARTHEST) for sign in (1, -1)):
        if not 0 < key < 1 << 16 or socket.ntohs(key) < _LOWEST_PORT:
            continue
        if all((place > socket.htons(o.own_port)) != (socket.htons(o.port) > key) for o in rivals):
            with contextlib.suppress(OSError):
                door.bind(socket.ntohs(key))
                return
    raise NoDoor(f"no port that could stand for {door.port} was free")
