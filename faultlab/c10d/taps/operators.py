"""Catches every communication operation at torch's dispatcher, so that those of DDP and FSDP2 count too.

Each `c10d::` operator gets a kernel at the BackendSelect key. The kernel arrives at the operator's point,
applies the faults that are due, and passes the call on. This is a rank's hottest path, so a call is first
reduced to a cheap key, and is described in full only when its key is new.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from faultlab.c10d import backends
from faultlab.c10d.taps import corruption, groups, indirect_waits, stand_ins, streams, waits
from faultlab.c10d.wrappers import wrapper_of
from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.library import Watchdog
from faultlab.observe.observer import Detail, GroupView, ObservedCall, Observer

POINTS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "broadcast_": "broadcast",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "reduce_": "reduce",
    "gather_": "gather",
    "gather_into_tensor_": "gather",  # This exists from torch 2.14 on.
    "scatter_": "scatter",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
_PLAIN_ARGUMENTS = {
    "root_rank": "root",
    "src": "peer",
    "dst": "peer",
    "tag": "tag",
    "input_split_sizes": "splits",
    "output_split_sizes": "out_splits",
}
# DDP copies the output of these in C++ as soon as it has waited, so `corrupt` must get there first.
_BUCKETED = ("all_reduce", "broadcast")
_REDUCE_NAMES = {kind.value: name for name, kind in native.ReduceOp.RedOpType.__members__.items()}
_ONWARDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_META = torch._C.DispatchKey.Meta
_unbox_group = native.ProcessGroup.unbox

_libraries: list[torch.library.Library] = []  # A kernel lasts only as long as its library.


class Backend:
    """Carries out the operations below the taps. Simulated GPUs put a subclass in its place."""

    def operator(self, name: str, point: str, operator: Any) -> Callable[..., Any]:
        return on_behalf(operator._handle.redispatch_boxed)  # type: ignore[no-any-return]

    def wait_tensor(self) -> Callable[..., Any]:
        return on_behalf(torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed)

    def watchdog(self) -> Watchdog | None:
        return None

    def note_timeout(self, store: str) -> None:
        """Learn that an operation has timed out on a rank that uses this store."""

    def stop_waiting_for_peers(self) -> None:
        """Let a group be destroyed whatever its other members are doing."""


backend = Backend()


def install() -> None:
    for name, point in POINTS.items():
        if hasattr(torch.ops.c10d, name):
            operator = Operator(name, point, getattr(torch.ops.c10d, name).default)
            _register("c10d", name, operator.kernel)
        else:
            tap.missing.add(f"c10d::{name}")
    redispatch = backend.wait_tensor()
    wait_tensor = tap.wrapped(
        lambda keys, *args: redispatch(keys & _ONWARDS, *args), indirect_waits.wait_tensor
    )
    _register("_c10d_functional", "wait_tensor", wait_tensor)


def _register(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, kernel, "BackendSelect", with_keyset=True)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if not isinstance(value, list):
        return [value]
    if value and isinstance(value[0], list):
        return [tensor for inner in value for tensor in inner]
    return value


def _layout(value: Any) -> tuple[Any, ...]:
    """Return the tensors' dtype followed by the shape of each, or nothing if there are no tensors."""
    if type(value) is list and len(value) == 1 and type(only := value[0]) is not list:
        return only.dtype, only.shape
    tensors = tensors_in(value)
    return (tensors[0].dtype, *[tensor.shape for tensor in tensors]) if tensors else ()


def _hashable(value: Any) -> Hashable:
    return tuple(value) if type(value) is list else value


def _reduction(boxed: Any, method_args: tuple[Any, ...]) -> int | None:
    """Return the kind of a reduction, from the caller's options if possible: asking `boxed` takes 10 µs.

    A ReduceOp's hash is its kind's number, which `.op` would first wrap in a new object.
    """
    if method_args and hasattr(method_args[-1], "reduceOp"):
        return hash(method_args[-1].reduceOp)
    try:
        return int(boxed.op())
    except AttributeError:  # Older releases, such as 2.9, do not tell.
        return None


