"""Ends the groups and stores that something still pins: their native threads, sockets and files.

Python cannot reach all of them. A Work or DDP's reducer can hold a store, and a group can be half built. So a
group or a server is found through the stack of its thread, and a store by searching the C++ heap. Other
threads may be waiting in a store, so no store is destructed in place. Nothing may use these objects
afterwards.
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

# A store's server has these virtual functions: two destructors, port, run and stop.
_SERVER_PORT = 2
_SERVER_RUN = 3
_SERVER_STOP = 4

destruct_backend = Function(f"_Z{gloo.BACKEND[:-1]}D1Ev", blocks=True)
_stop_loop = Function("_ZN4gloo9transport3tcp4Loop8shutdownEv", blocks=True)
_stopped_servers: dict[int, object] = {}  # The values keep the new virtual tables alive.
_server_ports: set[int] = set()
_client_ports: set[int] = set()  # the ports to which this process's TCPStores are connected
_client_sockets: set[int] = set()  # their inodes, since a socket that has been reset shows no port


def abort_backends() -> list[int]:
    """Abort every gloo backend, registered or not, and return those that are safe to destruct."""
    backends = {native.word(record + 2 * WORD) for record in _start_records(GLOO_WORKER_THREAD).values()}
    owned = [backend for backend in backends if native.is_owned(backend)]
    for backend in owned:
        native.pin(backend)
    # A backend with no owner may be in its destructor, waiting for a worker that the abort sets free. It then
    # frees its contexts at once, so all contexts are pinned before any is closed.
    targets = backends if gloo.waiters() else owned
    contexts = [context for backend in targets for context in gloo.contexts_of(backend)]
    for context in contexts:
        gloo.pin(context)
    sweeper.abort(contexts, MESSAGE)
    return owned


def stop_loops() -> None:
    """Stop gloo's loops and close their sockets, which a Work or a half-built group keeps alive."""
    for call, record in _start_records(GLOO_LOOP_THREAD).items():
        watched = _watched_by(call.arguments[0])
        if watched is not None:  # Otherwise the loop is not in epoll_wait just now.
            _stop_loop(native.word(record + WORD))
            _close_sockets(fd for fd, inode in census.sockets().items() if inode in watched)


def stop_servers() -> None:
    for record in _start_records(STORE_THREAD_PREFIX).values():
        server, started_with = native.words(record + WORD, 2)
        if server not in _stopped_servers:
            # A pointer to a virtual function is its offset in the table, plus 1.
            native.expect(started_with == _SERVER_RUN * WORD + 1, "TCPStore's server")
            functions = native.words(native.word(server), _SERVER_STOP + 1)
            this = ctypes.c_void_p(server)
            _stopped_servers[server] = _disarm_destructors(server)
            _server_ports.add(native.function_at(functions[_SERVER_PORT], blocks=False)(this) & 0xFFFF)
            native.function_at(functions[_SERVER_STOP], blocks=True)(this)


def close_store_sockets() -> None:
    """Disconnect every TCPStore, and close the servers' ports, which a server does itself only with libuv.

    Stop the servers first. A store's constructor fails when it is disconnected, and frees its server.
    """
    _close_sockets(fd for fd, inode in census.sockets().items() if inode in _client_sockets)
    _close_ports(_client_ports, "getpeername")
    _close_ports(_server_ports, "getsockname")


def _disarm_destructors(server: int) -> object:
    """Make the server's destructors sleep forever, and return the virtual table that does so.

    Otherwise a store whose constructor fails now would stop the server again, which aborts the process.
    """
    header, functions = 2, _SERVER_STOP + 1
    table = (ctypes.c_size_t * (header + functions))()
    table[:] = list(native.words(native.word(server) - header * WORD, len(table)))
    table[header] = table[header + 1] = native.address_of("pause")
    ctypes.c_size_t.from_address(server).value = ctypes.addressof(table) + header * WORD
    return table


def _close_ports(ports: Collection[int], end: census.End) -> None:
    """Close the TCP sockets that have one of `ports` at the given end."""
    _close_sockets(fd for fd in census.sockets() if census.port_at(fd, end) in ports)


def _close_sockets(fds: Iterable[int]) -> None:
    """Replace each socket by /dev/null. Its number stays taken, so its owner later closes nothing else."""
    with open(os.devnull, "rb") as null:
        for fd in fds:
            os.dup2(null.fileno(), fd, inheritable=False)


