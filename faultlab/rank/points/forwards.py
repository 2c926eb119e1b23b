"""The point `forward`, at which a module that the program called with gradients enabled returns."""

import functools

from faultlab.observe import library
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports


def install(recorder: Recorder, named: list[str]) -> None:
    _install_once()


@functools.cache
def _install_once() -> None:
    imports.after("torch", lambda: library.current.tap_forwards())
