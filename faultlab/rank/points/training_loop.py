"""The points at which a training loop is handed its data.

At `batch`, a DataLoader hands the program a batch. At `forward`, a module that the program called with
gradients enabled returns.
"""

import functools

from faultlab.observe import tap
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports


def install(recorder: Recorder, named: list[str]) -> None:
    for point in named or ["batch"]:  # A search's fault-free run names no point, and surveys only `batch`.
        _tap_when_imported(point)


@functools.cache  # A second tap would count each arrival twice.
def _tap_when_imported(point: str) -> None:
    imports.after("torch", functools.partial(_tap, point))


@tap.installer
def _tap(point: str) -> None:
    from faultlab.c10d.taps import corruption

    {"batch": corruption.tap_batches, "forward": corruption.tap_forwards}[point]()
