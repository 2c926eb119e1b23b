"""The actions that come from outside a process, and so work whatever that process is doing.

The table in `faultlab.protocol.actions` names the function that carries out each action.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

from faultlab.harness.actions.context import ActionContext
from faultlab.protocol import actions

ACTIONS: dict[str, Callable[[ActionContext], None]] = {
    name: pkgutil.resolve_name(f"{__name__}.{action.function}")
    for name, action in actions.ACTIONS.items()
    if action.runs_in == "harness"
}
