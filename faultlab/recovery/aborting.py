"""Aborts a process group, or one of its operations, so that the threads that wait for it wake up.

NCCL and XCCL can abort themselves. A gloo group is aborted by closing its connections, which fails most
waits. The sweeper wakes the rest.

For a build of torch whose C++ ABI is unknown, there is a fallback in pure Python. When a recv times out, gloo
closes all of the group's connections. That fails every operation whose transfer has not begun. For the
others, `Work.wait` is made interruptible: the real wait moves to a helper thread, and the program's thread
can stop waiting for it.
"""

import atexit
import contextlib
import functools
import inspect
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from faultlab.c10d import backends, native
from faultlab.c10d.errors import ABORT_MARK
from faultlab.c10d.facts import SWEEPER_THREAD
from faultlab.recovery import gloo
from faultlab.system import linux

# The waiters of an aborted group get a RuntimeError with this message.
MESSAGE = f"The process group was {ABORT_MARK}".encode()
_WRAPPER_WORDS = 20  # The two backends of a ProcessGroupWrapper lie within this many words.
# The sweeper looks often just after an abort, when new waits are most likely, and then less often.
_EAGER_PAUSE_S = 0.003
_EAGER_FOR_S = 1.0
_IDLE_PAUSE_S = 0.025

# Each listener is called with the group or the Work, just before it is aborted.
listeners: list[Callable[[object], None]] = []
# The value is the group's `_generation` when it was aborted.
_aborted_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, str]" = weakref.WeakKeyDictionary()
# An aborted recv's payload may still come, and the connection blocks if its buffer is gone by then.
_aborted_works: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[dist.Work]]" = weakref.WeakKeyDictionary()


@dataclass
class _Aborted:
    message: bytes
    group_id: int  # A reference would keep the group alive.
    used_at_s: float


class _Sweeper:
    """Wakes the waits that closing a group's connections does not reach, including those that begin later.

    Such a wait is an any-source recv, or a wait for a half-transferred payload. A thread looks for them for
    as long as an aborted group can be used: until the group is gone or, if something pins it, until a while
    after it was destroyed.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # `gloo.wake` is safe in only one thread at a time.
        self.lock = threading.RLock()
        self._aborted: dict[int, _Aborted] = {}
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._eager_until_s = 0.0

    def abort(self, contexts: list[gloo.Context], message: bytes, group_id: int = 0) -> None:
        with self.lock:
            for context in contexts:
                gloo.close(context, message)
                self._aborted[gloo.remember(context)] = _Aborted(message, group_id, time.monotonic())
            self._eager_until_s = time.monotonic() + _EAGER_FOR_S
            self._sweep()
            if self._thread is None and not self._stopping.is_set():
                thread = threading.Thread(target=self._run, name=SWEEPER_THREAD, daemon=True)
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        """End the thread. If it lived on at interpreter shutdown, a FileStore's file might not be removed."""
        self._stopping.set()
        if thread := self._thread:
            thread.join(timeout=1)

    def _run(self) -> None:
        linux.name_this_thread(SWEEPER_THREAD.encode())  # The virtual clock knows its polling by this name.
        while True:
            eager = time.monotonic() < self._eager_until_s
            stopping = self._stopping.wait(_EAGER_PAUSE_S if eager else _IDLE_PAUSE_S)
            with self.lock:
                self._sweep()
                self._forget_unused()
                if stopping or not self._aborted:
                    self._thread = None
                    return

    def _sweep(self) -> None:
        for waiter in gloo.waiters():
            if aborted := self._aborted.get(waiter.counts):
                aborted.used_at_s = time.monotonic()
                gloo.wake(waiter, aborted.message)

    def _forget_unused(self) -> None:
        # This is one step under the GIL, and keeps no reference.
        registered = set(map(id, c10d._world.pg_map))
        for counts, aborted in list(self._aborted.items()):
            if aborted.group_id in registered:
                aborted.used_at_s = time.monotonic()
            if not gloo.is_alive(counts) or time.monotonic() > aborted.used_at_s + _EAGER_FOR_S:
                del self._aborted[counts]


sweeper = _Sweeper()
atexit.register(sweeper.stop)
os.register_at_fork(after_in_child=sweeper.reset)


def abort(group_or_work: "dist.ProcessGroup | dist.Work | None" = None) -> None:
    """Wake this process's waiters on a group (by default, the default group) or on one operation.

    The waiters of a group, present and future, get a RuntimeError that says "aborted by faultlab.recovery".
    For a send or recv, `wait()` returns False and the group stays usable. A collective cannot end alone, so
    its group is aborted. A destroyed group or a finished Work is left as it is.
    """
    target: object = c10d._world.default_pg if group_or_work is None else group_or_work
    if isinstance(target, dist.ProcessGroup):
        _abort_group(target)
    elif isinstance(target, dist.Work):
        _abort_work(target)
    elif target is not None and target is not dist.GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"abort() takes a ProcessGroup or a Work, not {type(target).__name__}")


