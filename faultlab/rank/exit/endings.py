"""Taps on the ways in which a program ends itself, or signals another process."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from faultlab.observe import tap
from faultlab.protocol import events
from faultlab.rank.exit import leaving
from faultlab.rank.recording import errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.system import linux

_HARMLESS = {0, signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH} | {
    signal.SIGSTOP,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
}
_CRASHES = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}


@functools.cache
def install() -> None:
    """Before the program's first line, so that its own atexit handlers all run before ours."""
    tap.patch(os, "_exit", _exit)
    tap.patch(os, "abort", _abort)
    tap.patch(os, "kill", functools.partial(_kill, os.getpid))
    tap.patch(os, "killpg", functools.partial(_kill, os.getpgrp))
    tap.patch(signal, "raise_signal", _raise_signal)
    tap.patch(signal, "pthread_kill", _pthread_kill)
    tap.patch(threading, "_shutdown", _after_last_line)  # the first thing that the interpreter does then
    atexit.register(_at_exit)


before_shutdown: list[Callable[[], None]] = []  # run once the final state is recorded


def die_of(recorder: Recorder, error: BaseException) -> None:
    """Shows and records an exception that the interpreter would not treat as the program's."""
    tap.hide_frames(error)
    sys.excepthook(type(error), error, error.__traceback__)
    recorder.emit(events.Uncaught, **errors.describe(error))


def _after_last_line(recorder: Recorder, shutdown: Callable[[], None]) -> None:
    recorder.triggers.let_aborts_return()
    is_script = not recorder.plan.program or recorder.plan.program.kind == "script"
    if not errors.record_uncaught(recorder) and is_script:
        try:
            recorder.reach("exit")
        except BaseException as injected:
            die_of(recorder, injected)
            linux.libc["__cxa_atexit"](
                linux.libc._exit, ctypes.c_void_p(1), None
            )  # the status is already chosen
    shutdown()


def _at_exit() -> None:
    if isinstance(tap.observer, Recorder):
        leaving.leave(tap.observer, "ordinary")
    while before_shutdown:
        before_shutdown.pop()()


def _exit(recorder: Recorder, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    code = tap.argument(args, kwargs, 0, "status")
    if isinstance(code, int):
        _leave_by_force(recorder, f"os._exit({int(code)})")
        if recorder.plan.program is None:  # the harness is not its parent, and may not learn the status
            recorder.ask("status", code=code & 0xFF)
    original(*args, **kwargs)


def _abort(recorder: Recorder, original: Callable[[], None]) -> None:
    _ending_by(recorder, signal.SIGABRT, "os.abort()")
    original()


def _kill(
    own: Callable[[], int], recorder: Recorder, original: Callable[..., None], pid: int, number: int
) -> None:
    if pid in (0, own(), -os.getpgrp()):
        _to_itself(recorder, number)
    elif number:
        recorder.ask("signal", pid=abs(pid), signal=int(number))
    original(pid, number)


def _raise_signal(recorder: Recorder, original: Callable[[int], None], number: int) -> None:
    _to_itself(recorder, number)
    original(number)


def _pthread_kill(recorder: Recorder, original: Callable[[int, int], None], thread: int, number: int) -> None:
    _to_itself(recorder, number)
    original(thread, number)


def _to_itself(recorder: Recorder, number: int) -> None:
    if number in _HARMLESS or number not in signal.valid_signals():
        return
    if number == signal.SIGKILL or _is_fatal(number):
        _ending_by(recorder, number, f"{linux.signal_name(number)} to itself")


def _is_fatal(number: int) -> bool:
    """Python does not know of native handlers, such as `faulthandler`'s. Those for a crash pass it on."""
    if signal.getsignal(number) != signal.SIG_DFL or number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        return False
    return number in _CRASHES or not linux.is_caught(number)


def _ending_by(recorder: Recorder, number: int, via: str) -> None:
    _leave_by_force(recorder, via)
    recorder.ask("signal", pid=os.getpid(), signal=int(number))


def _leave_by_force(recorder: Recorder, via: str) -> None:
    errors.record_uncaught(recorder)  # this may be `sys.excepthook`
    leaving.leave(recorder, "forced", via)
