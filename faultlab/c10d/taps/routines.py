"""The short way through an operator, for a blocking call of torch's own functions at which no fault is aimed.

Most operations are such. A thread that has just woken runs Python on cold caches, at about 1 µs for
each call and 0.04 µs for each bytecode, so this is written out in one piece.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch._C._distributed_c10d import Work
from torch.distributed import distributed_c10d

from faultlab.c10d.taps.waits import flights, local
from faultlab.protocol import tap
from faultlab.protocol.observer import MOST_FORMS, Routine
from faultlab.protocol.sites import NOT_USERS_OR_OWN

if TYPE_CHECKING:
    from faultlab.c10d.taps.operators import Operator

ONWARDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_META = torch._C.DispatchKey.Meta
_TORCHS_FUNCTIONS = vars(distributed_c10d)
_IN_PLACE = ("allreduce_", "broadcast_", "reduce_")  # on one tensor, these have a quicker key than the others

# None where the observer wants the long way. The code is kept so that no other can take its id.
known: dict[Hashable, tuple[Routine | None, CodeType]] = {}


def kernel_of(operator: Operator) -> Callable[..., Any]:
    """Call it once `Work.wait` is tapped. If a program replaces that in turn, it must see every wait."""
    blocking, redispatch, tapped_wait = operator.blocking, operator.redispatch, Work.wait
    in_place, root = operator.name in _IN_PLACE, operator.root
    reduces = operator.name != "broadcast_"

    def kernel(keys: Any, *args: Any) -> Any:
        try:
            if keys.has(_META):  # such tensors, fake ones included, are never sent
                return redispatch(keys & ONWARDS, *args)
            thread = local.thread
            if len(args) != blocking or not (method_args := thread.method_args) or flights:
                return operator.observe(keys & ONWARDS, args)
            frame: Any = sys._getframe(2)  # beyond the tap on the group's method
            # Only torch's own functions are sure to wait at once, and to show their Work to nobody.
            if frame.f_globals is not _TORCHS_FUNCTIONS or Work.wait is not tapped_wait:
                return operator.observe(keys & ONWARDS, args)
            while NOT_USERS_OR_OWN[(code := frame.f_code).co_filename]:
                if (frame := frame.f_back) is None:
                    return operator.observe(keys & ONWARDS, args)
            if in_place and len(tensors := args[0]) == 1:
                reduction = reduces and hash(method_args[-1].reduceOp)
                key: Hashable = operator, tensors[0].dtype, tensors[0].shape, root and args[root], reduction
            else:
                key = operator.key(args, method_args)
            identity = key, weakref.ref(method_args[0]), thread, id(code), frame.f_lasti
            try:
                routine, _ = known[identity]
            except KeyError:
                routine = _learn(identity, operator.routine(args, frame, tapped_wait), code)
            if routine is None or routine.n:
                return operator.observe(keys & ONWARDS, args)
            thread.issued = routine
            routine.begin()
            return redispatch(keys & ONWARDS, *args)
        except BaseException as error:
            tap.let_through(error)
            raise

    return kernel


def _learn(identity: Hashable, routine: Routine | None, code: CodeType) -> Routine | None:
    if len(known) >= MOST_FORMS:
        known.clear()
    known[identity] = routine, code
    return routine