def _watched_by(epoll_fd: int) -> set[int] | None:
    """Return the inodes that an epoll descriptor watches, or None if it is no epoll descriptor."""
    with suppress(OSError):
        if os.readlink(f"/proc/self/fd/{epoll_fd}") == "anon_inode:[eventpoll]":
            lines = Path(f"/proc/self/fdinfo/{epoll_fd}").read_text()
            return {int(inode, 16) for inode in re.findall(r"^tfd:.* ino:(\w+)", lines, re.MULTILINE)}
    return None


def _start_records(thread_name: str) -> dict[native.Syscall, int]:
    """Return the start records of the threads that are asleep now. The caller comes back for the others."""
    tids = [tid for tid, name in census.native_thread_ids().items() if name.startswith(thread_name)]
    records = {call: native.start_record(call, thread_name) for call in map(native.syscall_of, tids) if call}
    return {call: record for call, record in records.items() if record}


# Stores


_FILE_STORE = "N4c10d9FileStoreE"
_TCP_STORE = "N4c10d8TCPStoreE"

# These are offsets of fields. The constant strings confirm the layout, and that the object is live.
_FILE_PATH = 0x18
_FILE_WORKERS = 0x40
_FILE_KEYS = {0x48: b"cleanup/", 0x68: b"refcount/"}
_TCP_PORT = 0x38
_TCP_KEYS = {0x68: b"init/", 0x88: b"/"}

_ARENA_BYTES = 64 << 20  # glibc aligns the heaps of threads to this size.
_CHUNK_BYTES = 1 << 18  # The heap is searched in pieces, so that it is never copied whole.

_construct = Function(f"_Z{_FILE_STORE[:-1]}C1E{STRING}i", blocks=True)
_add = Function(f"_Z{_FILE_STORE[:-1]}9addHelperERK{STRING}l", blocks=True)
_destruct = Function(f"_Z{_FILE_STORE[:-1]}D1Ev", blocks=True)


def release_stores() -> list[str]:
    """Release every FileStore, note the socket of every TCPStore, and describe the stores that are left."""
    remained = []
    for store in _objects([native.vtable(_FILE_STORE), native.vtable(_TCP_STORE)]):
        if _is_live(store, _TCP_STORE, _TCP_KEYS):
            _client_ports.add(native.int32(store + _TCP_PORT) & 0xFFFF)
        elif _is_live(store, _FILE_STORE, _FILE_KEYS) and native.is_owned(store):
            remained += _release_file_store(store)
    for fd, inode in census.sockets().items():
        if census.port_at(fd, "getpeername") in _client_ports:
            _client_sockets.add(inode)
    return remained


def _is_live(store: int, mangled_class: str, keys: dict[int, bytes]) -> bool:
    return native.word(store) == native.vtable(mangled_class) and all(
        native.is_short_string(store + offset, key) for offset, key in keys.items()
    )


def _release_file_store(store: int) -> list[str]:
    """Let a new FileStore take over the pinned store's count in the file, and then destruct the new one."""
    native.pin(store)
    path = native.read_string(store + _FILE_PATH)
    if not os.path.exists(path):
        return []
    # C++ would throw an exception here, which would end the process.
    if not os.access(path, os.R_OK | os.W_OK, effective_ids=True):
        return [f"the FileStore at {os.fsdecode(path)}, whose file is not writable"]
    replacement = (ctypes.c_size_t * 256)()
    _construct(replacement, native.string(path), native.int32(store + _FILE_WORKERS))
    _add(replacement, native.string(b"refcount/"), -1)
    _destruct(replacement)
    return []


def _objects(vtables: list[int]) -> Iterator[int]:
    """Yield the addresses of all heap words that equal one of `vtables`."""
    for span in _heaps():
        for start in span[::_CHUNK_BYTES]:
            chunk = numpy.frombuffer(native.read(start, min(_CHUNK_BYTES, span.stop - start)), numpy.uint64)
            for vtable in vtables:
                yield from (start + int(index) * WORD for index in numpy.flatnonzero(chunk == vtable))


def _heaps() -> list[range]:
    """Return glibc's heaps, which hold no large tensors, or under another allocator all anonymous memory."""
    memory = native.writable_memory()
    heaps = [span for span, name in memory if name == "[heap]" or not span.start % _ARENA_BYTES]
    if native.address_of("__libc_malloc") == ctypes.cast(ctypes.CDLL(None).malloc, ctypes.c_void_p).value:
        return heaps
    return [span for span, _ in memory]