def _with(args: tuple[Any, ...], position: int, value: object) -> tuple[Any, ...]:
    return (*args[:position], value, *args[position + 1 :])


class Operator:
    """Observes one operator. It finds the positions of the arguments in the operator's schema."""

    def __init__(self, name: str, point: str, operator: Any) -> None:
        self._name, self._point, self._redispatch = name, point, backend.operator(name, point, operator)
        arguments = operator._schema.arguments
        at = {argument.name: position for position, argument in enumerate(arguments)}
        self._defaults = tuple(argument.default_value for argument in arguments)
        self._group = at["process_group"]
        self._inputs = next((at[n] for n in at if n.startswith("input") or n == "tensors"), None)
        self._outputs = next((at[n] for n in at if n.startswith("output")), None)
        self._plain = tuple((detail, at[n]) for n, detail in _PLAIN_ARGUMENTS.items() if n in at)
        self._reduce, self._timeout, self._async = at.get("reduce_op"), at.get("timeout"), at.get("async_op")
        self._peer = at.get("dst", at.get("src"))
        self._returns = len(operator._schema.returns)

    def kernel(self, keys: Any, *args: Any) -> Any:
        try:
            if keys.has(_META):  # Meta tensors, including fake ones, are never sent.
                return self._redispatch(keys & _ONWARDS, *args)
            return self._observe(keys & _ONWARDS, args)
        except BaseException as error:
            tap.let_through(error)
            raise

    def _observe(self, keys: Any, args: tuple[Any, ...]) -> Any:
        if (observer := tap.observer) is None:
            return self._redispatch(keys, *args)
        args += self._defaults[len(args) :]  # The dispatcher leaves out trailing defaults.
        thread = waits.local.thread
        if waits.flights:
            waits.finish_ended_flights()
        key, method_args = self._key(args, thread.method_args), thread.method_args
        view = groups.views.get(method_args[0] if method_args else _unbox_group(args[self._group]))
        route = self._route(view.backends, args) if view and view.backends else ()
        key += route
        call = thread.issuing = observer.arrive(self._point, lambda: self._detail(key), key, view)
        if call is None:
            return self._redispatch(keys, *args)
        call.timeout = view.timeout if view else None
        if self._timeout is not None and args[self._timeout] > 0:
            call.timeout = observer.capped(args[self._timeout] / 1000)
            args = _with(args, self._timeout, round(call.timeout.seconds * 1000))
        if call.instead:
            return self._leave_out(observer, call, args)
        if call.corruptions or call.faults:
            self._corrupt(observer, call, args)
        if not self._returns:  # monitored_barrier blocks in the operator itself.
            return observer.perform(call, functools.partial(self._redispatch, keys, *args))
        if view and route and route[0] and route[0].is_queued:
            if not self._has_timeout(view, args, is_blocking=not route[1]):
                call.timeout = None
            streams.track_progress(observer, call, self._device(args), is_blocking=not route[1])
            lacks_work = not (route[1] or route[0].always_returns_work)
            call.hides_work = lacks_work and call.progress is not None and call.progress.needs_work
        if progress := call.progress:
            if call.hides_work and self._async is not None:
                args = _with(args, self._async, True)
            result = streams.issue(observer, call, progress, functools.partial(self._redispatch, keys, *args))
            if progress.is_blocking:
                thread.issued = call
                return result
        else:
            try:
                result = self._redispatch(keys, *args)
            except Exception as error:
                observer.wait(call, call.timeout).end("raised", error)  # A send to a closed peer fails here.
                raise
        work = result[1] if self._returns == 2 else result
        if (
            call.corrupt_output
            and self._point in _BUCKETED
            and (not method_args or thread.hooked is not None)
        ):
            waits.wait_now(observer, call, work)
        thread.issued = call
        if not method_args:
            indirect_waits.note_tensors(call, tensors_in(args[0]))
        if not method_args or (self._async is not None and args[self._async]):
            waits.follow(observer, call, work)
        return result

    def _device(self, args: tuple[Any, ...]) -> torch.device:
        """Return the device that selects the backend. A barrier is given a tensor only for that purpose."""
        places = (at for at in (self._inputs, self._outputs, 0) if at is not None)
        return next((tensor.device for at in places for tensor in tensors_in(args[at])), torch.device("cpu"))

    def _route(
        self, by_device: dict[str, backends.Backend], args: tuple[Any, ...]
    ) -> tuple[backends.Backend | None, bool]:
        """Return the backend, and whether it queues the operation and leaves the waiting to the caller."""
        backend = by_device.get(self._device(args).type)
        is_blocking = self._async is not None and not args[self._async] and not streams.is_batching()
        return backend, backend is not None and backend.is_queued and not is_blocking

    def _has_timeout(self, view: GroupView, args: tuple[Any, ...], *, is_blocking: bool) -> bool:
        """Return whether anything ends a queued operation whose peer never comes."""
        peer = None if self._peer is None or streams.is_batching() else args[self._peer]
        if view.connected is not None and peer not in view.connected:
            view.connected.add(peer)
            return False
        assert view.handling
        return view.handling.has_timeout(is_blocking_call=is_blocking, is_for_ddp=waits.is_for_ddp())

    def _corrupt(self, observer: Observer, call: ObservedCall, args: tuple[Any, ...]) -> None:
        inputs, outputs = self._data(args)
        for fault in call.corruptions:
            corruption.in_place(observer, fault, f"the input of {self._point}", inputs)
        if any(fault.effect.corrupts for fault in call.faults):
            what = f"the output of {self._point}"
            call.corrupt_output = lambda fault: corruption.in_place(observer, fault, what, outputs)

    def _data(self, args: tuple[Any, ...]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the tensors that this rank sends, and the tensors that it receives."""
        inputs, outputs = ([] if at is None else tensors_in(args[at]) for at in (self._inputs, self._outputs))
        if self._outputs is not None:
            return inputs, outputs
        root = next((args[at] for name, at in self._plain if name == "root"), None)
        is_root = root == _unbox_group(args[self._group]).rank()
        sends = self._point != "recv" and (is_root or self._point != "broadcast")
        receives = self._point != "send" and (is_root or self._point != "reduce")
        return inputs if sends else [], inputs if receives else []

    def _key(self, args: tuple[Any, ...], method_args: tuple[Any, ...]) -> tuple[Hashable, ...]:
        """Return all that `_detail` needs, as cheaply as possible."""
        return (
            self._name,
            not method_args,
            self._inputs is not None and _layout(args[self._inputs]),
            self._outputs is not None and _layout(args[self._outputs]),
            self._reduce is not None and _reduction(args[self._reduce], method_args),
            self._plain and tuple([_hashable(args[at]) for _, at in self._plain]),
        )

    def _detail(self, key: tuple[Any, ...]) -> Detail:
        name, is_native, inputs, outputs, reduce, plain, *route = key
        layout = inputs or outputs
        detail = {
            "variant": name,
            "native": is_native,
            "by": wrapper_of(sys._getframe()),
            "dtype": str(layout[0]).removeprefix("torch.") if layout else None,
            "shapes": inputs[1:] if inputs else (),
            "out_shapes": outputs[1:] if outputs else (),
            "reduce": None if reduce is False else _REDUCE_NAMES.get(reduce),
            **{name: value for (name, _), value in zip(self._plain, plain, strict=True)},
            "backend": route[0].name if route and route[0] else None,
            "async": True if route and route[1] else None,
        }
        return {name: value for name, value in detail.items() if value is not None}

    def _leave_out(self, observer: Observer, call: ObservedCall, args: tuple[Any, ...]) -> Any:
        group = _unbox_group(args[self._group])
        error = stand_ins.time_out(observer, call, group) if call.instead == "timeout" else None
        if not self._returns:
            if error:
                raise RuntimeError(error)
            return None
        work = stand_ins.finished_work(group, tensors_in(args[0]), error)
        return (args[0], work) if self._returns == 2 else work
