"""Whether a process outside the run could end a rank's wait."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from faultlab.harness.context import LaunchContext
from faultlab.protocol.wire import Message
from faultlab.system import linux

_ESTABLISHED, _LISTEN = b"01", b"0A"
_KEY_WAITS = {"store.get", "store.wait"}
_RENDEZVOUS = {"connect", "init", "new_group"}


class _Socket(NamedTuple):
    state: bytes
    port: int
    far_port: int
    inode: int  # 0 until it is accepted


def could_help(context: LaunchContext, answers: Iterable[Message]) -> bool:
    """`answers` are those of the ranks to a probe."""
    table = _tcp_sockets()
    return _is_connected(context, table) or any(_could_arrive(context, table, answer) for answer in answers)


def _is_connected(context: LaunchContext, table: list[_Socket]) -> bool:
    """Whether a rank, or a launcher that hosts a store, has a connection whose far end is not the run's."""
    pids = [child.pid for child in context.table.live()]
    own = _held_by(pids, table)
    inside = own + _held_by([context.network.relay_pid] if context.network else [], table)
    listening = {one.port for one in inside if one.state == _LISTEN}
    unaccepted = [one for one in table if not one.inode and one.port in listening]
    far_ends = {(one.far_port, one.port) for one in inside + unaccepted}
    return any(one.state == _ESTABLISHED and (one.port, one.far_port) not in far_ends for one in own)


def _could_arrive(context: LaunchContext, table: list[_Socket], answer: Message) -> bool:
    """Whether a rank waits at a store that others could know of, as the program chose its address."""
    lacks_a_victim = any(child.victim for child in context.table.all)
    if not set(answer["waits"]) & (_KEY_WAITS if lacks_a_victim else _KEY_WAITS | _RENDEZVOUS):
        return False
    launchers = _held_by([child.pid for child in context.table.live("launcher")], table)
    private = context.spec.ports.numbers | {one.port for one in launchers if one.state == _LISTEN}
    folder = context.spec.folder.resolve()
    return not private.issuperset(answer["store_ports"]) or any(
        not Path(path).resolve().is_relative_to(folder) for path in answer["store_files"]
    )


def _tcp_sockets() -> list[_Socket]:
    tables = (linux.read(f"/proc/net/{name}").splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = (line.split() for lines in tables for line in lines)
    return [_Socket(row[3], int(row[1][-4:], 16), int(row[2][-4:], 16), int(row[9])) for row in rows]


def _held_by(pids: list[int], table: list[_Socket]) -> list[_Socket]:
    links = set()
    for pid in pids:
        with contextlib.suppress(OSError):  # the process may have ended
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    links.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return [one for one in table if f"socket:[{one.inode}]" in links]
