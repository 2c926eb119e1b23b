"""The ports on which the relay accepts connections.

Each listener stands in for one listening socket of the run, which belongs to a member of a gloo group or to a
store. The relay forwards only to sockets that the run's own processes hold, and checks that again before
every connection, because a port that has been closed may belong to anybody.
"""

from __future__ import annotations

import contextlib
import ipaddress
import math
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from faultlab.harness.relay.router import Poller, Router
from faultlab.harness.relay.rules import NOBODY, STORE, End, Path
from faultlab.harness.relay.streams import abort
from faultlab.system import linux, sockets

_GREETING = struct.Struct("n")  # The connecting side first sends the number of its gloo pair.
_FARTHEST = 2000  # A replacement port is sought this far from the real one, in gloo's order.
_LOWEST_PORT = 1024
_STORE_POLL_S = 0.02  # Nothing announces that a port has begun to accept, so it is polled.


class CannotRelay(Exception):
    """The relay cannot intercept the traffic between two processes. The message says why."""


class ForeignServer(CannotRelay):
    """The port belongs to a process that is not the run's."""


@dataclass(eq=False)
class Listener:
    host: str
    port: int  # The real port. The relay listens on `own_port`.
    requester: End  # The member that listens on the real port, or the store's client.
    server: Server | None = None
    sock: socket.socket = field(init=False)
    own_port: int = 0

    def __post_init__(self) -> None:
        if not ipaddress.ip_address(self.host).is_loopback:
            raise CannotRelay(f"{self.host} is not a loopback address")
        self.sock = self.new_socket()

    @property
    def has_server(self) -> bool:
        return self.server is not None and self.server.listens

    def new_socket(self) -> socket.socket:
        sock = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit this.
        sock.setblocking(False)
        return sock

    def bind(self, port: int) -> None:
        self.sock.bind((self.host, port))
        self.own_port = self.sock.getsockname()[1]

    def arrivals(self) -> Iterator[socket.socket]:
        with contextlib.suppress(BlockingIOError):
            while self.sock.fileno() >= 0:
                arrival = self.sock.accept()[0]
                arrival.setblocking(False)
                yield arrival

    def dial(self) -> socket.socket:
        """Return a socket that connects to the real port. It stays unconnected if the server has gone."""
        onward = self.new_socket()
        if self.has_server:
            onward.connect_ex((self.host, self.port))
        return onward


