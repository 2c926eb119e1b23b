"""The command line of a Python process that does faultlab's own work."""

from __future__ import annotations

import os
import sys

from faultlab.protocol.plan import PACKAGE_FOLDER


def python_calling(module: str, function: str, *flags: str) -> list[str]:
    """Return a command that calls a function of this very faultlab, and leaves no trace in `sys.path`."""
    root = os.path.dirname(PACKAGE_FOLDER)
    code = (
        f"import sys; sys.path[:] = [{root!r}, *filter(None, sys.path)]; import faultlab; del sys.path[0]\n"
        f"from {module} import {function}; {function}()"
    )
    return [sys.executable, *flags, "-c", code]
