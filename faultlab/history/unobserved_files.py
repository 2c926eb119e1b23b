"""Which of the files that changed in the working folder no recorded write explains."""

from __future__ import annotations

import os
from collections.abc import Iterable

from faultlab.history.model import Launch
from faultlab.protocol.points import path_of
from faultlab.sandbox.paths import is_within


def unobserved_files(launch: Launch, changed: Iterable[str]) -> tuple[str, ...]:
    written: set[str] = set()
    unfinished: set[str] = set()  # the folders in which safetensors has left a temporary file
    for call in launch.calls:
        if (path := path_of(call.op)) is None or call.left_out:
            continue
        if call.op.startswith("write:"):
            written.add(path)
            if call.detail.get("mode") == "replace" and not call.closed:
                unfinished.add(os.path.join(os.path.dirname(path), ".tmp"))
        elif (to := call.detail.get("to")) and not call.failure:
            moved = [path] if path in written else [one for one in written if is_within(one, path)]
            written.update(to + one.removeprefix(path) for one in moved)
    return tuple(path for path in changed if path not in written and not path.startswith(tuple(unfinished)))
