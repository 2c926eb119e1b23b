"""Waiting for operations: in Python's `Work.wait`, and in C++, as DDP does.

No callback is hung on an operation's future. It would make gloo's threads take the GIL, which adds
deadlocks and aborts at exit that the program does not have. Instead the C++ code that waits is
bracketed, and the futures are looked at when it returns.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from faultlab.c10d import census, teardown_threads
from faultlab.c10d.taps.timeouts import Arguments, cap_argument
from faultlab.protocol import tap
from faultlab.protocol.observer import Call, Observer, Timeout, Wait
from faultlab.protocol.points import POINT_TO_POINT

_ISSUING = (
    *("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all"),
    *("reduce", "_reduce", "broadcast", "gather", "scatter", "barrier", "monitored_barrier", "send", "recv"),
)
_SETTLE_S = 2.0
_MOST_AWAITED = 64  # of the operations in flight, by a wait that does not say for which


@dataclass(eq=False, slots=True)
class _Thread:
    method_args: tuple[Any, ...] = ()  # while inside a method of ProcessGroup
    issued: Call | None = None  # lately
    waits_at_once: bool = False  # inside C++ that waits for what it issues


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


@dataclass(eq=False)
class _Flight:
    """An operation whose end only its future shows. A future, unlike a Work, pins no sockets."""

    observer: Observer
    call: Call
    future: Any
    wait: Wait | None = None
    waiter: int = 0


local = _Local()
flights: dict[Call, _Flight] = {}
# By Work. A WeakKeyDictionary would run three Python functions for each operation.
_calls: dict[weakref.ref[object], Call] = {}
_forget = _calls.pop


def install() -> None:
    for name in [name for name in vars(native.ProcessGroup) if name.startswith(_ISSUING)]:
        tap.replace(native.ProcessGroup, name, _issuing)
    tap.replace(native.Work, "wait", _waiting)
    tap.patch(torch._C.Future, "wait", on_any)
    tap.patch(torch.autograd, "_engine_run_backward", _bracket)
    tap.patch(dist, "_broadcast_coalesced", _waits_at_once)
    tap.patch(dist, "_verify_params_across_processes", _waits_at_once)
    tap.patch(native.Reducer, "_rebuild_buckets", _waits_at_once)


def in_flight() -> list[Call]:
    return [flight.call for flight in list(flights.values()) if not flight.future.done()]


def call_of(work: object) -> Call | None:
    return _calls.get(weakref.ref(work))


def work_of(call: Call | None) -> object | None:
    return next((work() for work, its in _calls.copy().items() if its is call), None)


def follow(observer: Observer, call: Call, boxed_work: Any) -> None:
    """For an operation just issued, on which no `Work.wait` need follow."""
    thread, flight = local.thread, _flight(observer, call, boxed_work)
    if thread.method_args:
        return
    observer.issued(call)
    if flight and thread.waits_at_once:
        _begin(flight)
    elif flight and torch._C._current_graph_task_id() != -1:
        # DDP queues the callback in which it waits after its last bucket, so this one runs first.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _begin(flight))


def look_at_flights() -> None:
    """Notes the oldest operations that have ended meanwhile."""
    while flights:
        flight = next(iter(_oldest(1)), None)
        if flight is None or not flight.future.done():
            return
        _land(flight)


def on_any(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Around a wait on a future or a tensor, which may stand for any operation in flight."""
    for flight in _oldest(_MOST_AWAITED):
        _begin(flight)
    return _bracket(observer, original, *args, **kwargs)


def _oldest(count: int) -> list[_Flight]:
    return list(itertools.islice(flights.values(), count))


def _flight(observer: Observer, call: Call, boxed_work: Any) -> _Flight | None:
    if call.op in POINT_TO_POINT or boxed_work is None:
        return None
    try:
        flight = flights[call] = _Flight(observer, call, native.Work.unbox(boxed_work).get_future())
    except (RuntimeError, AttributeError):  # this kind of Work has no future
        return None
    return flight


