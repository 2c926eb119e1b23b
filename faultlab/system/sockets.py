"""Defines the address that faultlab uses, and finds out about this machine's sockets from /proc/net."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

LOOPBACK = "127.0.0.1"  # faultlab listens on and connects to no other address.
ESTABLISHED, TIME_WAIT, LISTEN = "01", "06", "0A"  # These are states in /proc/net/tcp.


class Socket(NamedTuple):
    """A row of a table in /proc/net."""

    host: str  # in hexadecimal digits
    port: int
    far_port: int
    state: str
    inode: int  # This is 0 until the connection is accepted.


def accepts(port: int) -> bool:
    """Return whether a server listens on a loopback port. A socket that connects to itself does not count."""
    with socket.socket() as client:
        client.settimeout(1)
        return client.connect_ex((LOOPBACK, port)) == 0 and client.getsockname()[1] != port


def table(name: str) -> Iterator[Socket]:
    """Yield the sockets in a table such as "tcp" or "udp6"."""
    with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{name}") as lines:
        next(lines)
        for row in map(str.split, lines):
            yield Socket(row[1][:-5], int(row[1][-4:], 16), int(row[2][-4:], 16), row[3], int(row[9]))


def receivers(protocol: Literal["tcp", "udp"], host: Address, port: int) -> Iterator[int]:
    """Yield the inodes of the sockets that would receive what is sent to an address of this machine."""
    for name in (protocol, protocol + "6") if host.version == 4 else (protocol + "6",):
        for sock in table(name):
            if protocol == "tcp" and sock.state != LISTEN:
                break  # Listeners come first, and the rest of the table can be long.
            if sock.port == port and _reaches(host, _address(sock.host)):
                yield sock.inode


def unmapped(host: Address) -> Address:
    """Return the IPv4 address inside one such as ::ffff:127.0.0.1, and any other address unchanged."""
    return getattr(host, "ipv4_mapped", None) or host


def _address(digits: str) -> Address:
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return unmapped(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))


def _reaches(host: Address, bound: Address) -> bool:
    return bound.is_unspecified or bound == host or (host.is_unspecified and bound.is_loopback)
