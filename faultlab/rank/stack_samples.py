"""The control thread of a process that `--fault-record` observes. Its only order is to write the stacks."""

from __future__ import annotations

import contextlib
import faulthandler
import signal
import time

from faultlab.protocol.plan import STACKS_SIGNAL
from faultlab.protocol.wire import Message
from faultlab.rank.control_thread import ControlThread
from faultlab.rank.recording.recorder import Recorder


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