def prepare_fallback() -> None:
    """On an unknown build, install the pure-Python method, which must be in place before a wait begins."""
    if native.why_unknown():
        make_waits_interruptible()


def registered_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def interrupt(group: dist.ProcessGroup) -> None:
    """Abort the group's backends without telling the listeners."""
    for backend in _backends(group):
        if backends.named(backend.name()).aborts_itself:
            backend.abort()
        elif _is_gloo(backend):
            try:
                sweeper.abort(_contexts(backend), MESSAGE, id(group))
            except native.UnknownBuild as reason:
                _abort_group_in_python(group, getattr(backend, "wrapped_pg", backend), MESSAGE.decode())
                _warn_of_fallback(reason)


def interrupt_all() -> None:
    """Abort every group. NCCL's aborts would wait for each other, so they are issued as one batch."""
    groups = registered_groups()
    used = [backend for group in groups for backend in _backends(group)]
    batching = next((backend for backend in used if hasattr(backend, "_group_start")), None)
    if batching is not None:
        batching._group_start()
    try:
        for group in reversed(groups):
            with contextlib.suppress(RuntimeWarning):  # The fallback warns, and warnings may be errors.
                interrupt(group)
    finally:
        if batching is not None:
            batching._group_end()


def uses_gloo(group: dist.ProcessGroup) -> bool:
    return any(map(_is_gloo, _backends(group)))


def _is_gloo(backend: Any) -> bool:
    return backends.named(backend.name()) is backends.GLOO


def _generation(group: dist.ProcessGroup) -> str:
    """Return a text that changes when a gloo group is reconfigured, which ends the effect of an abort."""
    used = (b for b in _backends(group) if _is_gloo(b) and getattr(b, "supports_reconfigure", False))
    return "".join(backend.get_reconfigure_handle() for backend in used)


def _abort_group(group: dist.ProcessGroup) -> None:
    # A group that was destroyed while an operation was in flight still has waiters.
    if group not in c10d._world.pg_map and not _has_waiters(group):
        return
    names = [backend.name() for backend in _backends(group)] or [type(group).__name__]
    for backend in map(backends.named, names):
        if not (backend is backends.GLOO or backend.aborts_itself):
            raise NotImplementedError(f"abort() supports gloo, NCCL and XCCL groups, not {backend.name!r}")
    with sweeper.lock:
        if _aborted_groups.get(group) != (generation := _generation(group)):
            _announce(group)
            _aborted_groups[group] = generation
        interrupt(group)


def _has_waiters(group: dist.ProcessGroup) -> bool:
    try:
        counts = {context.counts for context in _group_contexts(group)}
        return bool(counts) and any(waiter.counts in counts for waiter in gloo.waiters())
    except native.UnknownBuild:
        return False


def _abort_work(work: dist.Work) -> None:
    if work.is_completed():
        return
    try:
        _abort_work_natively(work)
    except native.UnknownBuild as reason:
        operation = operations.get(work)
        if operation is None:
            raise NotImplementedError(
                f"abort() cannot reach this Work, as {reason}: abort its group"
            ) from None
        group = operation.group()
        if operation.is_transfer:
            _abort_transfer(work, group, lambda: operation.aborted.set_result(None))
            _warn_of_fallback(reason)
        elif group is not None:
            _abort_group(group)


def _abort_work_natively(work: dist.Work) -> None:
    native.require()
    address = native.pointer_of(work)
    kind = native.class_of(address)
    if transfer := gloo.TRANSFERS.get(kind):
        buffer = gloo.buffer_of(address)
        group = _group_with(lambda context: context.counts == gloo.counts_of(buffer))
        # is_completed() stays False until wait() has returned, however long ago the payload came.
        if native.int32(buffer + transfer.completions) == 0:
            _abort_transfer(work, group, lambda: transfer.abort(address))
    elif "Async" in kind:
        fields = gloo.fields_of(address)
        if group := _group_with(lambda context: context.collective in fields):
            _abort_group(group)
    else:
        raise NotImplementedError("abort() supports only gloo's own Work objects: abort the group instead")


def _abort_transfer(work: dist.Work, group: dist.ProcessGroup | None, end_wait: Callable[[], object]) -> None:
    with sweeper.lock:
        if group is not None and work not in _aborted_works.setdefault(group, []):
            _announce(work)
            _aborted_works[group].append(work)
            end_wait()


def _announce(target: object) -> None:
    for listener in list(listeners):
        listener(target)


def _group_with(test: Callable[[gloo.Context], bool]) -> dist.ProcessGroup | None:
    return next((group for group in registered_groups() if any(map(test, _group_contexts(group)))), None)


def _backends(group: dist.ProcessGroup) -> list[Any]:
    by_device = (group._get_backend(torch.device(device)) for device in group._device_types)
    return list({id(backend): backend for backend in by_device}.values())


def _group_contexts(group: dist.ProcessGroup) -> list[gloo.Context]:
    return [context for backend in filter(_is_gloo, _backends(group)) for context in _contexts(backend)]


