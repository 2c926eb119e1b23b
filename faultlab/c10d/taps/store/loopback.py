"""Keeps TCPStores on loopback. Left alone, a server listens on every interface."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any

from faultlab.system.loopback import LOOPBACK, accepts

_HEAD_START_S = 0.25


def confine(options: dict[str, Any], chosen_port: int | None) -> dict[str, Any]:
    """The constructor's keywords for a store on this machine; those of any other are left alone."""
    if options.get("master_listen_fd") is not None or not _is_local(options["host_name"]):
        return options
    options = options | {"host_name": LOOPBACK}
    if options.get("is_master"):
        return options | _listener(options["port"])
    if options["port"] == chosen_port:
        _await_server(options["port"])
    return options


def _is_local(host: str) -> bool:
    if host in ("", LOOPBACK, "localhost", "::", "::1", socket.gethostname()):
        return True
    with contextlib.suppress(OSError, UnicodeError), socket.socket() as probe:
        probe.bind((host, 0))  # only this machine's addresses can be bound
        return True
    return False


def _listener(port: int) -> dict[str, int]:
    """Nothing if the port is taken: torch then shares its server there, or raises its own error."""
    with contextlib.suppress(OSError, OverflowError), socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((LOOPBACK, port))
        listener.listen(socket.SOMAXCONN)
        return {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
    return {}


def _await_server(port: int) -> None:
    """A client that comes a moment before its server sleeps half a second in torch's back-off."""
    deadline = time.monotonic() + _HEAD_START_S
    while not accepts(port) and time.monotonic() < deadline:
        time.sleep(0.001)
