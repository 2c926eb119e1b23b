"""Tells whether faultlab can run on this operating system. This module can be imported on any system."""

import sys


def unsupported_platform() -> str | None:
    """Return why faultlab cannot run here, or None on Linux."""
    if sys.platform.startswith("linux"):
        return None
    return (
        f"faultlab runs only on Linux, and this is {sys.platform}; use a Linux container, virtual machine "
        "or WSL 2. faultlab.point and faultlab.record can stay in the program: they do nothing here"
    )
