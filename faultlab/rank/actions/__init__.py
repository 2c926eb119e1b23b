"""The actions that happen inside a process. Signals and links are the harness's."""

from __future__ import annotations

from collections.abc import Callable

from faultlab.protocol.plan import FaultPlan
from faultlab.rank.actions import abort, delay, forced_exit, hang, raise_error, replace_call
from faultlab.rank.actions.context import ActionContext

__all__ = ["ACTIONS", "ActionContext", "needs_its_thread"]

ACTIONS: dict[str, Callable[[ActionContext], None]] = {
    "abort": abort.act,
    "delay": delay.act,
    "exit": forced_exit.act,
    "hang": hang.act,
    "raise": raise_error.act,
    "skip": replace_call.act,
    "timeout": replace_call.act,
}


def needs_its_thread(fault: FaultPlan) -> bool:
    """Whether only the thread that it is aimed at can carry it out."""
    return fault.do in ("delay", "raise") or (fault.do == "hang" and not fault.options["gil"])
