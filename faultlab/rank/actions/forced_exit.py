"""`do: exit`"""

from __future__ import annotations

import os
import sys

from faultlab.rank.actions.context import Shot
from faultlab.rank.exit import leaving


def act(shot: Shot) -> None:
    options = shot.fault.options
    if options["cleanup"] and "torch.distributed" in sys.modules:
        leaving.tear_down_and_exit(shot.recorder, "injected", options["code"], options["grace"])
    leaving.leave(shot.recorder, "injected")
    os._exit(options["code"])
