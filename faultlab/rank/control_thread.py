"""The thread that takes the harness's commands while the program is blocked."""

from __future__ import annotations

import contextlib
import socket
import threading

from faultlab.observe import library, tap
from faultlab.protocol.wire import Message, Wire
from faultlab.rank import control, endings
from faultlab.rank.liveness import is_blocked, snapshot, spare_s
from faultlab.rank.recording.recorder import Recorder
from faultlab.system.linux import start_aside

_STOP_S = 1.0


class ControlThread:
    """It is gone before the interpreter shuts down, since a live thread changes what gets destroyed."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._line: Wire | None = None
        self._stopping = False
        self._gone = threading.Event()
        start_aside(self._run)

    def stop(self) -> None:
        self._stopping = True
        if self._line:
            with contextlib.suppress(OSError):
                self._line.socket.shutdown(socket.SHUT_RDWR)
        self._gone.wait(_STOP_S)

    def _run(self) -> None:
        answer = None
        try:
            while order := self._next_order(answer):
                answer = self._carry_out(order)
        finally:
            self._gone.set()

    def _next_order(self, answer: Message | None) -> Message | None:
        """A new connection each time, in case the program has closed the last."""
        try:
            self._line = control.dial(self._recorder.plan.folder)
            if self._stopping:
                return None
            self._line.send(
                ask="order", p=self._recorder.plan.id, thread=threading.get_native_id(), answer=answer
            )
            return self._line.reply()
        except (OSError, EOFError):
            return None
        finally:
            with contextlib.suppress(OSError, AttributeError):
                self._line.close()  # type: ignore[union-attr]

    def _carry_out(self, order: Message) -> Message | None:
        if tap.observer is not self._recorder:
            return None
        if order["order"] == "probe":
            return snapshot(self._recorder)
        if order["order"] == "blocked":
            self._recorder.ask(
                "blocked", is_blocked=is_blocked(self._recorder), spare=spare_s(self._recorder)
            )
        elif order["order"] == "fire":
            start_aside(lambda: self._recorder.triggers.fire_deferred(order["fault"], order["call"]))
        elif library.current.is_loaded:
            endings.tear_down_and_exit(self._recorder, "teardown", 1, order["grace"])
        return None
