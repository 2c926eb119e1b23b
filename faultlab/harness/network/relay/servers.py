"""Who listens on a port. The relay forwards to the run's own processes and to nobody else."""

from __future__ import annotations

import contextlib
import ipaddress
import os
from collections.abc import Iterator
from typing import NamedTuple

from faultlab.system import linux, sockets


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
