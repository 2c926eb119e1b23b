"""The points `write:`, `read:`, `rename:`, `remove:`, `mkdir:` and `file`.

`standard_library` taps `open` and the functions of `os`, through which pathlib, shutil and most libraries
work. `libraries` taps those that write in native code. Both report to `arrivals`. On simulated nodes,
`look_ups` also follows the tests for whether a path exists.
"""

from __future__ import annotations

import functools

from faultlab.rank.points.files import libraries, look_ups, standard_library
from faultlab.rank.recording.recorder import Recorder


def install(recorder: Recorder, named: list[str]) -> None:
    """Tap all file operations, whichever are named, because each is explained by the others."""
    _tap_all()
    if recorder.settings.look_ups:
        look_ups.install()


@functools.cache
def _tap_all() -> None:
    standard_library.install()
    libraries.install()
