"""`do: io_error`. The tap of a library turns this error into the library's own."""

from __future__ import annotations

import errno
import os

from faultlab.protocol import events
from faultlab.protocol.points import path_of
from faultlab.rank.actions.context import ActionContext
from faultlab.rank.recording import origins


def act(action: ActionContext) -> None:
    name, call = action.fault.options["errno"], action.call
    assert call, "a scenario gives it a file operation"
    action.recorder.emit(events.FileFailed, call=call.n, error=name)
    number = getattr(errno, name)
    names = [path_of(call.op)] if action.fault.bytes is None else []  # a failed `write` names no file
    raise origins.note_injected(OSError(number, os.strerror(number), *names))
