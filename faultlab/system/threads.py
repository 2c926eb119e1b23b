"""Threads that the observed program does not notice."""

from __future__ import annotations

import _thread
import signal
from collections.abc import Callable


def start_aside(work: Callable[[], None]) -> None:
    """Runs `work` in a thread that `threading` does not list, and that takes none of the signals."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    _thread.start_new_thread(run, ())