def _begin(flight: _Flight) -> None:
    if flight.wait is None and flight.call in flights:
        flight.waiter = threading.get_ident()
        flight.wait = flight.observer.wait(flight.call, flight.call.timeout)


def _land(flight: _Flight) -> None:
    if flights.pop(flight.call, None) is None:
        return
    if flight.wait is None:
        flight.observer.done(flight.call)
        return
    try:
        flight.future.value()
    except Exception as error:
        flight.wait.end("raised", error)
    else:
        flight.wait.end("completed")


def _bracket(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Ends the waits that began for this C++ code."""
    try:
        return original(*args, **kwargs)
    finally:
        for flight in list(flights.values()):
            if flight.wait is None or flight.waiter != threading.get_ident():
                continue
            if flight.future.done():
                _land(flight)
            else:
                wait, flight.wait = flight.wait, None
                wait.end("passed")


def _waits_at_once(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = local.thread
    thread.waits_at_once, thread.issued = True, None
    try:
        return _bracket(observer, original, *args, **kwargs)
    finally:
        thread.waits_at_once = False
        if thread.issued:
            _let_workers_finish()


def _let_workers_finish() -> None:
    """Having passed through Python here, C++'s own tensors now need the GIL to be freed, which gloo's
    worker does a moment after the wait is over. Were the program to drop DDP first, the two would deadlock.
    """
    workers = [thread for thread, name in census.native_thread_ids().items() if name == census.GLOO_WORKER]
    teardown_threads.settle(workers, _SETTLE_S)


def _issuing(method: Callable[..., Any]) -> Callable[..., Any]:
    """Only here are both known: the operation, and the Python object on which it will be waited."""

    @functools.wraps(method)
    def issue(*args: Any, **kwargs: Any) -> Any:
        try:
            if not (observer := tap and tap.observer):  # at shutdown, the module may be cleared
                return method(*args, **kwargs)
            thread = local.thread
            # A signal handler can issue an operation in the middle of another.
            outer, thread.issued, thread.method_args = thread.issued, None, args
            try:
                work = method(*args, **kwargs)
            finally:
                issued, thread.issued, thread.method_args = thread.issued, outer, ()
            if issued:
                _pair(observer, issued, work)
            return work
        except BaseException as error:
            tap.let_through(error)
            raise

    return issue


def _pair(observer: Observer, call: Call, work: object) -> None:
    if work is not None:
        _calls[weakref.ref(work, _forget)] = call
    if call.faults:
        observer.issued(call)
    if work is None:  # NCCL's blocking operations have no Work
        observer.done(call)


def _waiting(method: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(method)
    def wait(work: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if not (observer := tap and tap.observer):
                return method(work, *args, **kwargs)
            if (call := _calls.get(weakref.ref(work))) is None:
                return on_any(observer, method, work, *args, **kwargs)
            timeout = call.timeout
            if args or kwargs:
                timeout, (args, kwargs) = _timeout_of_wait(observer, call, (args, kwargs))
            if flights and (flight := flights.get(call)) and flight.wait is None:
                del flights[call]
            begun = observer.wait(call, timeout)
            try:
                completed = method(work, *args, **kwargs)
            except BaseException as error:
                begun.end("raised", error)
                raise
            begun.end("aborted" if completed is False else "completed")
            return completed
        except BaseException as error:
            tap.let_through(error)
            raise

    return wait


def _timeout_of_wait(
    observer: Observer, call: Call, arguments: Arguments
) -> tuple[Timeout | None, Arguments]:
    """A send or recv has no timeout but its wait's. A collective's own goes on running."""
    given, arguments = cap_argument(observer, arguments, 0)
    if given and (call.op in POINT_TO_POINT or not call.timeout or given.seconds < call.timeout.seconds):
        return given, arguments
    return call.timeout, arguments
