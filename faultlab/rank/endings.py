"""Taps on the ways in which a program ends itself, or signals another process.

Records a process's final state, however it ends.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from faultlab.observe import library, sites, tap
from faultlab.protocol import events
from faultlab.rank.recording import code_coverage, errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports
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
        leave(tap.observer, "ordinary")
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
    leave(recorder, "forced", via)


if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder


def leave(recorder: Recorder, how: events.How, via: str | None = None) -> None:
    """Records what is alive. Nothing is observed afterwards, so the first way out is the one recorded."""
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
    tap.observer = None  # the aborts and errors that follow are not the program's
    code_coverage.save()
    # Recorded first, since a teardown that stays stuck ends the process with no chance to report.
    recorder.emit(
        events.Leaving, how=how, remained=["the teardown did not finish"], alive=library.current.census()
    )

    def report(remained: list[str]) -> None:
        alive = library.current.census() if remained else events.Census()
        recorder.emit(events.Leaving, how=how, remained=remained, alive=alive)

    library.current.exit_after_teardown(code, grace_s, report)
