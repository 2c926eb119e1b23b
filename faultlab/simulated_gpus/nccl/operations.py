"""Issues NCCL's operations on gloo, just below the tap in torch's dispatcher.

NCCL accepts some arguments that gloo refuses or treats differently, such as tensors of uneven sizes. So an
operator can have an adapter, which rewrites the call and, if necessary, copies the result back afterwards.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from faultlab.c10d import errors
from faultlab.c10d.taps import operators, waits
from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.library import Watchdog
from faultlab.protocol.points import POINT_TO_POINT
from faultlab.simulated_gpus import devices, patching, unsupported
from faultlab.simulated_gpus.nccl import communicators, connections, failures, futures, refusals
from faultlab.simulated_gpus.nccl.communicators import Communicator, Operation
from faultlab.simulated_gpus.nccl.refusals import first_tensor
from faultlab.simulated_gpus.nccl.watchdog import end_process, watchdog

Redispatch = Callable[..., Any]

_unbox_group, _unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox


class _Local(threading.local):
    is_batch = False  # NCCL launches these sends and receives together. gloo has no batches.


_local = _Local()


def install() -> None:
    operators.backend = _Simulated()
    patching.around(dist.distributed_c10d, "batch_isend_irecv", _batch, aliases_in="torch.distributed")


def _batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _local.is_batch = True
    try:
        return original(*args, **kwargs)
    finally:
        _local.is_batch = False


class _Simulated(operators.Backend):
    def operator(self, name: str, point: str, operator: Any) -> Redispatch:
        return _issuing(name, point, operator, super().operator(name, point, operator))

    def wait_tensor(self) -> Redispatch:
        return tap.guarded(functools.partial(failures.wait_for_tensor, super().wait_tensor()))

    def watchdog(self) -> Watchdog | None:
        return Watchdog(watchdog.thread, watchdog.next_deadline_s()) if watchdog.thread else None

    def note_timeout(self, store: str) -> None:
        watchdog.start_monitor(store)

    def stop_waiting_for_peers(self) -> None:
        connections.waits_for_neighbours = False


def _issuing(name: str, point: str, operator: Any, redispatch: Redispatch) -> Redispatch:
    """Return the function that replaces gloo's implementation of one operator."""
    arguments = operator._schema.arguments
    position_of = {argument.name: position for position, argument in enumerate(arguments)}
    defaults, returns = tuple(argument.default_value for argument in arguments), len(operator._schema.returns)
    label, adapt = point.replace("_", "").upper(), _ADAPTERS.get(name, Request.issue)
    group_at, async_at = position_of["process_group"], position_of.get("async_op")
    is_transfer, peer_at = point in POINT_TO_POINT, position_of.get("dst", position_of.get("src"))
    is_in_place = point in ("all_reduce", "broadcast", "reduce")

    def issue(keys: Any, *args: Any) -> Any:
        thread = waits.local.thread
        method_args, call = thread.method_args, thread.issuing
        group = method_args[0] if method_args else _unbox_group(args[group_at])
        communicator = communicators.of_group.get(group)
        if communicator is None or (communicator.host_name and _is_on_host(name, args[0])):
            return redispatch(keys, *args)
        _require_usable(communicator)
        args += defaults[len(args) :]
        refusals.check(communicator, name, args, _reduction_in(method_args))
        is_timed = communicator.handling.has_timeout(
            is_blocking_call=async_at is not None and not args[async_at],
            is_for_ddp=waits.is_for_ddp(),
        )
        peer = None if peer_at is None else args[peer_at]
        if peer is not None:
            is_timed &= _queue_transfer(communicator, peer, is_send=point == "send")
        elif communicator.neighbours is None and not (is_transfer or keys.has(torch._C.DispatchKey.Meta)):
            gpu = None if name == "barrier" else devices.sure_gpu_of(first_tensor(args[0]))
            connections.connect(communicator, group, gpu)
        if call and not is_timed:
            call.timeout = None
        given, tensors = list(args), args[:group_at]
        if any(tensor.requires_grad for value in tensors for tensor in operators.tensors_in(value)):
            given[:group_at] = map(_without_autograd, tensors)
        request = Request(redispatch, keys, given, position_of, group, method_args)
        has_failed = False
        try:
            result = adapt(request)
            boxed = result[1] if returns == 2 else result
            work = _unbox_work(boxed)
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
            communicator.timeout_s if is_timed else math.inf,
            peer=peer,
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
        if thread.waits_at_once:
            failures.limit_wait(operation)
        watchdog.wake_at(operation.deadline_s)
        if method_args:
            outputs = operators.tensors_in(args[0])
            is_unadapted = is_in_place and not request.finish and all(map(is_, outputs, request.args[0]))
            futures.note_outputs(work, name, outputs, is_in_place=is_unadapted and not has_failed)
        return (args[0], boxed) if returns == 2 else boxed

    return on_behalf(tap.guarded(issue)) if returns else redispatch


