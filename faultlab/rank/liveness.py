"""What could still happen in this process, for the harness to tell a hang from a long wait."""

from __future__ import annotations

import signal
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any

from faultlab.observe import library, sites

if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder


def snapshot(recorder: Recorder) -> dict[str, Any]:
    """The threads that act only when others do, and the first moment at which a timeout or alarm could."""
    waits = [wait for wait in recorder.blocking_waits() if wait.thread not in recorder.triggers.acting]
    passive = [wait.thread for wait in waits]
    deadlines = [wait.start_ns / 1e9 + wait.timeout.seconds for wait in waits if wait.timeout]
    if alarm_s := signal.getitimer(signal.ITIMER_REAL)[0]:
        deadlines.append(time.monotonic() + alarm_s)
    outermost = {wait.thread: wait.call.op for wait in reversed(waits)}
    is_hung = any(fault.effect.hangs for fault in list(recorder.triggers.acting.values()))
    threads = library.current.threads(find_waiting=is_hung)  # they may wait for the hung one
    passive = list(set(passive) - set(threads.about_to_wake)) + list(threads.waiting_indefinitely)
    if not _is_in_a_callback():
        passive += threads.serving
    # When each was issued is not kept, so this errs on the early side.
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
    """For a hold: whether this process waits for another, and has nothing else to do.

    Daemon threads are left out, since heartbeats and progress bars would otherwise never let it be so.
    """
    acting, threads = recorder.triggers.acting.copy(), library.current.threads(find_waiting=True)
    waiting = {wait.thread for wait in recorder.blocking_waits()} - {*acting, *threads.about_to_wake}
    waiting |= {thread for thread, fault in acting.items() if fault.effect.holds or fault.effect.hangs}
    working = {thread.native_id for thread in threading.enumerate() if not thread.daemon}
    return bool(waiting) and working <= {*waiting, *threads.waiting_indefinitely}


def spare_s(recorder: Recorder) -> float | None:
    """How much longer a hold may last: it uses at most half of a group's timeout, or of an open wait's."""
    now_s = time.monotonic()
    waits = recorder.blocking_waits()
    spare = [wait.start_ns / 1e9 + wait.timeout.seconds / 2 - now_s for wait in waits if wait.timeout]
    return min([*spare, *(seconds / 2 for seconds in library.current.group_timeouts_s())], default=None)


def _is_in_a_callback() -> bool:
    """Whether a thread that Python did not start runs the program's code, as gloo's do for `Future.then`."""
    known = {
        thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)
    }
    stacks = (traceback.walk_stack(top) for ident, top in sys._current_frames().items() if ident not in known)
    return any(not [*stack][-1][0].f_code.co_filename.startswith(sites.PACKAGE) for stack in stacks)
