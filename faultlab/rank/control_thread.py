"""The thread that takes the harness's orders, even while the program is blocked.

Its snapshot says what could still happen in this process, so that the harness can tell a hang from a wait.
"""

from __future__ import annotations

import contextlib
import math
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

from faultlab.observe import library, sites, tap
from faultlab.protocol.wire import Message, Wire
from faultlab.rank import control, endings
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
            if order["order"] == "blocked":  # A hold waits for every rank's answer, also as the rank starts.
                recorder.ask("blocked", is_blocked=False, spare=None, polls=False)
            return None
        if order["order"] == "snapshot":
            return snapshot(recorder)
        if order["order"] == "blocked":
            polls = any(wait.call.op == "connect" for wait in recorder.blocking_waits())
            recorder.ask("blocked", is_blocked=is_blocked(recorder), spare=spare_s(recorder), polls=polls)
        elif order["order"] == "timed_out":
            library.current.note_timeout(order["store"])
        elif order["order"] == "fire":
            start_aside(lambda: recorder.triggers.fire_deferred(order["fault"], order["call"]))
        elif library.current.is_loaded:
            endings.tear_down_and_exit(recorder, "teardown", 1, order["grace"])
        return None


def snapshot(recorder: Recorder) -> dict[str, Any]:
    """Return the passive threads, which act only when others do, and the time of the first timeout."""
    acting = recorder.triggers.acting.copy()
    waits = [wait for wait in recorder.blocking_waits() if wait.thread not in acting]
    deadlines = [wait.start_ns / 1e9 + wait.timeout.seconds for wait in waits if wait.timeout]
    if alarm_s := signal.getitimer(signal.ITIMER_REAL)[0]:
        deadlines.append(time.monotonic() + alarm_s)
    # Other threads may be waiting for a thread that a fault has hung.
    threads = library.current.threads(find_waiting=any(fault.effect.hangs for fault in acting.values()))
    outermost = {wait.thread: wait.call.op for wait in reversed(waits)}
    passive = [*(outermost.keys() - threads.about_to_wake), *threads.waiting_indefinitely]
    if not _is_in_a_callback():
        passive += threads.serving
    if threads.watchdog:
        passive.append(threads.watchdog.thread)
        deadlines += filter(math.isfinite, [threads.watchdog.deadline_s])
    # The time at which an operation was issued is not kept, so these deadlines err on the early side.
    in_flight = library.current.in_flight()
    deadlines += [recorder.began_s + call.timeout.seconds for call in in_flight if call.timeout]
    return {
        "passive": passive,
        "deadline": min(deadlines, default=None),
        "waits": list(outermost.values()),
        "store_ports": library.current.store_ports(),
        "store_files": library.current.store_files(),
    }


def is_blocked(recorder: Recorder) -> bool:
    """Return whether this process waits for another and has nothing else to do. A `hold` ends on that.

    Daemon threads do not count, or a process with a heartbeat or a progress bar would never be blocked.
    """
    acting, threads = recorder.triggers.acting.copy(), library.current.threads(find_waiting=True)
    waiting = {wait.thread for wait in recorder.blocking_waits()} - {*acting, *threads.about_to_wake}
    waiting |= {thread for thread, fault in acting.items() if fault.effect.holds or fault.effect.hangs}
    working = {thread.native_id for thread in threading.enumerate() if not thread.daemon}
    return bool(waiting) and working <= {*waiting, *threads.waiting_indefinitely}


def spare_s(recorder: Recorder) -> float | None:
    """Return how much longer a `hold` may last. It may use half the timeout of any group or open wait."""
    now_s = time.monotonic()
    waits = recorder.blocking_waits()
    spare = [wait.start_ns / 1e9 + wait.timeout.seconds / 2 - now_s for wait in waits if wait.timeout]
    return min([*spare, *(seconds / 2 for seconds in library.current.group_timeouts_s())], default=None)


def _is_in_a_callback() -> bool:
    """Return whether a native thread is running the program's code, as gloo's do for `Future.then`."""
    known = {
        thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)
    }
    stacks = (traceback.walk_stack(top) for ident, top in sys._current_frames().items() if ident not in known)
    outermost_frames = (list(stack)[-1][0] for stack in stacks)
    return any(not frame.f_code.co_filename.startswith(sites.PACKAGE) for frame in outermost_frames)