def _require_usable(communicator: Communicator) -> None:
    if watchdog.is_ending:
        end_process()
    if communicator.is_aborted:
        raise communicator.aborted_error()


def _queue_transfer(communicator: Communicator, peer: int, *, is_send: bool) -> bool:
    """Hold a send back behind the receives from its peer, and return whether a transfer has a timeout.

    Two ranks share one stream for their transfers, so outside a batch each waits for the one before it. An
    earlier send is not waited for here, because a small one can finish before its receive has begun.

    A lazy communicator connects the two in their first transfer. The lower rank then waits with no timeout.
    """
    if _local.is_batch or communicator.coalesced is not None:
        return True
    for earlier in list(communicators.pending.values()) if is_send else ():
        if (earlier.communicator, earlier.peer, earlier.name) == (communicator, peer, "RECV"):
            failures.wait_as_stream(earlier.work)
            _require_usable(communicator)
    is_first = peer not in communicator.transfer_peers
    communicator.transfer_peers.add(peer)
    is_untimed = communicator.is_lazy and communicator.handling.connect_timeout_s is None
    return not (is_untimed and is_first and communicator.rank < peer)


def _reduction_in(method_args: tuple[Any, ...]) -> Any:
    return getattr(method_args[-1], "reduceOp", None) if method_args else None


def _is_on_host(name: str, tensors: Any) -> bool:
    """Return whether the tensors are on the host. A mixed group leaves such an operation to real gloo."""
    return name != "barrier" and devices.mark_of(first_tensor(tensors)) == devices.HOST


def _address(tensors: Any) -> int | None:
    tensor = first_tensor(tensors)
    has_storage = tensor is not None and torch._C._has_storage(tensor)
    return torch._C._storage_address(tensor) if has_storage else None  # type: ignore[attr-defined]


@dataclass(slots=True)
class Request:
    """One call of an operator. An adapter changes the arguments, and then issues the call."""

    redispatch: Callable[..., Any]
    keys: Any
    args: list[Any]
    position_of: dict[str, int]  # by the argument's name
    group: dist.ProcessGroup
    method_args: tuple[Any, ...]  # empty if C++ makes the call
    finish: Callable[[], object] | None = None  # This must be called once the operation has succeeded.

    def issue(self) -> Any:
        return self.redispatch(self.keys, *self.args)


def _without_autograd(value: Any) -> Any:
    """Hide tensors from autograd, which may refuse gloo's copies. NCCL writes to memory directly."""
    return list(map(_without_autograd, value)) if type(value) is list else value.data


def _flat(tensor: Tensor) -> Tensor:
    """Flatten a tensor, because NCCL looks only at the number of elements."""
    return tensor.view(-1) if tensor.dim() != 1 and tensor.is_contiguous() else tensor


