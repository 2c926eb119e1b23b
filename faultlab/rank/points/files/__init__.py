"""The points `write:`, `read:`, `rename:`, `remove:`, `mkdir:` and `file`.

`standard_library` taps `open` and the functions of `os`, through which pathlib, shutil and most libraries
work. `libraries` taps those that write in native code. Both report to `arrivals`.
"""

from __future__ import annotations

import functools

from faultlab.rank.points.files import libraries, standard_library
from faultlab.rank.recording.recorder import Recorder


def install(recorder: Recorder, named: list[str]) -> None:
    """Tap all file operations, whichever are named, because each is explained by the others."""
    _tap_all()


@functools.cache
def _tap_all() -> None:
    standard_library.install()
    libraries.install()
