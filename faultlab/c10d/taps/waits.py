"""Follows an operation until the program has waited for it: in Python's `Work.wait`, or in C++ as DDP does.

A wait in Python is simply wrapped. A wait in C++ cannot be, and a callback on the operation's future would
make gloo's threads take the GIL, which adds deadlocks and aborts at exit that the program does not have. So
such an operation is kept in `flights`, the C++ code that may wait for it is wrapped, and its future is
checked when that code returns.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from faultlab.c10d import census
from faultlab.c10d.taps import streams, unobserved
from faultlab.c10d.taps.timeouts import Arguments, cap_argument
from faultlab.observe import sites, tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import ObservedCall, Observer, OpenWait, Timeout
from faultlab.protocol import events
from faultlab.protocol.points import POINT_TO_POINT

_MAX_AWAITED = 64  # A wait that names no operation is recorded for at most this many.


@dataclass(eq=False, slots=True)
class _Thread:
    method_args: tuple[Any, ...] = ()  # These are set while the thread is inside a method of ProcessGroup.
    issuing: ObservedCall | None = None  # The operation that the thread has last begun to issue.
    issued: ObservedCall | None = None  # The thread's latest operation.
    waits_at_once: bool = False  # The thread is inside C++ code that waits for what it issues.
    hooked: list[_InFlight] | None = None  # Inside a comm hook of DDP, this lists what the hook has issued.


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


@dataclass(eq=False)
class _InFlight:
    """An operation whose end only its future shows. Unlike a Work, a future pins no sockets."""

    observer: Observer
    call: ObservedCall
    future: Any  # This is None if the call has a `progress`, as NCCL's futures are complete from the start.
    wait: OpenWait | None = None
    waiter: int = 0

    def is_over(self) -> bool:
        return self.call.progress.is_over() if self.call.progress else _is_done(self.future)


local = _Local()
flights: dict[ObservedCall, _InFlight] = {}
# The key is the Work. A WeakKeyDictionary would run three Python functions for each operation.
_calls: dict[weakref.ref[object], ObservedCall] = {}
_in_backward: dict[int, FrameType] = {}  # The key is the thread that called `backward`.
_forget = _calls.pop
# These are the originals. The taps and the simulation would take calls of them for the program's.
_wait, _future_of, _is_done = native.Work.wait, native.Work.get_future, torch._C.Future.done


def install() -> None:
    for name in [name for name in vars(native.ProcessGroup) if name.startswith(unobserved.ISSUING)]:
        tap.replace(native.ProcessGroup, name, _issuing)
    tap.replace(native.Work, "wait", _waiting)
    tap.patch(torch.autograd, "_engine_run_backward", _backward)
    sites.works_for = lambda: _in_backward.get(_caller_of_backward())
    tap.patch(dist, "_broadcast_coalesced", _waiting_and_freeing)
    tap.patch(dist, "_verify_params_across_processes", _waiting_and_freeing)
    tap.patch(native.Reducer, "_rebuild_buckets", _waiting_and_freeing)
    # A static graph calls this in its first step.
    tap.patch(native.Reducer, "_delay_all_reduce", _waiting_for_all)
    tap.patch(dist, "_register_comm_hook", _register_comm_hook)


def in_flight() -> list[ObservedCall]:
    return [flight.call for flight in list(flights.values()) if not flight.is_over()]


def is_for_ddp() -> bool:
    """Return whether this thread is issuing an operation on a bucket of DDP's gradients."""
    thread = local.thread
    is_native = not (thread.method_args or thread.waits_at_once)
    return thread.hooked is not None or (is_native and torch._C._current_graph_task_id() != -1)


def call_of(work: object) -> ObservedCall | None:
    return _calls.get(weakref.ref(work))


def work_of(call: ObservedCall | None) -> object | None:
    return next((work() for work, issued in _calls.copy().items() if issued is call), None)


def wait_for(
    observer: Observer, call: ObservedCall, block: Callable[[], Any], timeout: Timeout | None = None
) -> Any:
    """Call `block`, which is known to wait for `call`, and record the wait."""
    if flights and (flight := flights.get(call)) and flight.wait is None:
        flights.pop(call, None)
    timeout = timeout or call.timeout
    begun = streams.begin(observer, call, timeout) if call.progress else observer.wait(call, timeout)
    try:
        result = block()
    except BaseException as error:
        begun.end("raised", error)
        raise
    begun.end("aborted" if result is False else "completed")
    return result


def wait_now(observer: Observer, call: ObservedCall, boxed_work: Any) -> None:
    """Wait for an operation ahead of the program. The program's own wait then gets any error."""
    if boxed_work is not None:
        with contextlib.suppress(RuntimeError):
            wait_for(observer, call, functools.partial(_wait, native.Work.unbox(boxed_work)))


