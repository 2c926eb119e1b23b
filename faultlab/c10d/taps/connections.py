"""Decides where this process's connections go: to loopback only and, for a network fault, through the relay.

Left alone, a TCPStore's server listens on every interface, so it is given a socket that listens on loopback.
The relay is put in between by changing ports: the port that a store's client connects to, and the port that a
member of a gloo group publishes for its peers.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import time
from typing import Any, NamedTuple

import torch.distributed as dist

from faultlab.observe.observer import Observer
from faultlab.protocol.nodes import host_of, node_in
from faultlab.system.sockets import LOOPBACK, accepts

_HEAD_START_S = 0.25  # Waiting much longer would save nothing over torch's back-off.
_SIZE = struct.Struct("N")
_ADDRESS_BYTES = 136  # An address is a sockaddr_storage and a sequence number.
_HOST_AT = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
_OTHER_TRANSPORTS = ("NCCL", "XCCL", "UCC", "MPI")

_real_ports: dict[int, int] = {}  # This maps the relay's port to the TCPStore's own.


def confine(options: dict[str, Any], chosen_port: int | None) -> dict[str, Any]:
    """Return a TCPStore's constructor keywords, confined to loopback if the store is on this machine."""
    if options.get("master_listen_fd") is not None or not _is_local(options["host_name"]):
        return options
    options = options | {"host_name": LOOPBACK}
    if options.get("is_master"):
        return options | _listener(options["port"])
    if options["port"] == chosen_port or ((node := node_in()) and options["port"] == node.port):
        _await_server(options["port"])
    return options


def _is_local(host: str) -> bool:
    if host in ("", LOOPBACK, "localhost", "::", "::1", socket.gethostname()):
        return True
    if node_in() and host_of(host) is not None:
        return True
    with contextlib.suppress(OSError, UnicodeError), socket.socket() as trial:
        trial.bind((host, 0))  # Only this machine's addresses can be bound.
        return True
    return False


def _listener(port: int) -> dict[str, int]:
    """Listen on loopback. If the port is taken, torch shares its server there or raises its own error."""
    with contextlib.suppress(OSError, OverflowError), socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((LOOPBACK, port))
        listener.listen(socket.SOMAXCONN)
        return {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
    return {}


def _await_server(port: int) -> None:
    """Wait briefly for a server. A client that comes too early sleeps half a second in torch's back-off."""
    deadline = time.monotonic() + _HEAD_START_S
    while not accepts(port) and time.monotonic() < deadline:
        time.sleep(0.001)


# The relay


class _Published(NamedTuple):
    """What a member of a gloo group puts in the store."""

    host: str
    port: int
    port_at: int  # The offset of the port in the value.
    # The number by which each member names itself. This is empty if members use their indices.
    pairs: list[int]


def install() -> None:
    # Programs pass a store's port on to others, who must not use this process's port at the relay.
    native_port = vars(dist.TCPStore)["port"]
    dist.TCPStore.port = property(  # type: ignore[assignment, method-assign]
        lambda store: real_port(native_port.fget(store)), doc=native_port.__doc__
    )


def real_port(port: int) -> int:
    return _real_ports.get(port, port)


def cannot_relay(observer: Observer, why: str, *, store: bool = False) -> None:
    """Tell the harness about links that the relay cannot carry, if a fault might need them."""
    if observer.settings.relays_store if store else observer.settings.relays_peers:
        observer.ask("missed", store=store, why=why)


def relay_store(observer: Observer, options: dict[str, Any]) -> dict[str, Any]:
    """Return a TCPStore's constructor keywords, changed so that a client connects to the relay."""
    port = options["port"]
    if not observer.settings.relays_store or not isinstance(port, int):
        return options
    _real_ports.pop(port, None)  # The port may once have been the relay's.
    if options.get("is_master"):
        return options
    if options["host_name"] != LOOPBACK:
        cannot_relay(observer, f"it is on another host, {options['host_name']}", store=True)
    elif relay_port := observer.ask("listen", host=LOOPBACK, port=port).get("port"):
        _real_ports[relay_port] = port
        return options | {"port": relay_port}
    return options


def relay_address(observer: Observer, place: str, key: str, value: bytes) -> bytes:
    """Return `value` with the relay's port in place of this member's own. `place` names the group's store.

    Changing the value here, and not where it is read, also covers the connections that gloo makes lazily.
    """
    group, _, index = key.rpartition("/")
    found = _parse(value) if index.isdigit() else None
    if found is None:
        cannot_relay(observer, "gloo published its address in an unknown format")
        return value
    member = {"group": f"{place} {group}", "index": int(index), "pairs": found.pairs}
    answer = observer.ask("listen", host=found.host, port=found.port, member=member)
    relay_port: int | None = answer.get("port")
    if relay_port is None:
        return value
    return value[: found.port_at] + relay_port.to_bytes(2, "big") + value[found.port_at + 2 :]


def _parse(value: bytes) -> _Published | None:
    """Parse gloo's format: a host name and an address, each after its length, and then the pairs' numbers."""
    try:
        start = _SIZE.size + _SIZE.unpack_from(value)[0] + _SIZE.size
        if _SIZE.unpack_from(value, start - _SIZE.size)[0] != _ADDRESS_BYTES:
            return None
        (address,) = struct.unpack_from(f"{_ADDRESS_BYTES}s", value, start)
        (family,) = struct.unpack_from("H", address)
        host = socket.inet_ntop(family, address[_HOST_AT[family]])
        pairs = [pair for (pair,) in struct.iter_unpack("n", value[start + _ADDRESS_BYTES :])]
    except (struct.error, KeyError, OverflowError):
        return None
    return _Published(host, int.from_bytes(address[2:4], "big"), start + 2, pairs)


def note_backend(observer: Observer, kind: str) -> None:
    if kind in _OTHER_TRANSPORTS:
        cannot_relay(observer, f"a group uses {kind}, and only gloo's connections can be relayed")
