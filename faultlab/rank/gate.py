"""The gate at which a rank waits while the harness decides whether to stop the job.

A rank cannot know how far the job has come, as it may have resumed from anywhere. So it asks the harness as
it enters a step, and is told after how many more arrivals to ask again. At the stop it gets no such answer,
and stays here until it is killed. None of the program's code runs because of that.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from faultlab.observe import library
from faultlab.protocol.plan import Gated
from faultlab.protocol.points import OPERATIONS

_OPS: dict[Gated, frozenset[str]] = {
    "steps": frozenset({"step"}),
    "operations": OPERATIONS,
    "either": OPERATIONS | {"step"},
}
_cpu_time = time.process_time  # This stays real if the program mocks `time`.


class Gate:
    def __init__(self, gated: Gated, ask: Callable[..., dict[str, Any]]) -> None:
        self.ops, self._ask = _OPS[gated], ask
        self.files_written = 0
        self._arrivals, self._next_question = 0, 0.0

    def pass_through(self, op: str) -> None:
        """Return when the program may make a call. Once it takes optimizer steps, only those count."""
        if op != "step" and threading.get_native_id() != os.getpid():
            return  # A save in the background has collectives too, and must be able to finish.
        if op == "step" and len(self.ops) > 1:
            self.ops, self._arrivals, self._next_question = _OPS["steps"], 0, 0
        if self._arrivals >= self._next_question:
            self._next_question = self._arrivals + self._wait()
        self._arrivals += 1

    def _wait(self) -> float:
        """Return after how many arrivals to ask again."""
        library.current.catch_up()
        answer = self._ask("gate", arrivals=self._arrivals, files=self.files_written, cpu=_cpu_time())
        while "again" in answer:
            if answer["again"] == "record":
                library.current.record_at_stop()
            answer = self._ask("waiting", is_busy=_other_threads_are_busy())
        return float(answer.get("after", "inf"))  # There is no answer once the launch is over.


def _other_threads_are_busy() -> bool:
    """Return whether a thread that Python would wait for at exit has work left, even if it is asleep."""
    working = {thread.native_id for thread in threading.enumerate() if not thread.daemon}
    working.discard(threading.get_native_id())
    return bool(working and working - set(library.current.threads(find_waiting=True).waiting_indefinitely))
