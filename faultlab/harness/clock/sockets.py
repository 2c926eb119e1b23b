"""What the kernel says of a run's sockets: whether data is on its way, or a peer is outside the run."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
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
_ESTABLISHED, _TIME_WAIT, _CLOSE, _CLOSE_WAIT, _LAST_ACK, _LISTEN = 1, 6, 7, 8, 9, 10
_STATES = 0xFFF & ~(1 << _TIME_WAIT | 1 << _CLOSE)
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"

Address = tuple[bytes, bytes]  # host and port, in network order


class _Tcp(NamedTuple):
    state: int
    local: Address
    remote: Address
    inode: int  # 0 before it is accepted, and after it is closed
    unacknowledged: int = 0
    received: int = 0
    unsent: int = 0
    sent: int = 0
    resent: int = 0


class Sockets:
    def __init__(self) -> None:
        self._line = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
        self._line.settimeout(10)

    def check_support(self) -> None:
        """Raises OSError on a kernel that does not answer."""
        with socket.socket(socket.AF_UNIX) as unix:
            self._unix_peer(os.fstat(unix.fileno()).st_ino)
        list(self._tcp(socket.AF_INET))

    def obstacle(
        self, protocols: Mapping[int, str], own: Callable[[], Collection[int]]
    ) -> tuple[int, str] | None:
        """The inode of a socket that keeps time from jumping, and why.

        `protocols` has the run's sockets by inode, and `own` gives those at which the harness serves it.
        """
        own_inodes = None
        for inode, protocol in protocols.items():
            if protocol.startswith("UNIX"):
                if (peer := self._unix_peer(inode)) is not None and peer not in protocols:
                    own_inodes = own_inodes or own()
                    if peer not in own_inodes:
                        return inode, "is connected to a Unix socket outside the run"
            elif not protocol.startswith(("TCP", "NETLINK")):
                return inode, f"has a {protocol} socket, whose peer may be outside the run"
        return self._tcp_obstacle(protocols)

    def close(self) -> None:
        self._line.close()

    def _tcp_obstacle(self, protocols: Mapping[int, str]) -> tuple[int, str] | None:
        # An IPv6 listener also takes IPv4 connections, and those stay IPv6 sockets.
        families = {"TCP": socket.AF_INET, "TCPv6": socket.AF_INET6}
        used = {families[name] for name in protocols.values() if name in families}
        every = [tcp for family in used for tcp in self._tcp(family)]
        by_ends = {(tcp.local, tcp.remote): tcp for tcp in every}
        ours = [tcp for tcp in every if tcp.inode in protocols]
        ports = {tcp.local[1] for tcp in ours if tcp.state == _LISTEN}
        for tcp in ours:
            if tcp.state in (_LISTEN, _CLOSE_WAIT, _LAST_ACK):
                continue
            peer = by_ends.get((tcp.remote, tcp.local))
            unaccepted = peer and not peer.inode and peer.state == _ESTABLISHED and peer.local[1] in ports
            if not peer or not (peer.inode in protocols or unaccepted):
                return tcp.inode, f"is connected to {_shown(tcp.remote)}, outside the run"
            # Nagle's algorithm holds data back until an acknowledgement comes, which a kernel timer delays.
            if tcp.unacknowledged and (tcp.unsent or peer.received < tcp.sent - tcp.resent):
                return tcp.inode, "has sent data that the kernel has yet to deliver"
        return None

    def _tcp(self, family: int) -> Iterator[_Tcp]:
        request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _STATES)
        for message in self._ask(request, _DUMP):
            _, state, port, remote_port, host, remote_host, inode = _INET_MESSAGE.unpack_from(message)
            if family == socket.AF_INET:
                host, remote_host = _IPV4_IN_IPV6 + host[:4], _IPV4_IN_IPV6 + remote_host[:4]
            info = _attribute(message, _INET_MESSAGE.size, _INET_DIAG_INFO)
            counts = _TCP_INFO.unpack_from(info) if info else ()
            yield _Tcp(state, (host, port), (remote_host, remote_port), inode, *counts)

    def _unix_peer(self, inode: int) -> int | None:
        """The inode of the other end, which is 0 until it is accepted. None if there is no connection."""
        request = struct.pack("=B3xiIIq", socket.AF_UNIX, -1, inode, _UNIX_SHOW_PEER, -1)
        (message,) = self._ask(request, 0)
        peer = _attribute(message, _UNIX_MESSAGE_BYTES, _UNIX_DIAG_PEER)
        is_closed = _attribute(message, _UNIX_MESSAGE_BYTES, _UNIX_DIAG_SHUTDOWN) == _SHUT_BOTH_WAYS
        return int(struct.unpack("=I", peer)[0]) if peer and not is_closed else None

    def _ask(self, request: bytes, flags: int) -> list[bytes]:
        header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST | flags, 0, 0)
        self._line.send(header + request)
        messages: list[bytes] = []
        while flags == _DUMP or not messages:
            data, start = self._line.recv(1 << 16), 0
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


def _attribute(message: bytes, start: int, wanted: int) -> bytes | None:
    while start < len(message):
        size, kind = struct.unpack_from("=HH", message, start)
        if kind == wanted:
            return message[start + 4 : start + size]
        start += _aligned(size)
    return None


def _aligned(size: int) -> int:
    return (size + 3) & ~3


def _shown(address: Address) -> str:
    host, port = address[0], int.from_bytes(address[1], "big")
    if host.startswith(_IPV4_IN_IPV6):
        return f"{socket.inet_ntoa(host[12:])}:{port}"
    return f"[{socket.inet_ntop(socket.AF_INET6, host)}]:{port}"