def wait_for_any(
    observer: Observer, original: Callable[..., Any], *args: Any, sure: Sequence[ObservedCall] = ()
) -> Any:
    """Call `original`, which waits for the calls in `sure` and possibly for any other operation in flight."""
    # Whether a stream has waited for an operation does not show when the wait returns.
    possible = [flight for flight in _oldest(_MAX_AWAITED) if not flight.call.progress]
    certain = [flight for flight in map(flights.get, sure) if flight]
    for flight in certain + possible:
        _begin(flight)
    return _call_and_end_waits(observer, original, *args)


def wait_for_unknown(
    what: str, observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `original`, which may also wait for an operation that was never seen."""
    return wait_for_any(observer, lambda: unobserved.timed(what, observer, original, *args, **kwargs))


# Waits in Python


def _issuing(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of ProcessGroup to link its operation to its Work. Only here are both known."""
    method = on_behalf(original)

    @functools.wraps(original)
    def issue(*args: Any, **kwargs: Any) -> Any:
        try:
            if not (observer := tap and tap.observer):  # At shutdown, the module may have been cleared.
                return method(*args, **kwargs)
            thread = local.thread
            # A signal handler can issue an operation in the middle of another.
            outer, thread.issued, thread.method_args = thread.issued, None, args
            try:
                work = method(*args, **kwargs)
            finally:
                issued, thread.issued, thread.method_args = thread.issued, outer, ()
            if issued and issued.progress and issued.progress.is_blocking:
                if work is None or issued.hides_work:
                    return None
                _calls[weakref.ref(work, _forget)] = issued  # nccl2's barrier blocks the host in its Work.
                return work
            if issued:
                _pair(observer, issued, work)
            return work
        except BaseException as error:
            tap.let_through(error, functools.partial(method, *args, **kwargs))
            raise

    return issue


def _pair(observer: Observer, call: ObservedCall, work: object) -> None:
    if work is not None:
        _calls[weakref.ref(work, _forget)] = call
    if call.faults:
        observer.issued(call)
    if work is None and not call.progress:
        observer.done(call)


def _waiting(original: Callable[..., bool]) -> Callable[..., bool]:
    method = on_behalf(original)

    @functools.wraps(original)
    def wait(work: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if not (observer := tap and tap.observer):
                return method(work, *args, **kwargs)
            if (call := _calls.get(weakref.ref(work))) is None:
                if batch := streams.batches.get(work):
                    return _wait_for_batch(observer, batch, method, work, (args, kwargs))
                return wait_for_unknown("a Work", observer, method, work, *args, **kwargs)
            timeout = call.timeout
            if args or kwargs:
                timeout, (args, kwargs) = _timeout_of_wait(observer, call, (args, kwargs))
            return wait_for(observer, call, functools.partial(method, work, *args, **kwargs), timeout)
        except BaseException as error:
            tap.let_through(error, functools.partial(method, work, *args, **kwargs))
            raise

    return wait


def _wait_for_batch(
    observer: Observer,
    calls: list[ObservedCall],
    method: Callable[..., bool],
    work: object,
    arguments: Arguments,
) -> Any:
    """Wait for the one Work that the operations of a batch share, as after `batch_isend_irecv`."""
    timeout, (args, kwargs) = _timeout_of_wait(observer, calls[0], arguments)
    for call in calls:
        flights.pop(call, None)
    begun = [streams.begin(observer, call, timeout) for call in calls]
    try:
        result = method(work, *args, **kwargs)
    except BaseException as error:
        for wait in begun:
            wait.end("raised", error)
        raise
    try:
        while begun:
            begun.pop(0).end("completed")
    finally:  # A fault that fires after one of the waits may raise.
        for wait in begun:
            wait.end("completed")
    return result


def _timeout_of_wait(
    observer: Observer, call: ObservedCall, arguments: Arguments
) -> tuple[Timeout | None, Arguments]:
    """Return the timeout of a wait. A send or recv has no other, whereas a collective's own keeps running."""
    given, arguments = cap_argument(observer, arguments, 0)
    if given and (call.op in POINT_TO_POINT or not call.timeout or given.seconds < call.timeout.seconds):
        return given, arguments
    return call.timeout, arguments


# Operations in flight


def follow(observer: Observer, call: ObservedCall, boxed_work: Any) -> None:
    """Keep track of an operation that has just been issued, and that no `Work.wait` need follow."""
    thread, flight = local.thread, _flight(observer, call, boxed_work)
    if not thread.method_args:
        observer.issued(call)
    if flight and thread.hooked is not None:
        thread.hooked.append(flight)
    elif flight and not thread.method_args:
        _expect_native_wait(flight)


def finish_ended_flights() -> None:
    """Finish the oldest operations in flight, if they have ended meanwhile."""
    while flights:
        flight = next(iter(_oldest(1)), None)
        if flight is None or not flight.is_over():
            return
        _finish(flight)


def _oldest(count: int) -> list[_InFlight]:
    return list(itertools.islice(flights.values(), count))


def _flight(observer: Observer, call: ObservedCall, boxed_work: Any) -> _InFlight | None:
    if call.op in POINT_TO_POINT or boxed_work is None:
        return None
    future = None
    if not call.progress:
        try:
            # The backend's own future ends with the operation. The simulation's may end later.
            work = native.Work.unbox(boxed_work)
            future = _future_of(work) if type(work) is native.Work else work.get_future()
        except (RuntimeError, AttributeError):  # This kind of Work has no future.
            return None
    flight = flights[call] = _InFlight(observer, call, future)
    return flight


def _begin(flight: _InFlight, waiter: int | None = None) -> None:
    if flight.wait is None and flight.call in flights:
        flight.waiter = waiter or threading.get_ident()
        flight.wait = streams.begin(flight.observer, flight.call, flight.call.timeout)


def _finish(flight: _InFlight, failure: BaseException | None = None) -> None:
    if flights.pop(flight.call, None) is None:
        return
    if flight.wait is None:
        flight.observer.done(flight.call)
        return
    if flight.call.progress:
        flight.wait.end("raised" if failure else "completed", failure)
        return
    try:
        flight.future.value()
    except Exception as error:
        flight.wait.end("raised", error)
    else:
        flight.wait.end("completed")


# Waits in C++


def _expect_native_wait(flight: _InFlight) -> None:
    if local.thread.waits_at_once:
        _begin(flight)
    elif torch._C._current_graph_task_id() != -1:
        # DDP queues the callback in which it waits after its last bucket, so this one runs first.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _begin_after_backward(flight))


def _backward(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.get_ident()
    is_nested = thread in _in_backward or torch._C._current_graph_task_id() != -1
    if not is_nested:
        _in_backward[thread] = sys._getframe()
    try:
        return _call_and_end_waits(observer, original, *args, **kwargs)
    finally:
        if not is_nested:
            del _in_backward[thread]


def _caller_of_backward() -> int:
    """Return the thread that this one works for, as autograd's GPU threads do for a caller of `backward`."""
    callers = list(_in_backward)
    is_autograd_thread = len(callers) == 1 and torch._C._current_graph_task_id() != -1
    return callers[0] if is_autograd_thread else threading.get_ident()


def _begin_after_backward(flight: _InFlight) -> None:
    if flight.call in flights:
        _begin(flight, _caller_of_backward())
    elif flight.wait is None:  # The operation ended while the backward pass went on.
        flight.observer.emit(events.Awaited, call=flight.call.n)


def _register_comm_hook(
    observer: Observer, original: Callable[..., None], reducer: object, state: object, comm_hook: Any
) -> None:
    original(reducer, state, tap.wrapped(comm_hook, _run_comm_hook))


def _run_comm_hook(observer: Observer, hook: Callable[..., Any], /, *args: Any) -> Any:
    """Run a comm hook. DDP waits for a hook's operations as it does for its own."""
    thread = local.thread
    issued = thread.hooked = []
    try:
        future = hook(*args)
    finally:
        thread.hooked = None
    for flight in issued:
        _expect_native_wait(flight)
    return future


def _call_and_end_waits(
    observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call C++ code, and then end the waits that were begun for it."""
    try:
        return original(*args, **kwargs)
    except dist.DistError as error:
        _end_own_waits(error)
        raise
    finally:
        _end_own_waits(None)


def _end_own_waits(failure: BaseException | None) -> None:
    for flight in list(flights.values()):
        if flight.wait is None or flight.waiter != threading.get_ident():
            continue
        if flight.call.progress or flight.is_over():
            try:
                _finish(flight, failure)
            except BaseException:  # A fault fired after this operation. The others are over all the same.
                _end_own_waits(failure)
                raise
        else:
            wait, flight.wait = flight.wait, None
            wait.end("passed")


def _waiting_for_all(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call C++ code that waits for every operation that it issues."""
    thread = local.thread
    thread.waits_at_once = True
    try:
        return _call_and_end_waits(observer, original, *args, **kwargs)
    finally:
        thread.waits_at_once = False


def _waiting_and_freeing(
    observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call C++ code that waits for every operation that it issues, and then frees the tensors.

    Those tensors have passed through Python in the taps, so freeing them needs the GIL. gloo's worker frees
    them just after the wait. If the program dropped DDP first, the two would deadlock, so the workers are
    given time to finish.
    """
    thread = local.thread
    thread.issued = None
    try:
        return _waiting_for_all(observer, original, *args, **kwargs)
    finally:
        if thread.issued:
            census.wait_for_idle_workers()
