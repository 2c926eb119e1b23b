"""Reaches gloo's connections and buffers through the C++ ABI.

Every gloo wait sleeps on a condition variable inside an `UnboundBuffer`. Closing a group's connections fails
only the buffers whose transfer has not begun. The other buffers are found through the threads that sleep on
them: /proc shows the address of a thread's futex, and that address lies inside the buffer.
"""

import ctypes
import functools
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from faultlab.c10d import native
from faultlab.c10d.native import STRING, WORD, Function
from faultlab.system import linux

BACKEND = "N4c10d16ProcessGroupGlooE"
_CONTEXT = "N4gloo9transport3tcp7ContextE"
_COLLECTIVE_CONTEXT = "N4gloo10rendezvous7ContextE"
_BUFFER = "N4gloo9transport3tcp13UnboundBufferE"

_RECONFIGURE = f"_Z{BACKEND[:-1]}11reconfigureERKNS_18ReconfigureOptionsE"
_create_buffer = Function("_ZN4gloo7Context19createUnboundBufferEPvm")
_DESTRUCTOR = f"_Z{_BUFFER[:-1]}D1Ev"
_DELETING_DESTRUCTOR = f"_Z{_BUFFER[:-1]}D0Ev"
_delete_buffer = Function(_DELETING_DESTRUCTOR)
_fail_buffer = Function(f"_Z{_BUFFER[:-1]}15signalExceptionENSt15__exception_ptr13exception_ptrE")
_fail_context = Function(f"_Z{_CONTEXT[:-1]}15signalExceptionERK{STRING}", blocks=True)
_allocate_exception = Function("__cxa_allocate_exception")
_init_exception = Function("__cxa_init_primary_exception")
_make_runtime_error = Function("_ZNSt13runtime_errorC1EPKc")
_make_exception_ptr = Function("_ZNSt15__exception_ptr13exception_ptrC1EPv")
_string = functools.cache(native.string)

# These are the offsets of an UnboundBuffer's fields. `_check_buffer_layout` confirms them.
_BUFFER_CONTEXT = 0x18  # A shared_ptr, which points to the context and then to its counts.
_BUFFER_CONDITIONS = range(0x50, 0xB0)
_BUFFER_RECEIVED = 0xB4
_BUFFER_SENT = 0xBC
_BUFFER_ERROR = 0xC8

_USE_COUNT = 8
_WEAK_COUNT = 12
_FUTEX_CLOCK_REALTIME = 256
_MAX_DEVICES = 64  # A backend has one for each network interface.
_BACKEND_WORDS = 40  # A backend's vector of contexts lies within this many words.
_WORK_WORDS = 32  # A Work's buffer or context lies within this many words.


class Transfer(NamedTuple):
    """A kind of point-to-point Work."""

    abort: Function
    completions: int  # The offset at which its buffer counts finished transfers.


TRANSFERS = {
    f"{BACKEND[:-1]}8RecvWorkE": Transfer(Function(f"_Z{BACKEND[:-1]}8RecvWork5abortEv"), _BUFFER_RECEIVED),
    f"{BACKEND[:-1]}8SendWorkE": Transfer(Function(f"_Z{BACKEND[:-1]}8SendWork5abortEv"), _BUFFER_SENT),
}


class Context(NamedTuple):
    """One set of connections. A backend has one for each network interface."""

    collective: int  # The gloo::Context that collectives use.
    transport: int
    counts: int  # The control block of the transport's shared_ptr.


class Waiter(NamedTuple):
    """A thread that sleeps in gloo. Values that are equal at two moments stand for the same wait."""

    tid: int
    buffer: int
    counts: int
    deadline_s: float
    clock: int

    def left_s(self) -> float:
        return self.deadline_s - time.clock_gettime(self.clock)


def contexts_of(backend: int) -> list[Context]:
    """Return a backend's contexts, and check the ABI. Keep the backend alive while you use the result."""
    native.expect(native.class_of(backend) == BACKEND, "ProcessGroupGloo")
    _check_destructors()
    found = []
    for collective in _collective_contexts(backend):
        with _scratch_buffer(collective) as buffer:
            found.append(Context(collective, *native.words(buffer + _BUFFER_CONTEXT, 2)))
    if not found:  # Only a release that can reconfigure a group leaves a backend unconnected.
        native.address_of(_RECONFIGURE)
        native.vtable(_COLLECTIVE_CONTEXT)
    return found


def _collective_contexts(backend: int) -> tuple[int, ...]:
    """Find the backend's vector of shared_ptrs. Its getContext() would throw if the vector were empty."""
    for begin, end in pairwise(native.words(backend, _BACKEND_WORDS)):
        count, rest = divmod(end - begin, 2 * WORD)
        if 0 < count <= _MAX_DEVICES and not rest:
            pointers = native.words(begin, 2 * count)
            if all(_COLLECTIVE_CONTEXT in native.class_of(counts) for counts in pointers[1::2]):
                return pointers[::2]
    return ()


@contextmanager
def _scratch_buffer(context: int) -> Iterator[int]:
    made, payload = native.slot(), native.slot()
    _create_buffer(made, context, payload, 1)
    native.expect(native.class_of(made[0]) == _BUFFER, "gloo's transport, which is not plain TCP,")
    try:
        _check_buffer_layout(made[0], ctypes.addressof(payload))
        yield made[0]
    finally:
        _delete_buffer(made[0])


