"""Moves the bytes of a relayed connection.

A connection has one stream in each direction. A stream delivers its bytes, and then its end, each when the
rules say that it is due. Traffic that no rule covers is spliced through a pipe, and so is never copied.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import socket
import struct
import time
from collections import deque

from faultlab.harness.relay.rules import Effect, Path

_CHUNK_BYTES = 1 << 18
_PIPE_BYTES = 1 << 20
_READS_PER_TURN = 4  # One busy connection must not keep the others waiting.
_MOST_BYTES_EACH = 64 << 20  # A stream that has queued this much stops reading, so its sender blocks.
_MOST_BYTES_IN_ALL = 512 << 20  # Beyond this, each stream queues only one chunk.
_ENTRY_BYTES = 400  # Python spends this much on a queued chunk, however short it is.
_SIOCOUTQNSD = 0x894B  # This ioctl gives the number of bytes that a socket has yet to send.
# Closing with a reset discards what the kernel has not yet sent. Nothing announces that it has, so we poll.
_DRAIN_S, _DRAIN_POLL_S = 1.0, 0.002


class Buffers:
    """What all streams share: the count of queued bytes, and the pipe for splicing."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self.moved_s = 0.0  # When anything was last delivered.
        self.pipe_out, self.pipe_in = os.pipe2(os.O_NONBLOCK)  # The pipe is empty between calls.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.pipe_in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


class Stream:
    def __init__(self, path: Path, source: socket.socket, sink: socket.socket, buffers: Buffers) -> None:
        self.path, self.source, self.sink = path, source, sink
        self.effect = Effect(path, [])
        self.may_read = True  # The source has changed since it was last found empty.
        self.is_over = False  # Its end has been delivered, or its sink is gone.
        self.source_was_reset = self.sink_was_reset = False
        self._buffers = buffers
        self._queue: deque[tuple[float, memoryview]] = deque()  # Each chunk, and when it is due.
        self._held_bytes = 0
        self._end_s: float | None = None  # When the end of the stream is due.

    def pump(self, now_s: float) -> float:
        """Move a bounded amount of data, and return when to call this again.

        Infinity means that there is nothing to do until a socket or a rule changes.
        """
        if self.is_over or self.effect.holds:
            return math.inf
        for _ in range(_READS_PER_TURN):
            if not (self.may_read and self._end_s is None and self._has_room() and self._take(now_s)):
                return self._deliver(now_s)
        self._deliver(now_s)
        return now_s

    def put(self, data: bytes, now_s: float) -> None:
        due_s = now_s + self.effect.delay_s()
        if not self._queue:
            for pace in self.effect.paces:
                pace.resume(due_s)
        self._queue.append((due_s, memoryview(data)))
        self._count(len(data) + _ENTRY_BYTES)

    def end(self, now_s: float, *, reset: bool) -> None:
        self.source_was_reset |= reset
        self._end_s = now_s + self.effect.delay_s()

    def drop(self) -> None:
        self.is_over = True
        self._queue.clear()
        self._count(-self._held_bytes)

    def _count(self, size: int) -> None:
        self._held_bytes += size
        self._buffers.held_bytes += size

    def _has_room(self) -> bool:
        if not self._queue:
            return not self.is_over
        room = min(_MOST_BYTES_EACH, self.effect.in_flight_bytes + _CHUNK_BYTES)
        return self._held_bytes < room and self._buffers.held_bytes < _MOST_BYTES_IN_ALL

    def _take(self, now_s: float) -> bool:
        """Read once from the source, and return False if it had nothing."""
        try:
            if not (self.effect.rules or self._queue):
                size = os.splice(self.source.fileno(), self._buffers.pipe_in, _PIPE_BYTES)
                self._pass_on(size, now_s)
            else:
                data = self.source.recv(_CHUNK_BYTES)
                size = len(data)
                if data:
                    self.put(data, time.monotonic())
        except BlockingIOError:
            self.may_read = False
            return False
        except OSError as error:
            self.end(now_s, reset=not isinstance(error, BrokenPipeError))
            return True
        if not size:
            self.end(now_s, reset=False)
        return True

    def _pass_on(self, size: int, now_s: float) -> None:
        """Move `size` bytes from the shared pipe to the sink, and queue what the sink does not take."""
        failure = None
        try:
            if size:
                size -= os.splice(self._buffers.pipe_out, self.sink.fileno(), size)
            self._buffers.moved_s = now_s
        except OSError as error:
            failure = error
        if size:
            self.put(os.read(self._buffers.pipe_out, size), now_s)
        if failure:
            self._on_send_error(failure)

    def _deliver(self, now_s: float) -> float:
        if self._queue:
            return self._send(now_s)
        if self._end_s is None or self.is_over:
            return math.inf
        if now_s < self._end_s:
            return self._end_s
        self.is_over, self._buffers.moved_s = True, now_s
        if not self.source_was_reset:
            with contextlib.suppress(OSError):
                self.sink.shutdown(socket.SHUT_WR)
        return math.inf

    def _send(self, now_s: float) -> float:
        (due_s, data), effect = self._queue[0], self.effect
        ready_s = max([due_s, *(pace.ready_s(len(data)) for pace in effect.paces)])
        if now_s < ready_s:
            return ready_s
        limits = [pace.allowance(now_s) for pace in effect.paces]
        limits += [rule.budget for rule in effect.counting if rule.budget]
        try:
            size = self.sink.send(data[: min(limits, default=len(data))])
        except OSError as error:
            self._on_send_error(error)
            return math.inf
        self._note_sent(size, now_s)
        return now_s

    def _note_sent(self, size: int, now_s: float) -> None:
        self._buffers.moved_s = now_s
        for pace in self.effect.paces:
            pace.pay(size)
        for rule in self.effect.counting:
            if rule.budget:
                rule.budget -= size
        due_s, data = self._queue.popleft()
        if size < len(data):
            self._queue.appendleft((due_s, data[size:]))
        self._count(-size - (_ENTRY_BYTES if size == len(data) else 0))

    def _on_send_error(self, error: OSError) -> None:
        """Handle a failed send. The source hears of it only from the other stream, which may be held."""
        if not isinstance(error, BlockingIOError):
            self.sink_was_reset = not isinstance(error, BrokenPipeError)
            self.drop()


