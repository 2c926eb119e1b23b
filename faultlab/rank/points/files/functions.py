"""Tapping a function of `os` or `io` under all the names that it has."""

from __future__ import annotations

import os
import pathlib
from types import ModuleType

from faultlab.observe import tap


def patch(module: ModuleType, name: str, around: tap.Around) -> None:
    original = getattr(module, name)
    tap.patch(module, name, around, aliases_in="")
    tapped = getattr(module, name)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in supported:  # shutil asks
            supported.add(tapped)
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10
        for alias in [alias for alias, value in vars(accessor).items() if value is original]:
            setattr(accessor, alias, staticmethod(tapped))
