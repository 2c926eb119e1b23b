"""Hosts that stay warm from run to run, one for each run that is going on at the same time."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from faultlab.harness.processes.process_tree import Host

_lock = threading.Lock()
_idle: list[Host] = []
_busy: set[Host] = set()


@contextlib.contextmanager
def borrowed() -> Iterator[Host]:
    """A host that anything went wrong on is not used again."""
    host = _take()
    try:
        yield host
    except BaseException:
        host.close()
        raise
    else:
        with _lock:
            _idle.append(host)
    finally:
        with _lock:
            _busy.discard(host)


def interrupt_all() -> None:
    """Ends the runs of all threads with `Interrupted`."""
    with _lock:
        for host in _busy:
            host.interrupt()


def close_idle() -> None:
    with _lock:
        while _idle:
            _idle.pop().close()


def _take() -> Host:
    with _lock:
        while _idle and not _idle[-1].is_sound():
            _idle.pop().close()
        host = _idle.pop() if _idle else Host()
        _busy.add(host)
        return host


def _disown() -> None:
    """In a fork of the harness, whose hosts are still its parent's."""
    global _lock
    _lock = threading.Lock()
    _disowned.extend([*_idle, *_busy])  # kept, as a Popen complains when it is dropped
    _idle.clear()
    _busy.clear()


_disowned: list[Host] = []
atexit.register(close_idle)
os.register_at_fork(after_in_child=_disown)
