"""Defines the address that faultlab uses, and finds out about this machine's sockets from /proc/net."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from collections.abc import Iterator
from typing import Literal

LOOPBACK = "127.0.0.1"  # faultlab listens on and connects to no other address.


def accepts(port: int) -> bool:
    """Return whether a server listens on a loopback port. A socket that connects to itself does not count."""
    with socket.socket() as client:
        client.settimeout(1)
        return client.connect_ex((LOOPBACK, port)) == 0 and client.getsockname()[1] != port


Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_LISTEN = "0A"


def receivers(protocol: Literal["tcp", "udp"], host: Address, port: int) -> Iterator[int]:
    """Yield the inodes of the sockets that would receive what is sent to an address of this machine."""
    for table in (protocol, protocol + "6") if host.version == 4 else (protocol + "6",):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as lines:
            next(lines)
            for fields in map(str.split, lines):
                if protocol == "tcp" and fields[3] != _LISTEN:
                    break  # Listeners come first, and the rest of the table can be long.
                digits, _, bound_port = fields[1].partition(":")
                if int(bound_port, 16) == port and _reaches(host, _address(digits)):
                    yield int(fields[9])


def unmapped(host: Address) -> Address:
    """Return the IPv4 address inside one such as ::ffff:127.0.0.1, and any other address unchanged."""
    return getattr(host, "ipv4_mapped", None) or host


def _address(digits: str) -> Address:
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return unmapped(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))


def _reaches(host: Address, bound: Address) -> bool:
    return bound.is_unspecified or bound == host or (host.is_unspecified and bound.is_loopback)
