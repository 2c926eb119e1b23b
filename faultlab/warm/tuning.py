"""What a warm parent does once, so that its ranks start and end sooner. No program can see any of it."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import inspect
import linecache
import os
import re
import socket
import sys
import traceback
import weakref

from faultlab.observe import tap
from faultlab.protocol.points import POINTS
from faultlab.rank import shutdown
from faultlab.system import linux
from faultlab.system.loopback import LOOPBACK
from faultlab.warm import import_effects, preloading

_MADV_COLLAPSE = 25
_HUGE_BYTES = 2 << 20
_HEAPS = re.compile(
    rb"^(\w+)-(\w+) rw-p 00000000 00:00 0 *(?:\[heap\])? *\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE
)


def point_modules() -> list[str]:
    return sorted({f"faultlab.rank.points.{point.module}" for point in POINTS.values() if point.module})


def rehearse() -> None:
    """Fills the caches, and loads the libraries, that every rank would."""
    for module in point_modules():
        importlib.import_module(module)
    socket.getnameinfo(socket.getaddrinfo(LOOPBACK, 0)[0][4], 0)
    os.environ.update({})
    inspect.signature(rehearse)
    # A rank whose peer has died prints a traceback through these.
    for module in ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"):
        linecache.getlines(preloading.module(module).__file__ or "")
    try:
        int("")
    except ValueError:
        traceback.format_exc()


def reseed() -> None:
    """In a fork. Python's own `random` does this by itself."""
    import_effects.reseed(preloading.module(import_effects.PACKAGE))
    if numpy_random := preloading.module("numpy.random"):
        numpy_random.seed()


def freeze() -> None:
    """A fork then spends no time on collecting what it has inherited, or on taking it apart."""
    _freeze(len(sys.modules) + len(tap.hidden_modules))


@functools.cache
def _freeze(modules_loaded: int) -> None:
    tap.index_aliases()
    shutdown.inherit(preloading.loaded())
    # At exit torch would unregister thousands of kernels, at 40 ms a rank.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (pending := finalizer.peek()) and getattr(pending[1], "__module__", None) == "torch.library":
            finalizer.detach()
    gc.freeze()


def use_huge_pages() -> None:
    """A fork copies an entry for each page, and an exit frees it. Kernels before 6.1 just refuse."""
    for start, end, resident_kb in _HEAPS.findall(linux.read("/proc/self/smaps")):
        first = -(-int(start, 16) // _HUGE_BYTES) * _HUGE_BYTES
        size = int(end, 16) // _HUGE_BYTES * _HUGE_BYTES - first
        if 0 < size < 2 * int(resident_kb) << 10:  # a sparse region would be filled up
            linux.libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), _MADV_COLLAPSE)
