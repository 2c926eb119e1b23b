"""Ends the native threads of groups and stores that something still pins, and closes their sockets.

A thread's stack points to its owner, so this also reaches what Python cannot, such as a half-built group.
Nothing may use these objects afterwards.

Releases the stores that something still pins.

A Work or DDP's reducer can hold a store that Python cannot reach, so they are looked for in the C++ heap.
Other threads may be waiting in them, so none is destructed in place.
"""

import ctypes
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy

from faultlab.c10d import census, native
from faultlab.c10d.facts import GLOO_LOOP_THREAD, GLOO_WORKER_THREAD, STORE_THREAD_PREFIX
from faultlab.c10d.native import STRING, WORD, Function
from faultlab.recovery import gloo
from faultlab.recovery.aborting import MESSAGE, sweeper

# The virtual functions of a store's server: two destructors, port, run, stop.
_SERVER_PORT = 2
_SERVER_RUN = 3
_SERVER_STOP = 4

_destruct_backend = Function(f"_Z{gloo.BACKEND[:-1]}D1Ev", blocks=True)
_stop_loop = Function("_ZN4gloo9transport3tcp4Loop8shutdownEv", blocks=True)
_stopped_servers: dict[int, object] = {}  # keeps their new virtual tables alive
_server_ports: set[int] = set()


def abort_backends() -> list[int]:
    """Aborts every gloo backend, registered or not, and returns those that `destruct_backends` may take."""
    backends = {native.word(record + 2 * WORD) for record in _records(GLOO_WORKER_THREAD, native.GLOO_WORKER)}
    owned = [backend for backend in backends if native.is_owned(backend)]
    for backend in owned:
        native.pin(backend)
    # One without an owner may be in its destructor, waiting for a worker that this sets free.
    # It then frees its contexts at once, so all are pinned before any is closed.
    targets = backends if gloo.waiters() else owned
    contexts = [context for backend in targets for context in gloo.contexts_of(backend)]
    for context in contexts:
        gloo.pin(context)
    sweeper.abort(contexts, MESSAGE)
    return owned


def destruct_backends(backends: Iterable[int]) -> None:
    for backend in backends:
        _destruct_backend(backend)


def stop_loops() -> None:
    """A Work, or a group that is half built, keeps the loop and its sockets when the backend is gone."""
    for tid, name in census.native_thread_ids().items():
        call = native.syscall_of(tid)
        if name == GLOO_LOOP_THREAD and call and (record := native.start_record(call, native.GLOO_LOOP)):
            watched = _watched_by(call.arguments[0])
            if watched is not None:  # else it is not in epoll_wait just now
                _stop_loop(native.word(record + WORD))
                _close_sockets(fd for fd, inode in census.sockets().items() if inode in watched)


def stop_servers() -> None:
    for record in _records(STORE_THREAD_PREFIX, native.STORE_SERVER):
        server, started_with = native.words(record + WORD, 2)
        if server not in _stopped_servers:
            # A pointer to a virtual function is its offset in the table, plus 1.
            native.expect(started_with == _SERVER_RUN * WORD + 1, "TCPStore's server")
            functions = native.words(native.word(server), _SERVER_STOP + 1)
            this = ctypes.c_void_p(server)
            _server_ports.add(native.function_at(functions[_SERVER_PORT], blocks=False)(this) & 0xFFFF)
            _stopped_servers[server] = _disarm_destructors(server)
            native.function_at(functions[_SERVER_STOP], blocks=True)(this)


def close_server_ports() -> None:
    """A stopped server closes its own sockets only if it uses libuv."""
    close_ports(_server_ports, "getsockname")


def _disarm_destructors(server: int) -> object:
    """A constructor that fails now would stop the server again, which aborts. Its thread sleeps instead."""
    header, functions = 2, _SERVER_STOP + 1
    table = (ctypes.c_size_t * (header + functions))()
    table[:] = list(native.words(native.word(server) - header * WORD, len(table)))
    table[header] = table[header + 1] = native.address_of("pause")
    ctypes.c_size_t.from_address(server).value = ctypes.addressof(table) + header * WORD
    return table


def close_ports(ports: Collection[int], end: census.End) -> None:
    """Closes the TCP sockets that have one of `ports` at the given end."""
    _close_sockets(fd for fd in census.sockets() if census.port_at(fd, end) in ports)


def _close_sockets(fds: Iterable[int]) -> None:
    """Their numbers stay taken, so that an owner that closes one later closes nothing else."""
    with open(os.devnull, "rb") as null:
        for fd in fds:
            os.dup2(null.fileno(), fd, inheritable=False)


def _watched_by(epoll_fd: int) -> set[int] | None:
    with suppress(OSError):
        if os.readlink(f"/proc/self/fd/{epoll_fd}") == "anon_inode:[eventpoll]":
            lines = Path(f"/proc/self/fdinfo/{epoll_fd}").read_text()
            return {int(inode, 16) for inode in re.findall(r"^tfd:.* ino:(\w+)", lines, re.MULTILINE)}
    return None


def _records(thread_name: str, record_class: str) -> list[int]:
    """Those of the threads that are asleep just now. The caller comes back for the others."""
    tids = [tid for tid, name in census.native_thread_ids().items() if name.startswith(thread_name)]
    calls = filter(None, map(native.syscall_of, tids))
    return [record for call in calls if (record := native.start_record(call, record_class))]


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
    close_ports(ports, "getpeername")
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
