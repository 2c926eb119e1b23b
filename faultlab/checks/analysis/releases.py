"""Notices a release of torch that is newer than any which faultlab has been tested on."""

from __future__ import annotations

from faultlab.c10d.facts import NEWEST_TESTED_TORCH, release_of
from faultlab.history.model import History


def untested_releases(history: History) -> list[str]:
    """Return a note for each such release that a rank has used."""
    versions = {process.torch for launch in history.launches for process in launch.processes if process.torch}
    major, minor = NEWEST_TESTED_TORCH
    return [
        f"torch {version} is newer than any that faultlab was tested on ({major}.{minor}), so it may have "
        "calls or failures that faultlab does not see; look for a newer faultlab"
        for version in sorted(versions)
        if release_of(version) > NEWEST_TESTED_TORCH
    ]
