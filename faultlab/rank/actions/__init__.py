"""The actions that happen inside a process. Signals and links are the harness's."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from faultlab.protocol import actions
from faultlab.rank.actions.context import ActionContext

__all__ = ["ACTIONS", "ActionContext"]


def _load(entry: str) -> Callable[[ActionContext], None]:
    module, _, function = entry.partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function or "act")  # type: ignore[no-any-return]


ACTIONS: dict[str, Callable[[ActionContext], None]] = {
    name: _load(action.module) for name, action in actions.ACTIONS.items() if action.runs_in == "rank"
}
