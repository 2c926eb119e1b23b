"""A connection that passes through the relay: two sockets, and a stream each way."""

from __future__ import annotations

import contextlib
import fcntl
import math
import socket
import struct

from faultlab.harness.network.relay.rules import Path
from faultlab.harness.network.relay.stream import Memory, Stream

_SIOCOUTQNSD = 0x894B  # how many bytes a socket has yet to send
_DRAIN_S = 1.0  # closing with a reset discards what the kernel has not yet sent
_DRAIN_POLL_S = 0.002  # nothing announces that it has


class Connection:
    def __init__(self, path: Path, connector: socket.socket, listener: socket.socket, memory: Memory) -> None:
        self.streams = (
            Stream(path, connector, listener, memory),
            Stream(path.back, listener, connector, memory),
        )
        self.is_closed = False
        self._close_by_s = math.inf

    def pump(self, now_s: float) -> float:
        """See `Stream.pump`."""
        forth, back = self.streams
        wake_s = forth.pump(now_s)
        back.source_was_reset |= forth.sink_was_reset  # the kernel reports a reset only once
        wake_s = min(wake_s, back.pump(now_s))
        forth.source_was_reset |= back.sink_was_reset
        return self._close_if_over(now_s, wake_s) if forth.is_over or back.is_over else wake_s

    def _close_if_over(self, now_s: float, wake_s: float) -> float:
        # A stream whose sink was reset is over too, but the other has yet to deliver the reset.
        resetting = any(s.is_over and s.source_was_reset for s in self.streams)
        if not (resetting or all(stream.is_over for stream in self.streams)):
            return wake_s
        self._close_by_s = min(self._close_by_s, now_s + _DRAIN_S)
        sinks = (s.sink for s in self.streams if s.is_over and not s.sink_was_reset)
        if now_s < self._close_by_s and any(map(_is_sending, sinks)):
            return min(wake_s, now_s + _DRAIN_POLL_S)
        self.close(reset=resetting)
        return math.inf

    def close(self, *, reset: bool) -> None:
        self.is_closed = True
        for stream in self.streams:
            stream.drop()
            if reset:
                abort(stream.sink)
            stream.sink.close()


def abort(connection: socket.socket) -> None:
    """Closes it so that the other end sees a reset."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def _is_sending(connection: socket.socket) -> bool:
    try:
        connection.getpeername()  # one that was reset keeps its count for ever
        return any(fcntl.ioctl(connection, _SIOCOUTQNSD, bytes(4)))
    except OSError:
        return False
