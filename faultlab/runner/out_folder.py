"""Finds out, before any run, whether runs can be stored where the user wants them."""

from __future__ import annotations

import os
from pathlib import Path

from faultlab.scenario import Problem, ScenarioError


def check_out_folder(out: Path, flag: str) -> None:
    """Raise ScenarioError if the folder of runs can be neither written nor made. This creates nothing."""
    folder = out.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        why = f"{nearest} is not a folder"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        why = f"you cannot write in {nearest}"
    else:
        return
    raise ScenarioError(
        [Problem(f"runs cannot be stored in {out}, as {why}; name another folder with {flag}")]
    )
