"""The file operations at which a search or an audit may aim a fault."""

from __future__ import annotations

import os

from faultlab.history.model import Call
from faultlab.protocol.points import path_of
from faultlab.protocol.private_copy import is_in_a_cache, is_within
from faultlab.runner.result import Run


def may_aim_at(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """False for a file outside the working folder and the run's folder, and for a compiler's or a cache's."""
    if (path := path_of(call.op)) is None:
        return True
    # A checkpoint may be written in the temporary folder, and then moved in.
    return "compiler" not in call.detail and is_own(run, call.detail.get("to", path), anywhere=anywhere)


def is_own(run: Run, path: str, *, anywhere: bool = False) -> bool:
    assert run.dir, "a run that made calls has a folder"
    folder = os.path.realpath(run.dir)
    is_inside = anywhere or not os.path.isabs(path) or is_within(path, folder)
    return is_inside and not is_in_a_cache(path.removeprefix(folder))