def _check_buffer_layout(buffer: int, payload: int) -> None:
    vtable, data, size, context, counts = native.words(buffer, 5)
    _fail(buffer, b"layout check")
    native.expect(
        (vtable, data, size) == (native.vtable(_BUFFER), payload, 1)
        and native.class_of(context) == _CONTEXT
        and native.class_of(counts).startswith(f"St15_Sp_counted_ptrIP{_CONTEXT}")
        and native.read(buffer + _BUFFER_RECEIVED, 16) == struct.pack("4i", 0, -1, 0, -1)
        and native.word(buffer + _BUFFER_ERROR) == _exception(b"layout check"),
        "gloo's UnboundBuffer",
    )


@functools.cache
def _check_destructors() -> None:
    destructors = native.address_of(_DESTRUCTOR), native.address_of(_DELETING_DESTRUCTOR)
    native.expect(
        native.words(native.vtable(_BUFFER), 2) == destructors, "the vtable of gloo's UnboundBuffer"
    )
    _delete_with(_DELETING_DESTRUCTOR)  # This changes nothing, but shows that the entry can be written.
    os.register_at_fork(after_in_child=_free_buffers_again)


def _delete_with(destructor: str) -> None:
    native.write_constant(native.vtable(_BUFFER) + WORD, native.address_of(destructor))


def _free_buffers_again() -> None:
    if native.word(native.vtable(_BUFFER) + WORD) != native.address_of(_DELETING_DESTRUCTOR):
        _delete_with(_DELETING_DESTRUCTOR)


@functools.cache
def _exception(message: bytes) -> int:
    """Return a std::runtime_error that is never freed."""
    error = _allocate_exception(8 * WORD)
    _init_exception(error, native.address_of("_ZTISt13runtime_error"), 0)
    _make_runtime_error(error, message)
    _make_exception_ptr(native.slot(), error)  # This reference is never given back.
    return error


def _fail(buffer: int, message: bytes) -> None:
    pointer = native.slot()
    _make_exception_ptr(pointer, _exception(message))
    _fail_buffer(buffer, pointer)


def close(context: Context, message: bytes) -> None:
    """Close the connections. Every later operation that names a peer fails with `message`."""
    _fail_context(context.transport, _string(message))


def remember(context: Context) -> int:
    """Take a weak reference to the context, and return a number that no later context can get."""
    native.atomic_add(context.counts + _WEAK_COUNT, 1)
    return context.counts


def pin(context: Context) -> None:
    native.atomic_add(context.counts + _USE_COUNT, 1)


def is_alive(remembered: int) -> bool:
    return native.int32(remembered + _USE_COUNT) > 0


def waiters() -> list[Waiter]:
    return [waiter for tid in linux.threads(os.getpid()) if (waiter := waiter_in(tid))]


def waiter_in(tid: int) -> Waiter | None:
    call = native.syscall_of(tid)
    if call is None or call.number != native.SYS_FUTEX:
        return None
    futex, operation, _, deadline = call.arguments[:4]
    if not deadline:  # All of gloo's waits have a deadline, and a wait for a mutex has none.
        return None
    starts = [futex - futex % WORD - offset for offset in _BUFFER_CONDITIONS[::WORD]]
    heads = native.words(starts[-1], len(starts))[::-1]
    if native.vtable(_BUFFER) not in heads:
        return None
    buffer = starts[heads.index(native.vtable(_BUFFER))]
    seconds, nanoseconds = native.words(deadline, 2)
    clock = time.CLOCK_REALTIME if operation & _FUTEX_CLOCK_REALTIME else time.CLOCK_MONOTONIC
    waiter = Waiter(tid, buffer, counts_of(buffer), seconds + nanoseconds / 1e9, clock)
    # If the thread has moved on, the reads above may have been of freed memory.
    return waiter if native.syscall_of(tid) == call else None


def wake(waiter: Waiter, message: bytes) -> None:
    """Fail one wait, whose context must be closed. Only one thread at a time may call this.

    The wait can time out at any moment, and its thread then deletes the buffer. No lock or count prevents
    that, as taking one would itself be a write to the buffer. So from before the check until after the write,
    the vtable makes `delete` destruct a buffer without freeing it. Failing a destructed buffer does no harm:
    its mutex is intact, and its conditions have no waiters. Each buffer that any thread deletes in that time
    leaks its own few hundred bytes, but neither its payload nor its context.
    """
    try:
        _delete_with(_DESTRUCTOR)
        if waiter_in(waiter.tid) == waiter and not native.word(waiter.buffer + _BUFFER_ERROR):
            _fail(waiter.buffer, message)
    finally:
        _delete_with(_DELETING_DESTRUCTOR)


def counts_of(buffer: int) -> int:
    """Return the `Context.counts` of the context that a buffer belongs to."""
    return native.word(buffer + _BUFFER_CONTEXT + WORD)


def fields_of(work: int) -> tuple[int, ...]:
    return native.words(work, _WORK_WORDS)


def buffer_of(work: int) -> int:
    """Return the buffer of a point-to-point Work."""
    buffer = next((field for field in fields_of(work) if native.word(field) == native.vtable(_BUFFER)), 0)
    native.expect(bool(buffer), "gloo's point-to-point Work")
    return buffer