def _as_data(tensor: Tensor) -> Tensor:
    """View 8-bit floats as bytes, because gloo does not know them."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _copy_out(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.detach().copy_(source[: target.numel()].view(target.shape))


def _take_factor(request: Request) -> Any:
    """Turn a PREMUL_SUM into a SUM and return its factor. Return None for any other reduction."""
    reduction = _reduction_in(request.method_args)
    if reduction is None or hash(reduction) != _PREMUL_SUM:
        return None
    request.args[request.position_of["reduce_op"]] = torch.classes.c10d.ReduceOp()
    return reduction.__getstate__()[1]


def _average_integers(request: Request, outputs: list[Tensor]) -> None:
    """Turn an AVG of integers, which gloo refuses, into a SUM. NCCL divides that and drops the remainder."""
    reduction = _reduction_in(request.method_args)
    if reduction is not None and hash(reduction) == _AVG and outputs[0].dtype in _INTEGERS:
        request.args[request.position_of["reduce_op"]] = torch.classes.c10d.ReduceOp()
        size = request.group.size()
        request.finish = lambda: [output.div_(size, rounding_mode="trunc") for output in outputs]


def _broadcast(request: Request) -> Any:
    request.args[0] = list(map(_as_data, request.args[0]))
    return request.issue()


def _all_reduce(request: Request) -> Any:
    if (factor := _take_factor(request)) is not None:
        for tensor in request.args[0]:
            tensor.detach().mul_(factor)
    _average_integers(request, request.args[0])
    return request.issue()


def _reduce(request: Request) -> Any:
    """Reduce a copy on ranks other than the root, because gloo overwrites every rank's tensor."""
    if request.args[request.position_of["root_rank"]] != request.group.rank():
        request.args[0] = [tensor.detach().clone() for tensor in request.args[0]]
    return _all_reduce(request)


def _reduce_scatter_base(request: Request) -> Any:
    output, given = map(_flat, request.args[:2])
    factor = _take_factor(request)
    request.args[:2] = output, given if factor is None else given.detach() * factor
    _average_integers(request, [output])
    return request.issue()


def _all_gather_base(request: Request) -> Any:
    request.args[:2] = _as_data(_flat(request.args[0])), _as_data(_flat(request.args[1].contiguous()))
    return request.issue()


def _all_gather(request: Request) -> Any:
    """Pad the tensors if their sizes differ between ranks."""
    (outputs, *_), (given, *_) = request.args[:2]
    is_even = all(output.shape == given.shape for output in outputs)
    if (
        is_even
        or len(outputs) != request.group.size()
        or outputs[request.group.rank()].numel() != given.numel()
    ):
        return request.issue()
    padded = given.new_zeros(max(output.numel() for output in outputs))
    padded[: given.numel()] = given.detach().reshape(-1)
    received = [torch.empty_like(padded) for _ in outputs]
    request.args[:2] = [received], [padded]
    request.finish = functools.partial(_copy_out, outputs, received)
    return request.issue()


def _all_to_all(request: Request) -> Any:
    """Always send one flat tensor, because a rank cannot tell whether the others have uneven sizes."""
    outputs, inputs, group, *rest = request.args
    if not len(outputs) == len(inputs) == request.group.size():
        return request.issue()
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
    sent = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
    received = sent.new_empty(sum(sizes[0]))
    request.finish = functools.partial(_copy_out, outputs, received.split(sizes[0]))
    redispatch = on_behalf(torch.ops.c10d.alltoall_base_.default._handle.redispatch_boxed)
    return outputs, redispatch(request.keys, _as_data(received), _as_data(sent), group, *sizes, *rest)


def _all_to_all_base(request: Request) -> Any:
    request.args[:2] = map(_as_data, request.args[:2])
    return request.issue()


def _transfer(request: Request) -> Any:
    """Issue a send or a receive without its tag, because NCCL ignores tags."""
    if request.args[2] == request.group.rank():
        unsupported.refuse("a send from a rank to itself")
    request.args[request.position_of["tag"]] = 0
    return request.issue()


def _from_any_source(request: Request) -> Any:
    raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")


_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
_AVG = dist.ReduceOp.RedOpType.__members__["AVG"].value
_PREMUL_SUM = dist.ReduceOp.RedOpType.__members__["PREMUL_SUM"].value
_ADAPTERS: dict[str, Callable[[Request], Any]] = {
    "broadcast_": _broadcast,
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "_reduce_scatter_base_": _reduce_scatter_base,
    "_allgather_base_": _all_gather_base,
    "allgather_": _all_gather,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_base,
    "send": _transfer,
    "recv_": _transfer,
    "recv_any_source_": _from_any_source,
}
