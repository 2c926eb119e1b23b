"""Passes pytest's arguments on to the hosts that have the project in their `chdir` folder.

xdist takes each word that names a file for a path that it has copied to the host with `--rsyncdir`, and
raises for any other. It has no hook for this, so its function is replaced for the rest of the session.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import pytest
from xdist import workermanage

from faultlab.plugin import options


def translate_for_hosts(config: pytest.Config) -> None:
    """Have xdist send each test path relative to the project, and an option's value as it is."""
    original, tests = workermanage.make_reltoroot, set(config.getoption("file_or_dir") or ())

    def translated(roots: Sequence[Path], word: str) -> str:
        with contextlib.suppress(ValueError):
            return str(original(roots, [word])[0])
        return _in_project(config, word) if word in tests else word

    def make_reltoroot(roots: Sequence[Path], words: list[str]) -> list[str]:
        return [translated(roots, word) for word in words]

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(workermanage, "make_reltoroot", make_reltoroot)


def _in_project(config: pytest.Config, word: str) -> str:
    """The project is pytest's root folder, or else the current folder if the root is below that."""
    here, (name, separator, test) = config.invocation_params.dir, word.partition("::")
    project = here if config.rootpath.is_relative_to(here) else config.rootpath
    path = Path(os.path.normpath(here / name))
    if not path.is_relative_to(project):
        options.refuse(
            f"{name} is outside the project ({project}), so faultlab cannot find it on the other hosts; run "
            "pytest from the folder that each host has as its `chdir`, and name only tests below that"
        )
    return f"{path.relative_to(project)}{separator}{test}"
