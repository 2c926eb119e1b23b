"""Ranks that `multiprocessing` starts, as under `torch.multiprocessing.spawn`.

It swallows their exceptions, and ends a forked one with `os._exit` on the program's behalf. Neither may
look like an exit that the program chose.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from faultlab.observe import tap
from faultlab.protocol import events
from faultlab.rank.exit import leaving
from faultlab.rank.recording import errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports

_MODULE = "multiprocessing.process"


def install() -> None:
    """Before anyone knows whether this process, or a fork of it, will be a rank."""
    imports.after(
        _MODULE,
        lambda: tap.replace(sys.modules[_MODULE].BaseProcess, "_bootstrap", _watched),
    )


def _watched(bootstrap: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(bootstrap)
    def watched(process: Any, *args: Any, **kwargs: Any) -> int:
        process.run = functools.partial(_run, process.run)
        code = bootstrap(process, *args, **kwargs)
        del process.run
        if not isinstance(recorder := tap.observer, Recorder):
            return code
        if sys._getframe(2).f_code.co_name == "spawn_main":  # a real shutdown follows
            # It calls this a second time, but `exit` has been reached.
            threading._shutdown = threading._shutdown.__wrapped__  # type: ignore[attr-defined]
        else:
            recorder.ask("status", code=code & 0xFF)
            leaving.leave(recorder, "ordinary")
        return code

    return watched


def _run(run: Callable[[], None]) -> None:
    try:
        run()
    except BaseException as error:
        if isinstance(recorder := tap.observer, Recorder) and (uncaught := _uncaught(error)):
            recorder.emit(events.Uncaught, **errors.describe(uncaught))
        tap.hide_frames(error)
        raise


def _uncaught(error: BaseException) -> BaseException | None:
    """torch's wrapper hands an exception to the parent, and calls `sys.exit` while handling it."""
    if not isinstance(error, SystemExit):
        return error
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    by_torch = entry and entry.tb_frame.f_globals.get("__name__") == "torch.multiprocessing.spawn"
    return error.__context__ if by_torch else None
