"""Notes where a test chooses its ports and where its stores listen on them, and takes a port when asked to.

A test finds a free port by binding a socket to port 0, reading the number with `getsockname`, and closing the
socket. From then until a store listens there, any process on the machine may get that port. To play such a
process, faultlab binds the port just before the store does, and keeps it. That fails, as it would for
another process, if the test still holds the port.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from faultlab.observe import sites, tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.protocol.existing_tests import TAKE_PORT_VARIABLE, ChosenPort, UsedPort
from faultlab.rank.one_test import notes
from faultlab.rank.startup import imports
from faultlab.system import sockets

_Socket = socket.socket  # A test may patch the name.
_chosen: set[int] = set()
_used: set[int] = set()


def install() -> None:
    tap.replace(_Socket, "getsockname", _noting_choice)
    imports.after(
        "torch", lambda: tap.replace(sys.modules["torch.distributed"].TCPStore, "__init__", _noting_use)
    )


def _noting_choice(getsockname: Callable[[socket.socket], Any]) -> Callable[[socket.socket], Any]:
    def noting(self: socket.socket) -> Any:
        address = on_behalf(getsockname)(self)
        if isinstance(address, tuple) and address[1] not in _chosen and not _is_asked_by_faultlab():
            _chosen.add(address[1])
            notes.write(ChosenPort(chosen=address[1], lines=sites.callers(sys._getframe())))
        return address

    return tap.guarded(noting)


def _is_asked_by_faultlab() -> bool:
    frame = sys._getframe(2).f_back  # The frames before it are this one, the hook, and its guard.
    return frame is not None and frame.f_code.co_filename.startswith(sites.PACKAGE)


def _noting_use(open_store: Callable[..., None]) -> Callable[..., None]:
    def noting(*args: Any, **kwargs: Any) -> None:
        port, is_host = tap.argument(args, kwargs, 2, "port"), tap.argument(args, kwargs, 4, "is_master")
        has_socket = tap.argument(args, kwargs, 8, "master_listen_fd") is not None
        if is_host and not has_socket and isinstance(port, int) and port and port not in _used:
            _used.add(port)
            nth = notes.count("ports")
            is_taken = os.environ.get(TAKE_PORT_VARIABLE) == str(nth) and _take(port)
            notes.write(UsedPort(used=port, nth=nth, lines=sites.callers(sys._getframe()), is_taken=is_taken))
        on_behalf(open_store)(*args, **kwargs)

    return functools.wraps(open_store)(tap.guarded(noting, open_store))


def _take(port: int) -> bool:
    """Bind a port for the life of this process, and return whether that was possible."""
    with contextlib.suppress(OverflowError), _Socket() as taker:
        # Only the closed connections of an earlier run need this option. It would also let the socket
        # share the port with one that the test holds.
        is_closing = any(
            row.port == port and row.state == sockets.TIME_WAIT
            for name in ("tcp", "tcp6")
            for row in sockets.table(name)
        )
        taker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_closing)
        try:
            taker.bind((sockets.LOOPBACK, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
            raise
        taker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        taker.detach()
        return True
    return False
