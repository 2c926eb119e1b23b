"""Records the final state of a process, however it ends.

The `cleanup` check needs to know which groups and stores were alive at the last moment. An ordinary exit
runs an atexit handler. A forced exit does not, so `os._exit`, `os.abort` and the functions that send signals
are tapped. Those taps also tell the harness when the program signals another process.

A signal may end a process during a slow shutdown, and so hide the status with which its program had failed.
That status is therefore recorded as soon as a SystemExit has ended the program.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from faultlab.observe import library, sites, tap
from faultlab.protocol import events
from faultlab.rank.recording import code_coverage, errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports
from faultlab.system import linux

# By default, none of these ends a process. Signal 0 only tests whether a process exists.
_NOT_FATAL = {0, signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
_NOT_FATAL |= {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_CRASHES = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}

before_shutdown: list[Callable[[], None]] = []  # These run once the final state is recorded.


@functools.cache
def install() -> None:
    """Install the taps. Call this before the program starts, so that its atexit handlers run before ours."""
    tap.patch(os, "_exit", _exit)
    tap.patch(os, "abort", _abort)
    tap.patch(os, "kill", functools.partial(_kill, os.getpid))
    tap.patch(os, "killpg", functools.partial(_kill, os.getpgrp))
    tap.patch(signal, "raise_signal", _raise_signal)
    tap.patch(signal, "pthread_kill", _pthread_kill)
    tap.patch(threading, "_shutdown", _after_last_line)  # The interpreter's shutdown begins with this.
    atexit.register(_at_exit)
    _tap_system_exit()


def _tap_system_exit() -> None:
    """Notice when the interpreter reads the `code` of a SystemExit, as it does just before it shuts down.

    Python offers no hook for this exception, and no exit handler can learn the status.
    """
    slot = vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        code = slot.__get__(error)
        if sys._getframe().f_back is None:  # No Python code is left that could have caught it.
            record_exit(code)
        return code

    # Before Python 3.12, `sys.exit` creates no exception object unless some handler sees the exception.
    tap.patch(sys, "exit", lambda _, original, /, *args, **kwargs: original(*args, **kwargs))
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, slot.__set__, slot.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def status_for(code: object) -> int:
    """Return the exit status for the `code` of a SystemExit."""
    return (code or 0) & 0xFF if code is None or isinstance(code, int) else 1


def record_exit(code: object) -> None:
    """Record that a SystemExit with this `code` has ended the program, unless it means success."""
    if isinstance(tap.observer, Recorder) and (status := status_for(code)):
        tap.observer.emit(events.Exiting, code=status)


def report_uncaught(recorder: Recorder, error: BaseException) -> None:
    """Print and record an exception that was raised before the program's first line or after its last."""
    tap.hide_frames(error)
    sys.excepthook(type(error), error, error.__traceback__)
    recorder.emit(events.Uncaught, **errors.describe(error))


def _after_last_line(recorder: Recorder, shutdown: Callable[[], None]) -> None:
    recorder.triggers.wait_for_aborts()
    is_script = not recorder.plan.program or recorder.plan.program.kind == "script"
    if not errors.record_uncaught(recorder) and is_script:
        try:
            recorder.reach("exit")
        except BaseException as injected:
            report_uncaught(recorder, injected)
            # Python has chosen the exit status already, so only the C library can still change it.
            linux.libc["__cxa_atexit"](linux.libc._exit, ctypes.c_void_p(1), None)
    shutdown()


def _at_exit() -> None:
    if isinstance(tap.observer, Recorder):
        leave(tap.observer, "ordinary")
    while before_shutdown:
        before_shutdown.pop()()


def _exit(recorder: Recorder, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    code = tap.argument(args, kwargs, 0, "status")
    if isinstance(code, int):
        _leave_by_force(recorder, f"os._exit({int(code)})")
        if recorder.plan.program is None:  # The harness is not the parent, so it may not learn the status.
            recorder.ask("status", code=code & 0xFF)
    original(*args, **kwargs)


def _abort(recorder: Recorder, original: Callable[[], None]) -> None:
    _leave_by_signal(recorder, signal.SIGABRT, "os.abort()")
    original()


def _kill(
    own_id: Callable[[], int], recorder: Recorder, original: Callable[..., None], pid: int, number: int
) -> None:
    if pid in (0, own_id(), -os.getpgrp()):
        _signal_self(recorder, number)
    elif number:
        recorder.ask("signal", pid=abs(pid), signal=int(number))
    original(pid, number)


def _raise_signal(recorder: Recorder, original: Callable[[int], None], number: int) -> None:
    _signal_self(recorder, number)
    original(number)


def _pthread_kill(recorder: Recorder, original: Callable[[int, int], None], thread: int, number: int) -> None:
    _signal_self(recorder, number)
    original(thread, number)


def _signal_self(recorder: Recorder, number: int) -> None:
    if _is_fatal(number):
        _leave_by_signal(recorder, number, f"{linux.signal_name(number)} to itself")


def _is_fatal(number: int) -> bool:
    if number in _NOT_FATAL or number not in signal.valid_signals():
        return False
    if number == signal.SIGKILL:
        return True
    if signal.getsignal(number) != signal.SIG_DFL or number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        return False
    # Python does not know of native handlers, such as `faulthandler`'s. A handler of a crash passes it on.
    return number in _CRASHES or not linux.is_caught(number)


def _leave_by_signal(recorder: Recorder, number: int, via: str) -> None:
    _leave_by_force(recorder, via)
    recorder.ask("signal", pid=os.getpid(), signal=int(number))


def _leave_by_force(recorder: Recorder, via: str) -> None:
    errors.record_uncaught(recorder)  # The caller may be `sys.excepthook`.
    leave(recorder, "forced", via)


def leave(recorder: Recorder, how: events.How, via: str | None = None) -> None:
    """Record what is still alive, and stop observing. Only the first call in a process has any effect."""
    if tap.observer is not recorder:
        return
    tap.observer = None
    library.current.leaving(shuts_down=how == "ordinary")
    alive = library.current.census(name_holders=how == "forced" or recorder.settings.judges_every_exit)
    site = sites.site_of(sites.caller(sys._getframe()))
    recorder.emit(events.Leaving, how=how, via=via, site=site, alive=alive)
    if caught := linux.caught_signals(os.getpid()):
        recorder.emit(events.Caught, signals=caught)
    for module, seconds in imports.slow().items():
        recorder.emit(events.SlowImport, module=module, seconds=round(seconds, 2))
    code_coverage.save()


def tear_down_and_exit(recorder: Recorder, how: events.How, code: int, grace_s: float) -> NoReturn:
    """Delete the groups and stores, record what remained of them, and exit."""
    tap.observer = None  # The aborts and errors that follow are not the program's.
    code_coverage.save()
    # This comes first, since a teardown that stays stuck ends the process with no chance to report.
    recorder.emit(
        events.Leaving, how=how, remained=["the teardown did not finish"], alive=library.current.census()
    )

    def report(remained: list[str]) -> None:
        alive = library.current.census() if remained else events.Census()
        recorder.emit(events.Leaving, how=how, remained=remained, alive=alive)

    library.current.exit_after_teardown(code, grace_s, report)
