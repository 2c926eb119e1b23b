"""The point `batch`, at which a DataLoader hands the program a batch."""

import functools

from faultlab.observe import library
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports


def install(recorder: Recorder, named: list[str]) -> None:
    _install_once()


@functools.cache
def _install_once() -> None:
    imports.after("torch", lambda: library.current.tap_batches())
