"""The file operations at which a search or an audit may aim a fault."""

from __future__ import annotations

import os

from faultlab.history.model import Call
from faultlab.protocol.points import path_of
from faultlab.runner.result import Run
from faultlab.sandbox.paths import is_in_a_cache, is_within


def may_aim_at(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """False for a file that is not private to the run, and for a compiler's or a cache's."""
    return path_of(call.op) is None or (
        "compiler" not in call.detail and is_own(run, call, anywhere=anywhere)
    )


def is_own(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """Whether a file operation acts on a file of the run's own. A rename is judged by the new name."""
    assert run.dir, "a run that made calls has a folder"
    folder, path = os.path.realpath(run.dir), call.detail.get("to") or path_of(call.op) or ""
    is_inside = anywhere or "copy" in call.detail or not os.path.isabs(path) or is_within(path, folder)
    return is_inside and "cache" not in call.detail and not is_in_a_cache(path.removeprefix(folder))
