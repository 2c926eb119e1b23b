"""The relay's listeners. Each forwards to one listening socket of the run, and knows who connects.

Who listens on a port. The relay forwards to the run's own processes and to nobody else.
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

_GREETING = struct.Struct("n")  # the connecting side first sends the number of its gloo pair
_FARTHEST = 2000  # of the ports tried, in gloo's order
_LOWEST_PORT = 1024
_STORE_POLL_S = 0.02  # nothing announces that a port has begun to accept


class CannotRelay(Exception):
    """Says why the relay cannot intercept the traffic between two processes."""


@dataclass(eq=False)
class Listener:
    host: str
    port: int  # the real one
    requester: End  # the member that listens there, or the store's client
    server: Server | None = None
    sock: socket.socket = field(init=False)
    own_port: int = 0

    def __post_init__(self) -> None:
        if not ipaddress.ip_address(self.host).is_loopback:
            raise CannotRelay(f"{self.host} is not a loopback address")
        self.sock = self.new_socket()

    def new_socket(self) -> socket.socket:
        made = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        made.setblocking(False)
        return made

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
        onward = self.new_socket()
        if self.server and self.server.listens:
            onward.connect_ex((self.host, self.port))
        return onward


class Listeners:
    def __init__(self, router: Router, poller: Poller, tell: Callable[..., None], keeper: int) -> None:
        self._router, self._poller, self._tell, self._keeper = router, poller, tell, keeper
        self._open: set[Listener] = set()
        self._groups: dict[str, dict[int, Listener]] = {}  # the latest member to publish, by its index
        self._waiting: list[Listener] = []  # for their store to listen, or for a partition to heal
        self._retry_s = 0.0

    def to_member(self, listener: Listener, group: str, index: int, pairs: list[int]) -> None:
        """Opens the port that a member of a gloo group publishes in place of its own."""
        self._close_stale()
        members = self._groups.setdefault(group, {})
        members[index] = listener  # even if it gets no port, it may dial the others
        self._find_server(listener)
        if listener.server is None:
            raise CannotRelay(f"its listener on port {listener.port} could not be found")
        _bind_in_order(listener, [other for other in members.values() if other in self._open])

        def on_arrival(connector: socket.socket) -> None:
            self._poller.watch(connector, lambda: self._greet(listener, connector, members, pairs))

        self._listen(listener, on_arrival)

    def to_store(self, listener: Listener) -> None:
        """The port refuses connections for as long as the store could not be reached."""
        self._close_stale()
        self._find_server(listener)
        listener.bind(0)
        self._try_store(listener)

    def retry(self) -> float:
        """Retries the listeners that wait, and says when to do so again."""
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
        except CannotRelay as trouble:
            self._tell("missed", pid=listener.requester.pid, store=True, why=str(trouble))
        else:
            self._try_store(listener)

    def _try_store(self, listener: Listener) -> None:
        if listener.server:
            path = Path(listener.requester, End(listener.server.pid, STORE))
            effects = [self._router.effect_on(each) for each in (path, path.back)]
            if not any(effect.holds for effect in effects):
                self._listen(
                    listener, lambda client: self._router.connect(path, client, listener.dial(), b"")
                )
                return
        self._waiting.append(listener)

    def _find_server(self, listener: Listener) -> None:
        try:
            if not (listener.server and listener.server.listens):
                listener.server = server_at(
                    listener.host, listener.port, self._keeper, listener.requester.pid
                )
        except ForeignServer:
            raise CannotRelay(f"port {listener.port} belongs to a process outside the run") from None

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
        try:
            said = connector.recv(_GREETING.size)
        except BlockingIOError:
            return
        except OSError:
            said = b""
        if len(said) < _GREETING.size:  # gloo writes it in one piece
            abort(connector)
            return
        (pair,) = _GREETING.unpack(said)
        member = members.get(pairs.index(pair) if pair in pairs else pair)
        if member is None:
            self._tell(
                "missed", pid=listener.requester.pid, store=False, why="an unknown process connected to it"
            )
        path = Path(member.requester if member else End(NOBODY, None), listener.requester)
        self._router.connect(path, connector, listener.dial(), said)

    def _close_stale(self) -> None:
        """So that an address left in the store is refused, as it would be with no relay."""
        for listener in [
            listener for listener in self._open if not (listener.server and listener.server.listens)
        ]:
            self._open.remove(listener)
            listener.sock.close()


def _bind_in_order(listener: Listener, others: list[Listener]) -> None:
    """Of two members, the one whose own address is higher than the other's published one dials.

    Exactly one must, so the published port has to sort among the others as the real one does. Ports
    are compared without being converted from network byte order.
    """
    place = socket.htons(listener.port)
    rivals = [other for other in others if other.host == listener.host and other.port != listener.port]
    for key in (place + sign * step for step in range(1, _FARTHEST) for sign in (1, -1)):
        if not 0 < key < 1 << 16 or socket.ntohs(key) < _LOWEST_PORT:
            continue
        if all((place > socket.htons(o.own_port)) != (socket.htons(o.port) > key) for o in rivals):
            with contextlib.suppress(OSError):
                listener.bind(socket.ntohs(key))
                return
    raise CannotRelay(f"no port that could replace {listener.port} was free")


class ForeignServer(Exception):
    """The port belongs to a process that is not the run's."""


class Server(NamedTuple):
    pid: int
    link: str  # its descriptor under /proc
    socket: str  # what that points to

    @property
    def listens(self) -> bool:
        """Once it does not, the port may be anybody's."""
        try:
            return os.readlink(self.link) == self.socket
        except OSError:
            return False


def server_at(host: str, port: int, keeper: int, likeliest: int) -> Server | None:
    """None if nobody listens there."""
    name = next(_listening(host, port), None)
    if name is None:
        return None
    for pid in _candidates(keeper, likeliest):
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                if (server := Server(pid, f"/proc/{pid}/fd/{fd}", name)).listens:
                    return server
    if name in _listening(host, port):
        raise ForeignServer
    return None


def _candidates(keeper: int, likeliest: int) -> Iterator[int]:
    yield likeliest
    yield from linux.descendants(keeper)


def _listening(host: str, port: int) -> Iterator[str]:
    return (f"socket:[{inode}]" for inode in sockets.receivers("tcp", ipaddress.ip_address(host), port))
