"""Answers the program's own requests to `os.urandom`, `secrets`, `uuid.uuid4` and `SystemRandom`.

These give seeds, but also keys, and names that have to differ between two runs at the same time. So a request
gets fixed bytes only if the user's code makes a seed of them, or has `SystemRandom` draw a float or shuffle.
"""

from __future__ import annotations

import functools
import os
import random
import sys
from collections.abc import Callable
from types import FrameType

from faultlab.observe import entropy, hook_errors, sites, tap
from faultlab.rank.entropy.seed_lines import seed_lines

_PASS_REQUESTS_ON = ("random", "secrets", "uuid", "torch.random", "torch.cuda.random")
_MOST_SEED_BYTES = 16  # This is what a UUID takes. A longer seed may be that of a key.


def install() -> None:
    tap.replace(os, "urandom", _answering)
    random._urandom = os.urandom  # type: ignore[attr-defined]


def asker() -> FrameType | None:
    """Return the frame of the code that wants entropy."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _passes_on(frame):
        frame = frame.f_back
    return frame


def _passes_on(frame: FrameType) -> bool:
    kind, module = sites.kind_of(frame.f_code.co_filename), str(frame.f_globals.get("__name__"))
    is_listed = module in _PASS_REQUESTS_ON or module.startswith("numpy.random.")
    return kind is sites.Code.OBSERVING or (is_listed and kind is not sites.Code.USER)


def _answering(urandom: Callable[[int], bytes]) -> Callable[[int], bytes]:
    passed_on = hook_errors.on_behalf(urandom)

    def answer(size: int, /) -> bytes:
        real, frame = passed_on(size), asker()
        if not (frame and sites.is_users(frame.f_code.co_filename) and size <= _MOST_SEED_BYTES):
            return real
        is_fixed = _is_for_data(frame) or frame.f_lineno in seed_lines(frame.f_code.co_filename)
        return entropy.draw(size, frame) if is_fixed else real

    return functools.wraps(urandom)(tap.guarded(answer, urandom))


def _is_for_data(asking: FrameType) -> bool:
    """Return whether a `SystemRandom` is drawing a float or an order. `choices` may be making a password."""
    frame, called = sys._getframe(), set()
    while frame is not asking and frame.f_back:
        if frame.f_globals is vars(random):
            called.add(frame.f_code.co_name)
        frame = frame.f_back
    return not called.isdisjoint(("random", "shuffle")) and "choices" not in called
