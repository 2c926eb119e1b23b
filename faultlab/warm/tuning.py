"""Work that a warm parent does once, so that its forks start and end sooner.

Each function here moves a cost from every fork to the parent, except `reseed`, which keeps the forks from
sharing their random numbers. No program may be able to see any of this work.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import inspect
import linecache
import math
import os
import pkgutil
import re
import socket
import sys
import traceback
import weakref

from faultlab.observe import tap
from faultlab.protocol.points import POINTS
from faultlab.rank import shutdown
from faultlab.system import linux
from faultlab.system.sockets import LOOPBACK
from faultlab.training import recording
from faultlab.warm import preloading

_MADV_COLLAPSE = 25
_HUGE_BYTES = 2 << 20
_HEAPS = re.compile(
    rb"^(\w+)-(\w+) rw-p 00000000 00:00 0 *(?:\[heap\])? *\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE
)


def point_modules() -> list[str]:
    """Return the modules that tap the points and record the training state, which a rank imports late."""
    points = sorted({f"faultlab.rank.points.{point.module}" for point in POINTS.values() if point.module})
    found = pkgutil.iter_modules(recording.__path__, f"{recording.__name__}.")
    return [*points, *(module.name for module in found)]


def rehearse() -> None:
    """Fill the caches, and load the libraries, that every rank would otherwise fill and load for itself."""
    for module in point_modules():
        importlib.import_module(module)
    socket.getnameinfo(socket.getaddrinfo(LOOPBACK, 0)[0][4], 0)
    os.environ.update({})
    inspect.signature(rehearse)
    # A rank whose peer has died prints a traceback with lines of these modules.
    for module in ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"):
        linecache.getlines(preloading.module(module).__file__ or "")
    try:
        int("")
    except ValueError:
        traceback.format_exc()


def reseed() -> None:
    """Reseed the generators of torch and NumPy in a fork. Python's `random` reseeds itself."""
    preloading.module("torch").default_generator.seed()
    if numpy_random := preloading.module("numpy.random"):
        numpy_random.seed()


def freeze() -> None:
    """Spare forks from collecting and destroying what they inherit. This repeats only after new imports."""
    _freeze(len(sys.modules) + len(tap.hidden_modules))


@functools.cache
def _freeze(modules_loaded: int) -> None:
    tap.index_aliases()
    shutdown.inherit(sys.modules | tap.hidden_modules)
    # At exit torch would unregister thousands of kernels, at 40 ms a rank.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (pending := finalizer.peek()) and getattr(pending[1], "__module__", None) == "torch.library":
            finalizer.detach()
    gc.freeze()


def use_huge_pages() -> None:
    """Move the heaps to huge pages, since a fork and an exit take time per page. It needs Linux 6.1."""
    for start, end, resident_kb in _HEAPS.findall(linux.read("/proc/self/smaps")):
        first = math.ceil(int(start, 16) / _HUGE_BYTES) * _HUGE_BYTES
        size = int(end, 16) // _HUGE_BYTES * _HUGE_BYTES - first
        if 0 < size < 2 * int(resident_kb) * 1024:  # A sparse region would be filled up.
            linux.libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), _MADV_COLLAPSE)
