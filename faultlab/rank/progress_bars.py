"""Gives tqdm's monitor thread its name in /proc, as Python itself does from version 3.14 on.

That thread wakes every 10 s, only to redraw stale bars. The virtual clock lets a thread with this name be
late, since a hang of 30 minutes would otherwise take thousands of jumps.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from faultlab.c10d.facts import TQDM_THREAD
from faultlab.observe import hook_errors, tap
from faultlab.rank.startup import imports
from faultlab.system import linux

_MODULE = "tqdm._monitor"


def install() -> None:
    imports.after(_MODULE, _tap_monitor)


def _tap_monitor() -> None:
    if monitor := getattr(sys.modules[_MODULE], "TMonitor", None):
        tap.replace(monitor, "run", _naming)


def _naming(run: Callable[[Any], None]) -> Callable[..., None]:
    passed_on = hook_errors.on_behalf(run)

    def run_with_name(thread: Any) -> None:
        linux.name_this_thread(TQDM_THREAD.encode())
        passed_on(thread)

    return functools.wraps(run)(tap.guarded(run_with_name))
