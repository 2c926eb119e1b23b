"""Abort in pure Python, for builds whose C++ ABI is unknown.

When a recv times out, gloo closes all of the group's connections. That fails every operation whose transfer
has not begun. For the others, `Work.wait` is made interruptible: the real wait moves to a helper thread, and
the program's thread can stop waiting for it.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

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
_aborts: "weakref.WeakKeyDictionary[dist.ProcessGroup, futures.Future[str]]" = weakref.WeakKeyDictionary()


def abort_group(group: dist.ProcessGroup, backend: Any, message: str) -> None:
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
    return _aborts.setdefault(group, futures.Future())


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
