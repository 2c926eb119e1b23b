"""The numbers that stand in for the system's entropy under `fixed_entropy`, and whether the job uses them.

A number depends on the name of the process, on the stack of the code that asks, and on how often that thread
has asked from there. It does not depend on what else was drawn, so imports, other threads and the way in
which the process was started do not change it.
"""

from __future__ import annotations

import hashlib
import mmap
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType

from faultlab.observe import sites
from faultlab.protocol.entropy import UNSEEDED, UNUSED

_STREAM = "_faultlab_entropy"  # an attribute of a thread


@dataclass
class _Stream:
    name: str
    counts: Counter[str] = field(default_factory=Counter)


_process: _Stream | None = None
_own_draws = 0  # how often the user's code in the main thread has asked for entropy
# This byte is set once any of the numbers is used. Forks share it, so a rank knows of its DataLoader workers.
_is_used: mmap.mmap
# For each global generator that the job has left alone so far, a test of whether that is still so.
untouched: dict[str, Callable[[], bool]] = {}


def begin(name: str, *, is_fork: bool = False) -> None:
    """Give this process the numbers that belong to `name`."""
    global _process, _own_draws, _is_used
    _process, _own_draws = _Stream(_digest(name, 16).hex()), 0
    vars(threading.main_thread()).pop(_STREAM, None)  # A fork's main thread may have been another thread.
    if not is_fork:
        _is_used = mmap.mmap(-1, 1)
        untouched.clear()


def is_fixed() -> bool:
    return _process is not None


def seed_of(generator: str) -> int:
    """Return the seed with which a generator of this process starts."""
    assert _process
    return int.from_bytes(_digest(f"{_process.name} {generator}", 8), "big")


def draw(size: int, asker: FrameType) -> bytes:
    global _own_draws
    _is_used[0] = 1
    _own_draws += _stream() is _process and sites.is_users(asker.f_code.co_filename)
    return _digest(next_name(), size)


def before_seeding(generator: str) -> None:
    """Note whether the job has drawn from a global generator, before a seed wipes out the trace of that."""
    if (is_untouched := untouched.pop(generator, None)) and not is_untouched():
        _is_used[0] = 1


def digests() -> dict[str, str]:
    """Return the digests that replace those of the global generators, or are recorded with them."""
    if not _process:
        return {}
    for name, is_untouched in list(untouched.items()):
        if not is_untouched():
            before_seeding(name)
    unseeded = f"{seed_of(str(_own_draws)):x}" if _is_used[0] else UNUSED
    return dict.fromkeys(untouched, UNUSED) | {UNSEEDED: unseeded}


def next_name() -> str:
    """Return a name for what the program now draws or starts. It is the same in every run."""
    # Paths are left out, as each run has a copy of its own.
    place = " ".join(
        f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
        for frame in frames_up_to_module()
        if sites.kind_of(frame.f_code.co_filename) in (sites.Code.USER, sites.Code.LIBRARY)
    )
    stream = _stream()
    stream.counts[place] += 1
    return f"{stream.name} {place} {stream.counts[place]}"


def frames_up_to_module() -> Iterator[FrameType]:
    """Yield the stack from the caller outwards, up to the module that is being run or imported."""
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back


def give_own_numbers(thread: threading.Thread) -> None:
    vars(thread)[_STREAM] = _Stream(_digest(next_name(), 16).hex())


def _stream() -> _Stream:
    assert _process
    # `current_thread` would add a native thread to those that the program sees.
    thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
    return getattr(thread, _STREAM, _process)


def _digest(text: str, size: int) -> bytes:
    return hashlib.shake_128(text.encode(errors="surrogateescape")).digest(size)
