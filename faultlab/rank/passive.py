"""How a process that `--fault-record` observes deals with the harness, on which its test must never depend.

It does not wait long for an answer, and the only order that it takes is to write its stacks.
"""

from __future__ import annotations

import contextlib
import faulthandler
import signal
import time
from typing import Any

from faultlab.observe import hook_errors
from faultlab.protocol.plan import STACKS_SIGNAL
from faultlab.protocol.wire import Message
from faultlab.rank import control
from faultlab.rank.control_thread import ControlThread
from faultlab.rank.recording.recorder import Recorder

_ANSWER_S = 10.0

_has_given_up = False


def ask(folder: str, request: str, /, **fields: Any) -> Message:
    """Send a request, and return the answer. That is empty if anything goes wrong, as with a mock socket."""
    global _has_given_up
    if _has_given_up:
        return {}
    try:
        with contextlib.closing(control.dial(folder)) as connection:
            connection.socket.settimeout(_ANSWER_S)
            connection.send(ask=request, **fields)
            return connection.reply()
    except Exception as error:
        if hook_errors.is_from_handler(error):
            raise
        _has_given_up = isinstance(error, TimeoutError)
        return {}


class PassiveRecorder(Recorder):
    def ask(self, request: str, /, **fields: Any) -> Message:
        return ask(self.plan.folder, request, p=self.plan.id, **fields)


class SamplingThread(ControlThread):
    def __init__(self, recorder: Recorder, stacks_fd: int) -> None:
        self._stacks_fd, self._now = stacks_fd, time.monotonic  # The program may mock `time`.
        super().__init__(recorder)

    def _run(self) -> None:
        # While another thread holds the GIL, the signal is sent to this one, so that it interrupts nothing.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [STACKS_SIGNAL])
        with contextlib.suppress(Exception):  # The program may have mocked `socket`. It then has no stacks.
            super()._run()

    def _carry_out(self, order: Message) -> Message:
        faulthandler.dump_traceback(self._stacks_fd)
        return {"t": self._now()}
