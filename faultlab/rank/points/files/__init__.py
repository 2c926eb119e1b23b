"""The points `write:`, `read:`, `rename:`, `remove:`, `mkdir:` and `file`."""

from __future__ import annotations

import functools

from faultlab.rank.points.files import libraries, standard_library
from faultlab.rank.recording.recorder import Recorder


def install(recorder: Recorder, named: list[str]) -> None:
    """All are recorded if any is named, since one operation on a file is explained by the others."""
    _tap_all()


@functools.cache
def _tap_all() -> None:
    standard_library.install()
    libraries.install()