class Connection:
    """A connection that passes through the relay: two sockets, and a stream in each direction."""

    def __init__(
        self, path: Path, connector: socket.socket, listener: socket.socket, buffers: Buffers
    ) -> None:
        self.streams = (
            Stream(path, connector, listener, buffers),
            Stream(path.back, listener, connector, buffers),
        )
        self.is_closed = False
        self._close_by_s = math.inf

    def pump(self, now_s: float) -> float:
        """Pump both streams, close the connection if it is over, and return when to call this again."""
        forth, back = self.streams
        wake_s = forth.pump(now_s)
        back.source_was_reset |= forth.sink_was_reset  # The kernel reports a reset only once.
        wake_s = min(wake_s, back.pump(now_s))
        forth.source_was_reset |= back.sink_was_reset
        return self._close_if_over(now_s, wake_s) if forth.is_over or back.is_over else wake_s

    def _close_if_over(self, now_s: float, wake_s: float) -> float:
        # A stream whose sink was reset is over too, but the other has yet to deliver the reset.
        resetting = any(stream.is_over and stream.source_was_reset for stream in self.streams)
        if not (resetting or all(stream.is_over for stream in self.streams)):
            return wake_s
        self._close_by_s = min(self._close_by_s, now_s + _DRAIN_S)
        sinks = (stream.sink for stream in self.streams if stream.is_over and not stream.sink_was_reset)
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
    """Close a socket so that the other end sees a reset."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def _is_sending(connection: socket.socket) -> bool:
    try:
        connection.getpeername()  # This raises after a reset, which leaves the count stuck.
        return any(fcntl.ioctl(connection, _SIOCOUTQNSD, bytes(4)))
    except OSError:
        return False