def _contexts(backend: object) -> list[gloo.Context]:
    native.require()
    addresses = [native.pointer_of(backend)]
    if native.class_of(addresses[0]) == "N4c10d19ProcessGroupWrapperE":
        # With TORCH_DISTRIBUTED_DEBUG=DETAIL, operations also wait on a backend that Python cannot see.
        fields = native.words(addresses[0], _WRAPPER_WORDS)
        addresses = [field for field in fields if native.class_of(field) == gloo.BACKEND][:2]
        native.expect(len(addresses) == 2, "ProcessGroupWrapper")
    return [context for address in addresses for context in gloo.contexts_of(address)]


def _warn_of_fallback(reason: Exception) -> None:
    warnings.warn(
        f"faultlab.recovery.abort fell back to pure Python, as {reason} (torch {torch.__version__}). "
        "An operation in mid-transfer can hold up DDP and destroy_process_group() until its timeout.",
        RuntimeWarning,
        stacklevel=1,
    )


# The rest of this module is the fallback in pure Python.

_UNUSED_TAG = 0x7FAB0127
_TRANSFERS = ("send", "recv")
_COLLECTIVES = ("all", "broadcast", "barrier", "monitored_barrier", "gather", "scatter", "reduce")
_FINISHED_WITHIN_S = 0.02  # The wait of a finished transfer returns within this time.


@dataclass
class Operation:
    group: "weakref.ref[dist.ProcessGroup]"
    is_transfer: bool
    aborted: "futures.Future[None]" = field(default_factory=futures.Future)


# The gloo operations that Python has issued since `make_waits_interruptible`.
operations: "weakref.WeakKeyDictionary[dist.Work, Operation]" = weakref.WeakKeyDictionary()
# Each future ends when its group is aborted, with the error message for the waiters.
# It is found by the group's `_generation`.
_aborts: "weakref.WeakKeyDictionary[object, dict[str, futures.Future[str]]]" = weakref.WeakKeyDictionary()


def _abort_group_in_python(group: dist.ProcessGroup, backend: Any, message: str) -> None:
    with suppress(futures.InvalidStateError):
        _abort_of(group).set_result(message)
    with suppress(RuntimeError):
        # A recv from a named peer that is already gone would fail without timing out. Calling the backend
        # bypasses the dispatcher, so no observer takes this recv for the program's.
        work = backend.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG)
        inspect.unwrap(dist.Work.wait)(work, timedelta(milliseconds=1))


@functools.cache
def make_waits_interruptible() -> None:
    for name in list(vars(dist.ProcessGroup)):
        if name.lstrip("_").startswith(_TRANSFERS + _COLLECTIVES) and not name.endswith("__"):
            issue = _tracking(getattr(dist.ProcessGroup, name), is_transfer=name.startswith(_TRANSFERS))
            setattr(dist.ProcessGroup, name, issue)
    dist.Work.wait = _interruptible(dist.Work.wait)  # type: ignore[method-assign]


def _abort_of(group: dist.ProcessGroup) -> "futures.Future[str]":
    return _aborts.setdefault(group, {}).setdefault(_generation(group), futures.Future())


def _tracking(issue: Callable[..., Any], *, is_transfer: bool) -> Callable[..., Any]:
    @functools.wraps(issue)
    def tracked(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        try:
            work = issue(group, *args, **kwargs)
        except RuntimeError as error:
            if _abort_of(group).done():
                raise RuntimeError(_abort_of(group).result()) from error
            raise
        if type(work) is dist.Work and group._get_backend_name() == "gloo":
            operations[work] = Operation(weakref.ref(group), is_transfer)
        return work

    return tracked


def _interruptible(wait: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(wait)
    def interruptible(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        operation = operations.get(work)
        group = operation.group() if operation else None
        if operation is None or group is None:
            return wait(work, *args, **kwargs)
        group_abort = _abort_of(group)
        del group  # A wait must not pin the group.
        ended = _in_helper_thread(functools.partial(wait, work, *args, **kwargs))
        either: list[futures.Future[Any]] = [ended, group_abort, operation.aborted]
        futures.wait(either, return_when=futures.FIRST_COMPLETED)  # The operation's timeout bounds this.
        futures.wait([ended], _FINISHED_WITHIN_S)
        if ended.done() and ended.exception() is None:
            # A collective is waited for again here, because its wait also orders this thread's CUDA stream.
            return ended.result() if operation.is_transfer else inspect.unwrap(wait)(work) is not False
        if group_abort.done():
            raise RuntimeError(group_abort.result())
        return False if operation.aborted.done() else ended.result()

    return interruptible


def _in_helper_thread(wait: Callable[[], bool]) -> "futures.Future[bool]":
    ended: futures.Future[bool] = futures.Future()

    def run() -> None:
        try:
            ended.set_result(wait())
        except Exception as error:
            ended.set_exception(error.with_traceback(None))

    threading.Thread(target=run, name="faultlab-wait", daemon=True).start()
    return ended
