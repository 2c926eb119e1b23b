"""Issuing an operation, just below the tap in the dispatcher."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from operator import is_
from typing import Any

import torch
import torch.distributed as dist

from faultlab.c10d import errors
from faultlab.c10d.taps import operators, waits
from faultlab.observe import tap
from faultlab.protocol.points import POINT_TO_POINT
from faultlab.simulated_gpus import devices, unsupported
from faultlab.simulated_gpus.nccl import adapters, communicators, failures, futures
from faultlab.simulated_gpus.nccl.communicators import Operation
from faultlab.simulated_gpus.nccl.watchdog import watchdog

Redispatch = Callable[..., Any]

_unbox_group, _unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox


def install() -> None:
    operators.backend = _Simulated()


class _Simulated(operators.Backend):
    def operator(self, name: str, point: str, operator: Any) -> Redispatch:
        return _issuing(name, point, operator, super().operator(name, point, operator))

    def wait_tensor(self) -> Redispatch:
        return tap.guarded(functools.partial(failures.wait_for_tensor, super().wait_tensor()))

    def idle_threads(self) -> list[int]:
        return watchdog.idle_threads()


def _issuing(name: str, point: str, operator: Any, redispatch: Redispatch) -> Redispatch:
    """What takes the place of gloo's implementation of one operator."""
    arguments = operator._schema.arguments
    at = {argument.name: position for position, argument in enumerate(arguments)}
    defaults, returns = tuple(argument.default_value for argument in arguments), len(operator._schema.returns)
    label, adapt = point.replace("_", "").upper(), adapters.for_operator(name)
    group_at, async_at, is_transfer = at["process_group"], at.get("async_op"), point in POINT_TO_POINT
    is_in_place = point in ("all_reduce", "broadcast", "reduce")

    def issue(keys: Any, *args: Any) -> Any:
        method_args = waits.local.thread.method_args
        group = method_args[0] if method_args else _unbox_group(args[group_at])
        communicator = communicators.of_group.get(group)
        if communicator is None or (communicator.host_name and _is_on_host(name, args[0])):
            return redispatch(keys, *args)
        if communicator.is_aborted:
            raise failures.aborted_error(communicator)
        args += defaults[len(args) :]
        given, tensors = list(args), args[:group_at]
        if any(tensor.requires_grad for value in tensors for tensor in operators.tensors_in(value)):
            given[:group_at] = map(adapters.without_autograd, tensors)
        request = adapters.Request(redispatch, keys, given, at, group, method_args)
        has_failed = False
        try:
            result = adapt(request)
            work = _unbox_work(boxed := result[1] if returns == 2 else result)
        except RuntimeError as error:
            if errors.is_lacking_in_gloo(str(error)):
                unsupported.refuse(f"this {point} ({error})")
            if not errors.is_transport_error(str(error)):
                raise
            work, has_failed = failures.never_ending(group), True  # a send to a peer that is gone
            boxed = work.boxed()
        communicator.issued += 1
        operation = Operation(
            communicator,
            label,
            communicator.issued,
            work,
            time.monotonic(),
            communicator.timeout_s,
            is_transfer=is_transfer,
            ends_in_wait=point == "reduce_scatter",
            output=None if method_args else _address(args[0]),
            finish=request.finish,
            has_failed=has_failed,
        )
        communicators.add(operation)
        if is_transfer:
            failures.transfers.add(work)
        if communicator.coalesced is not None:
            communicator.coalesced.append(work)
        if not method_args or async_at is None or args[async_at]:
            watchdog.watch(operation)
        if method_args:
            outputs = operators.tensors_in(args[0])
            is_unadapted = is_in_place and all(map(is_, outputs, request.args[0]))
            futures.note_outputs(work, name, outputs, is_in_place=is_unadapted and not has_failed)
        return (args[0], boxed) if returns == 2 else boxed

    return tap.guarded(issue) if returns else redispatch


def _first(tensors: Any) -> Any:
    while isinstance(tensors, list):
        tensors = tensors[0] if tensors else None
    return tensors


def _is_on_host(name: str, tensors: Any) -> bool:
    """Such an operation is gloo's in a group that has both backends, and fails as gloo's do."""
    return name != "barrier" and devices.mark_of(_first(tensors)) == devices.HOST


def _address(tensors: Any) -> int | None:
    tensor = _first(tensors)
    has_storage = tensor is not None and torch._C._has_storage(tensor)
    return torch._C._storage_address(tensor) if has_storage else None  # type: ignore[attr-defined]
