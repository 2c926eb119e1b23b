"""The thread that takes the harness's orders, even while the program is blocked."""

from __future__ import annotations

import contextlib
import socket
import threading

from faultlab.observe import library, tap
from faultlab.protocol.wire import Message, Wire
from faultlab.rank import control, endings, liveness
from faultlab.rank.recording.recorder import Recorder
from faultlab.system.linux import start_aside

_STOP_S = 1.0  # An order that is stuck must not hold up the program's exit.


class ControlThread:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._connection: Wire | None = None
        self._stopping = False
        self._gone = threading.Event()
        start_aside(self._run)

    def stop(self) -> None:
        """End the thread before the interpreter shuts down, as a live thread changes what gets destroyed."""
        self._stopping = True
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.socket.shutdown(socket.SHUT_RDWR)
        self._gone.wait(_STOP_S)

    def _run(self) -> None:
        answer = None
        try:
            while order := self._next_order(answer):
                answer = self._carry_out(order)
        finally:
            self._gone.set()

    def _next_order(self, answer: Message | None) -> Message | None:
        """Send the answer to the last order on a new connection, and wait there for the next order."""
        plan = self._recorder.plan
        try:
            self._connection = control.dial(plan.folder)
            if self._stopping:
                return None
            self._connection.send(ask="order", p=plan.id, thread=threading.get_native_id(), answer=answer)
            return self._connection.reply()
        except (OSError, EOFError):
            return None
        finally:
            if self._connection:
                with contextlib.suppress(OSError):
                    self._connection.close()

    def _carry_out(self, order: Message) -> Message | None:
        recorder = self._recorder
        if tap.observer is not recorder:
            return None
        if order["order"] == "snapshot":
            return liveness.snapshot(recorder)
        if order["order"] == "blocked":
            recorder.ask(
                "blocked", is_blocked=liveness.is_blocked(recorder), spare=liveness.spare_s(recorder)
            )
        elif order["order"] == "fire":
            start_aside(lambda: recorder.triggers.fire_deferred(order["fault"], order["call"]))
        elif library.current.is_loaded:
            endings.tear_down_and_exit(recorder, "teardown", 1, order["grace"])
        return None
