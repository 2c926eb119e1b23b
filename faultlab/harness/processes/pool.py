"""Process trees that stay warm from run to run, one for each run that is going on at the same time."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from faultlab.harness.processes.process_tree import ProcessTree

_lock = threading.Lock()
_idle: list[ProcessTree] = []
_busy: set[ProcessTree] = set()


@contextlib.contextmanager
def borrowed() -> Iterator[ProcessTree]:
    """A tree that anything went wrong on is not used again."""
    tree = _take()
    try:
        yield tree
    except BaseException:
        tree.close()
        raise
    else:
        with _lock:
            _idle.append(tree)
    finally:
        with _lock:
            _busy.discard(tree)


def interrupt_all() -> None:
    """Ends the runs of all threads with `Interrupted`."""
    with _lock:
        for tree in _busy:
            tree.interrupt()


def close_idle() -> None:
    with _lock:
        while _idle:
            _idle.pop().close()


def _take() -> ProcessTree:
    with _lock:
        while _idle and not _idle[-1].is_sound():
            _idle.pop().close()
        tree = _idle.pop() if _idle else ProcessTree()
        _busy.add(tree)
        return tree


def _disown() -> None:
    """In a fork of the harness, whose trees are still its parent's."""
    global _lock
    _lock = threading.Lock()
    _disowned.extend([*_idle, *_busy])  # kept, as a Popen complains when it is dropped
    _idle.clear()
    _busy.clear()


_disowned: list[ProcessTree] = []
atexit.register(close_idle)
os.register_at_fork(after_in_child=_disown)
