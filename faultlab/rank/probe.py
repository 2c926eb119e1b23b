"""What could still happen in this process, for the harness to tell a hang from a long wait."""

from __future__ import annotations

import signal
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any

from faultlab.observe import library, tap

if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder


def probe(recorder: Recorder) -> dict[str, Any]:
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


def _is_in_a_callback() -> bool:
    """Whether a thread that Python did not start runs the program's code, as gloo's do for `Future.then`."""
    known = {
        thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)
    }
    stacks = (traceback.walk_stack(top) for ident, top in sys._current_frames().items() if ident not in known)
    return any(not [*stack][-1][0].f_code.co_filename.startswith(tap.PACKAGE) for stack in stacks)
