"""Tells whether a program draws random numbers while it makes a batch.

A job that draws its batches at random, and one that reads a stream from its beginning, both repeat their
first batches after a resume. Only the second has lost its position in the data. Dropout draws in both, so
what counts is whether a generator advanced between the calls of modules.
"""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from faultlab.training.recording import digests, reachable

_MOST_GENERATORS = 8


class Draws:
    """Watches the global generators, and those that the program's variables hold at its first batch."""

    def __init__(self) -> None:
        self._own: list[Any] | None = None
        self._marked: list[object] = []

    def mark(self) -> None:
        self._marked = self._states()

    def any_since_mark(self) -> bool:
        if self._own is None:
            found = reachable.search(sys._getframe(), set())
            self._own = [item.value for item in found if item.kind == "generator"][:_MOST_GENERATORS]
        return self._states() != self._marked

    def _states(self) -> list[object]:
        states: list[object] = [random.getstate(), _state(torch.default_generator)]
        if numpy_random := sys.modules.get("numpy.random"):
            states.append(_state(numpy_random.mtrand._rand))
        return states + [
            _state(generator) for generator in (*torch.cuda.default_generators, *(self._own or ()))
        ]


def _state(generator: Any) -> object:
    try:
        if isinstance(generator, torch.Generator):
            return generator.get_state().numpy().tobytes()
        if isinstance(generator, random.Random):
            return generator.getstate()
        return digests.numpy_state(getattr(generator, "bit_generator", None) or generator._bit_generator)
    except Exception:  # `SystemRandom` has no state, and a GPU's is unavailable while a graph is captured.
        return None
