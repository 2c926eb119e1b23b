"""Releases the stores that something still pins.

A Work or DDP's reducer can hold a store that Python cannot reach, so they are looked for in the C++ heap.
Other threads may be waiting in them, so none is destructed in place.
"""

import ctypes
import os
from collections.abc import Iterator

import numpy

from faultlab.c10d import native
from faultlab.c10d.native import STRING, WORD, Function
from faultlab.recovery.teardown import native_objects

_FILE_STORE = "N4c10d9FileStoreE"
_TCP_STORE = "N4c10d8TCPStoreE"

# Fields. The constant strings that follow them confirm the layout, and that the object is no stale copy.
_FILE_PATH = 0x18
_FILE_WORKERS = 0x40
_FILE_KEYS = {0x48: b"cleanup/", 0x68: b"refcount/"}
_TCP_PORT = 0x38
_TCP_KEYS = {0x68: b"init/", 0x88: b"/"}

_ARENA_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 18

_construct = Function(f"_Z{_FILE_STORE[:-1]}C1E{STRING}i", blocks=True)
_add = Function(f"_Z{_FILE_STORE[:-1]}9addHelperERK{STRING}l", blocks=True)
_destruct = Function(f"_Z{_FILE_STORE[:-1]}D1Ev", blocks=True)


def release_stores() -> list[str]:
    """Returns, in words, those that could not be released."""
    remained, ports = [], set()
    for store in _objects([native.vtable(_FILE_STORE), native.vtable(_TCP_STORE)]):
        if _is(store, _TCP_STORE, _TCP_KEYS):
            ports.add(native.int32(store + _TCP_PORT) & 0xFFFF)
        elif _is(store, _FILE_STORE, _FILE_KEYS) and native.is_owned(store):
            remained += _release_file_store(store)
    native_objects.close_ports(ports, "getpeername")
    return remained


def _is(store: int, mangled_class: str, keys: dict[int, bytes]) -> bool:
    return native.word(store) == native.vtable(mangled_class) and all(
        native.is_short_string(store + offset, key) for offset, key in keys.items()
    )


def _release_file_store(store: int) -> list[str]:
    """A new FileStore takes over the pinned one's count in the file, and its destructor runs."""
    native.pin(store)
    path = native.read_string(store + _FILE_PATH)
    if not os.path.exists(path):
        return []
    if not os.access(path, os.R_OK | os.W_OK, effective_ids=True):  # C++ would throw, which ends the process
        return [f"the FileStore at {os.fsdecode(path)}, whose file is not writable"]
    replacement = (ctypes.c_size_t * 256)()
    _construct(replacement, native.string(path), native.int32(store + _FILE_WORKERS))
    _add(replacement, native.string(b"refcount/"), -1)
    _destruct(replacement)
    return []


def _objects(vtables: list[int]) -> Iterator[int]:
    """The addresses of all heap words that equal one of `vtables`."""
    for span in _heaps():
        for start in span[::_CHUNK_BYTES]:
            chunk = numpy.frombuffer(native.read(start, min(_CHUNK_BYTES, span.stop - start)), numpy.uint64)
            for vtable in vtables:
                yield from (start + int(index) * WORD for index in numpy.flatnonzero(chunk == vtable))


def _heaps() -> list[range]:
    """glibc's heaps, which leaves large tensors out. Under another allocator, all anonymous memory."""
    memory = native.writable_memory()
    heaps = [span for span, name in memory if name == "[heap]" or not span.start % _ARENA_BYTES]
    if native.address_of("__libc_malloc") == ctypes.cast(ctypes.CDLL(None).malloc, ctypes.c_void_p).value:
        return heaps
    return [span for span, _ in memory]
