"""The native threads, sockets and stores of torch.distributed that are alive in this process."""

from __future__ import annotations

import torch.distributed as dist

from faultlab.c10d import census, holders
from faultlab.c10d.taps.store import relayed, stores
from faultlab.protocol.events import Census


def take_census(*, name_holders: bool) -> Census:
    """The fields of a `leaving` event. It changes no lifetime."""
    threads = census.native_threads()
    ends = [ports for fd in census.sockets() if (ports := _ports(fd))] if threads or stores.tcp_ports else []
    connected = sorted(stores.tcp_ports & {port for ports in ends for port in ports})
    held = [f"TCPStore on port {port}" for port in connected]
    held += [f"FileStore {path}" for path in stores.held_files()]
    if not threads and dist.is_initialized():  # a new thread has not always named itself yet
        threads = ["the default group's"]
    return {
        "threads": threads,
        "sockets": len(ends) if threads else sum(1 for ports in ends if ports & stores.tcp_ports),
        "stores": held,
        "holders": holders.holders() if name_holders and (threads or held) else [],
    }


def _ports(fd: int) -> set[int]:
    """A TCP socket's own port and its peer's."""
    ports = census.port_at(fd, "getsockname"), census.port_at(fd, "getpeername")
    return {relayed.real_port(port) for port in ports if port is not None}
