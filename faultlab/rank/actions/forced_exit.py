"""`do: exit`"""

from __future__ import annotations

import os

from faultlab.observe import library
from faultlab.rank.actions.context import ActionContext
from faultlab.rank.exit import leaving


def act(action: ActionContext) -> None:
    options = action.fault.options
    if options["cleanup"] and library.current.is_loaded:
        leaving.tear_down_and_exit(action.recorder, "injected", options["code"], options["grace"])
    leaving.leave(action.recorder, "injected")
    os._exit(options["code"])
