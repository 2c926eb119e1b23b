"""Notes which of the user's functions a test runs, so that a later search can tell if that code has changed.

The profiler does the work in C, where a tracing function would slow every call of the test, and would be
seen by `torch.compile`.
"""

from __future__ import annotations

import atexit
import contextlib
import cProfile
import os
from types import CodeType

from faultlab.observe import sites
from faultlab.protocol.existing_tests import FUNCTIONS_VARIABLE, Functions
from faultlab.rank.one_test import notes

_profile: cProfile.Profile | None = None


def start() -> None:
    global _profile
    if FUNCTIONS_VARIABLE in os.environ and not _profile:
        _profile = cProfile.Profile(subcalls=False, builtins=False)
        with contextlib.suppress(ValueError):  # From Python 3.12 on, only one profiler can be active.
            _profile.enable()
        atexit.register(finish)


def finish() -> None:
    """Write the note. A fork has to call this, as it runs no atexit handlers."""
    global _profile
    if _profile:
        _profile.disable()
        codes = (entry.code for entry in _profile.getstats() if isinstance(entry.code, CodeType))
        lines = [(code.co_filename, code.co_firstlineno) for code in codes if code.co_name != "<module>"]
        notes.write(Functions(functions=[line for line in lines if sites.is_users(line[0])]))
        _profile = None
