"""Keeps process trees warm from run to run. Runs that go on at the same time each borrow a tree."""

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
_disowned: list[ProcessTree] = []


@contextlib.contextmanager
def borrowed() -> Iterator[ProcessTree]:
    """Lend a tree for one run. If the run raises, the tree is closed and never used again."""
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
    """Make the runs of all threads raise `Interrupted`."""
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
    """Forget the trees in a fork of the harness, because they still belong to its parent."""
    global _lock
    _lock = threading.Lock()
    _disowned.extend([*_idle, *_busy])  # They are kept because a dropped Popen gives a warning.
    _idle.clear()
    _busy.clear()


atexit.register(close_idle)
os.register_at_fork(after_in_child=_disown)