class Listeners:
    def __init__(self, router: Router, poller: Poller, tell: Callable[..., None], keeper: int) -> None:
        self._router, self._poller, self._tell, self._keeper = router, poller, tell, keeper
        self._open: set[Listener] = set()
        self._groups: dict[str, dict[int, Listener]] = {}  # The newest member with each index.
        self._waiting: list[Listener] = []  # These wait for their store to listen, or a partition to heal.
        self._retry_s = 0.0

    def to_member(self, listener: Listener, group: str, index: int, pairs: list[int]) -> None:
        """Open the port that a member of a gloo group publishes in place of its own."""
        self._close_stale()
        members = self._groups.setdefault(group, {})
        members[index] = listener  # Even if it gets no port, it may dial the others.
        self._find_server(listener)
        if listener.server is None:
            raise CannotRelay(f"its listener on port {listener.port} could not be found")
        _bind_in_order(listener, [other for other in members.values() if other in self._open])

        def on_arrival(connector: socket.socket) -> None:
            self._poller.watch(connector, lambda: self._greet(listener, connector, members, pairs))

        self._listen(listener, on_arrival)

    def to_store(self, listener: Listener) -> None:
        """Open a port for a store's client. It refuses connections while the store is unreachable."""
        self._close_stale()
        self._find_server(listener)
        listener.bind(0)
        self._try_store(listener)

    def retry(self) -> float:
        """Retry the listeners that are waiting, and return when to do so again."""
        if self._waiting and time.monotonic() >= self._retry_s:
            waiting, self._waiting = self._waiting, []
            for listener in waiting:
                self._retry(listener)
            self._retry_s = time.monotonic() + _STORE_POLL_S
        return self._retry_s if self._waiting else math.inf

    def _retry(self, listener: Listener) -> None:
        if not linux.is_running(listener.requester.pid):
            listener.sock.close()
            return
        try:
            self._find_server(listener)
        except CannotRelay as error:
            self._tell("missed", pid=listener.requester.pid, store=True, why=str(error))
        else:
            self._try_store(listener)

    def _try_store(self, listener: Listener) -> None:
        if listener.server:
            path = Path(listener.requester, End(listener.server.pid, STORE))
            effects = [self._router.effect_on(path), self._router.effect_on(path.back)]
            if not any(effect.holds for effect in effects):
                self._listen(
                    listener, lambda client: self._router.connect(path, client, listener.dial(), b"")
                )
                return
        self._waiting.append(listener)

    def _find_server(self, listener: Listener) -> None:
        if not listener.has_server:
            listener.server = server_at(listener.host, listener.port, self._keeper, listener.requester.pid)

    def _listen(self, listener: Listener, on_arrival: Callable[[socket.socket], None]) -> None:
        def accept() -> None:
            for arrival in listener.arrivals():
                on_arrival(arrival)

        listener.sock.listen(socket.SOMAXCONN)
        self._open.add(listener)
        self._poller.watch(listener.sock, accept)

    def _greet(
        self, listener: Listener, connector: socket.socket, members: dict[int, Listener], pairs: list[int]
    ) -> None:
        """Read gloo's greeting to find out which member has connected, and then relay the connection."""
        try:
            greeting = connector.recv(_GREETING.size)
        except BlockingIOError:
            return
        except OSError:
            greeting = b""
        if len(greeting) < _GREETING.size:  # gloo writes the greeting in one piece.
            abort(connector)
            return
        (pair,) = _GREETING.unpack(greeting)
        member = members.get(pairs.index(pair) if pair in pairs else pair)
        if member is None:
            self._tell(
                "missed", pid=listener.requester.pid, store=False, why="an unknown process connected to it"
            )
        path = Path(member.requester if member else End(NOBODY, None), listener.requester)
        self._router.connect(path, connector, listener.dial(), greeting)

    def _close_stale(self) -> None:
        """Close listeners whose server has gone, so that their address is refused as without a relay."""
        for listener in list(self._open):
            if not listener.has_server:
                self._open.remove(listener)
                listener.sock.close()


def _bind_in_order(listener: Listener, others: list[Listener]) -> None:
    """Bind a listener to a port that keeps gloo's order of the members.

    Of two members, the one whose own address is higher than the other's published address dials. Exactly one
    of them must dial, so the published port has to sort among the others as the real port does. gloo compares
    ports in network byte order.
    """
    place = socket.htons(listener.port)
    rivals = [other for other in others if other.host == listener.host and other.port != listener.port]
    for key in (place + sign * step for step in range(1, _FARTHEST) for sign in (1, -1)):
        if not 0 < key < 1 << 16 or socket.ntohs(key) < _LOWEST_PORT:
            continue
        if all(
            (place > socket.htons(rival.own_port)) != (socket.htons(rival.port) > key) for rival in rivals
        ):
            with contextlib.suppress(OSError):
                listener.bind(socket.ntohs(key))
                return
    raise CannotRelay(f"no port that could replace {listener.port} was free")


class Server(NamedTuple):
    """A listening socket of one of the run's processes."""

    pid: int
    link: str  # The path of the descriptor in /proc.
    socket: str  # The target of that link.

    @property
    def listens(self) -> bool:
        """Whether the process still holds the socket."""
        try:
            return os.readlink(self.link) == self.socket
        except OSError:
            return False


def server_at(host: str, port: int, keeper: int, likeliest: int) -> Server | None:
    """Return the run's server at an address, or None if nobody listens there.

    The process `likeliest` is searched first, and then all below the keeper.
    """
    name = next(_listening(host, port), None)
    if name is None:
        return None
    for pid in _candidates(keeper, likeliest):
        for link, target in linux.open_files(pid):
            if target == name:
                return Server(pid, link, name)
    if name in _listening(host, port):
        raise ForeignServer(f"port {port} belongs to a process outside the run")
    return None


def _candidates(keeper: int, likeliest: int) -> Iterator[int]:
    yield likeliest
    yield from linux.descendants(keeper)


def _listening(host: str, port: int) -> Iterator[str]:
    return (f"socket:[{inode}]" for inode in sockets.receivers("tcp", ipaddress.ip_address(host), port))
