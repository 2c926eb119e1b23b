"""The file operations at which a search or an audit may aim a fault."""

from __future__ import annotations

import os
import re

from faultlab.history.model import Call
from faultlab.protocol.points import path_of
from faultlab.protocol.private_copy import is_within
from faultlab.runner.result import Run

# Whether these are touched depends on what earlier runs have left, and a failure there is not the program's.
_CACHE = re.compile(
    r"(?:^|/)(?:\.cache|__pycache__|\.triton|\.nv|\.ccache|\.pytest_cache|\.hypothesis|torch_extensions"
    r"|torch_compile_debug|torchinductor_[^/]*|torchelastic_[^/]*|pymp-[^/]*)(?:/|$)"
)


def may_aim_at(run: Run, call: Call, *, anywhere: bool = False) -> bool:
    """False for a file outside the working folder and the run's folder, and for a compiler's or a cache's."""
    if (path := path_of(call.op)) is None:
        return True
    assert run.dir, "a run that made calls has a folder"
    folder = os.path.realpath(run.dir)
    names = (path, call.detail.get("to", path))
    return "compiler" not in call.detail and all(
        (anywhere or not os.path.isabs(name) or is_within(name, folder))
        and not _CACHE.search(name.removeprefix(folder))
        for name in names
    )
