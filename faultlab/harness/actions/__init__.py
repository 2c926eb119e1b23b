"""The actions that come from outside a process, and so work whatever it is doing."""

from __future__ import annotations

from collections.abc import Callable

from faultlab.harness.actions import freeze, links, send_signal
from faultlab.harness.actions.context import ActionContext

__all__ = ["ACTIONS", "ActionContext"]

ACTIONS: dict[str, Callable[[ActionContext], None]] = {
    "freeze": freeze.act,
    "kill": send_signal.kill,
    "latency": links.act,
    "partition": links.act,
    "reset": links.act,
    "signal": send_signal.act,
    "throttle": links.act,
}
