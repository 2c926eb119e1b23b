"""Asks the kernel whether a run's sockets have data on its way, or a peer outside the run.

In either case a thread could be woken although every thread is blocked, so time must not jump. The answers
come from netlink's sock_diag. Unlike /proc/net, it gives byte counts and the peers of Unix sockets, and can
look up a single socket.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

# From linux/netlink.h, sock_diag.h, inet_diag.h, unix_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_REQUEST, _DUMP = 0x1, 0x300
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("=IHHII")
_INET_MESSAGE = struct.Struct("=BB2x2s2s16s16s28xI")
_INET_DIAG_INFO = 2
_TCP_INFO = struct.Struct("=24xI100xQ8xI52xQQ")
_UNIX_MESSAGE_BYTES, _UNIX_SHOW_PEER, _UNIX_DIAG_PEER, _UNIX_DIAG_SHUTDOWN = 16, 0x4, 2, 6
_SHUT_BOTH_WAYS = b"\x03"
_ESTABLISHED, _FIN_WAIT1, _TIME_WAIT, _CLOSE, _CLOSE_WAIT, _LAST_ACK, _LISTEN = 1, 4, 6, 7, 8, 9, 10
_STATES = 0xFFF & ~(1 << _TIME_WAIT | 1 << _CLOSE)
_FAMILIES = {"TCP": socket.AF_INET, "TCPv6": socket.AF_INET6}
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"

Address = tuple[bytes, bytes]  # The host and the port, in network byte order.


class _Tcp(NamedTuple):
    request: bytes  # This request looks up only this socket.
    state: int
    local: Address
    remote: Address
    inode: int  # This is 0 before the socket is accepted, and after it is closed.
    unacknowledged: int = 0
    received: int = 0
    unsent: int = 0
    sent: int = 0
    resent: int = 0


class Sockets:
    def __init__(self) -> None:
        self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
        self._netlink.settimeout(10)
        self._known: dict[int, _Tcp] = {}  # The run's TCP sockets by inode, as of the last clean check.

    def check_support(self) -> None:
        """Raise OSError if the kernel does not answer."""
        with socket.socket(socket.AF_UNIX) as unix:
            self._unix_peer(os.fstat(unix.fileno()).st_ino)
        self._tcp(socket.AF_INET)

    def obstacle(
        self,
        protocols: Mapping[int, str],
        used: Collection[int],
        harness_sockets: Callable[[], Collection[int]],
    ) -> tuple[int, str] | None:
        """Return the inode of a socket that keeps time from jumping, and the reason.

        `protocols` gives the protocol of each of the run's sockets, by inode. `used` holds the sockets whose
        process has run since a call last found no obstacle. `harness_sockets` returns the sockets over which
        the harness serves the run.
        """
        harness_inodes = None
        for inode in used:
            if protocols[inode].startswith("UNIX"):
                if (peer := self._unix_peer(inode)) is not None and peer not in protocols:
                    harness_inodes = harness_inodes or harness_sockets()
                    if peer not in harness_inodes:
                        return inode, "is connected to a Unix socket outside the run"
            elif not protocols[inode].startswith(("TCP", "NETLINK")):
                return inode, f"has a {protocols[inode]} socket, whose peer may be outside the run"
        return self._tcp_obstacle(
            {inode: _FAMILIES[name] for inode, name in protocols.items() if name in _FAMILIES}, used
        )

    def forget(self) -> None:
        self._known = {}

    def close(self) -> None:
        self._netlink.close()

    def _tcp_obstacle(self, families: Mapping[int, int], used: Collection[int]) -> tuple[int, str] | None:
        # Listing all connections takes the kernel a millisecond. Looking one up takes a fiftieth of that.
        if families.keys() == self._known.keys():
            ends = {
                end for inode in used if (tcp := self._known.get(inode)) for end in (tcp.local, tcp.remote)
            }
            possibly_used = (
                tcp
                for tcp in self._known.values()
                if {tcp.local, tcp.remote} <= ends and tcp.state != _LISTEN
            )
            known, self._known = self._known, {}
            with contextlib.suppress(FileNotFoundError):  # The connection was reset.
                current = [_parsed(self._ask(tcp.request, 0)[0]) for tcp in possibly_used]
                if not _first_obstacle(current, families):
                    self._known = known
                    return None
        every = [tcp for family in set(families.values()) for tcp in self._tcp(family)]
        obstacle = _first_obstacle(every, families)
        self._known = {} if obstacle else {tcp.inode: tcp for tcp in every if tcp.inode in families}
        return obstacle

    def _tcp(self, family: int) -> list[_Tcp]:
        return list(map(_parsed, self._ask(_tcp_request(family, bytes(48)), _DUMP)))

    def _unix_peer(self, inode: int) -> int | None:
        """Return the inode of the other end, 0 if that is not yet accepted, or None with no connection."""
        request = struct.pack("=B3xiIIq", socket.AF_UNIX, -1, inode, _UNIX_SHOW_PEER, -1)
        (message,) = self._ask(request, 0)
        peer = _attribute(message, _UNIX_MESSAGE_BYTES, _UNIX_DIAG_PEER)
        is_closed = _attribute(message, _UNIX_MESSAGE_BYTES, _UNIX_DIAG_SHUTDOWN) == _SHUT_BOTH_WAYS
        return int(struct.unpack("=I", peer)[0]) if peer and not is_closed else None

    def _ask(self, request: bytes, flags: int) -> list[bytes]:
        header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST | flags, 0, 0)
        self._netlink.send(header + request)
        messages: list[bytes] = []
        while flags == _DUMP or not messages:
            data, start = self._netlink.recv(1 << 16), 0
            while start < len(data):
                size, kind, *_ = _HEADER.unpack_from(data, start)
                body = data[start + _HEADER.size : start + size]
                if kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return messages
                messages.append(body)
                start += _aligned(size)
        return messages


def _first_obstacle(every: list[_Tcp], inodes: Collection[int]) -> tuple[int, str] | None:
    """Return a socket among `inodes` whose peer is outside the run or has yet to get its data, and why."""
    by_ends = {(tcp.local, tcp.remote): tcp for tcp in every}
    ours = [tcp for tcp in every if tcp.inode in inodes]
    ports = {tcp.local[1] for tcp in ours if tcp.state == _LISTEN}
    for tcp in ours:
        if tcp.state in (_LISTEN, _CLOSE_WAIT, _LAST_ACK):
            continue
        peer = by_ends.get((tcp.remote, tcp.local))
        unaccepted = peer and not peer.inode and peer.state == _ESTABLISHED and peer.local[1] in ports
        if not peer or not (peer.inode in inodes or unaccepted):
            return tcp.inode, f"is connected to {_format_address(tcp.remote)}, outside the run"
        # Nagle's algorithm holds data back until an acknowledgement comes, which a kernel timer delays.
        is_closing = tcp.state == _FIN_WAIT1 and peer.state == _ESTABLISHED
        if tcp.unacknowledged and (tcp.unsent or is_closing or peer.received < tcp.sent - tcp.resent):
            return tcp.inode, "has sent data that the kernel has yet to deliver"
    return None


def _tcp_request(family: int, socket_id: bytes) -> bytes:
    return struct.pack("=BBBxI", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _STATES) + socket_id


def _parsed(message: bytes) -> _Tcp:
    family, state, port, remote_port, host, remote_host, inode = _INET_MESSAGE.unpack_from(message)
    if family == socket.AF_INET:
        host, remote_host = _IPV4_IN_IPV6 + host[:4], _IPV4_IN_IPV6 + remote_host[:4]
    info = _attribute(message, _INET_MESSAGE.size, _INET_DIAG_INFO)
    counts = _TCP_INFO.unpack_from(info) if info else ()
    request = _tcp_request(family, message[4:52])
    return _Tcp(request, state, (host, port), (remote_host, remote_port), inode, *counts)


def _attribute(message: bytes, start: int, wanted: int) -> bytes | None:
    """Return the payload of a netlink attribute. The attributes of the message begin at `start`."""
    while start < len(message):
        size, kind = struct.unpack_from("=HH", message, start)
        if kind == wanted:
            return message[start + 4 : start + size]
        start += _aligned(size)
    return None


def _aligned(size: int) -> int:
    return (size + 3) & ~3


def _format_address(address: Address) -> str:
    host, port = address[0], int.from_bytes(address[1], "big")
    if host.startswith(_IPV4_IN_IPV6):
        return f"{socket.inet_ntoa(host[12:])}:{port}"
    return f"[{socket.inet_ntop(socket.AF_INET6, host)}]:{port}"
