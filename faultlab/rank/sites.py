"""Which line of the user's code a call comes from."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable
from types import FrameType

from faultlab.protocol import tap

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Code(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    STANDARD = enum.auto()
    OBSERVING = enum.auto()  # faultlab's taps and start-up
    OWN = enum.auto()  # the rest of faultlab, such as faultlab.recovery


class _Kinds(dict[str, Code]):
    def __missing__(self, file: str) -> Code:
        kind = self[file] = _classify(file)
        return kind


kind_of = _Kinds().__getitem__
_USER, _LIBRARY, _OWN = Code.USER, Code.LIBRARY, Code.OWN  # an enum's attributes are slow to look up


def _classify(file: str) -> Code:
    if file.startswith(tap.PACKAGE):
        return Code.OBSERVING if file.startswith(tap.OBSERVING) else Code.OWN
    if "-packages/" in file:
        return Code.STANDARD if "-packages/multiprocess/" in file else Code.LIBRARY  # it starts warm ranks
    return Code.STANDARD if file.startswith((_STANDARD_LIBRARY, "<frozen ", "<string>")) else Code.USER


def caller(frame: FrameType | None, *, or_own: bool = False) -> FrameType | None:
    """The user's innermost frame, else a library's. With `or_own`, one of faultlab's ends the search."""
    fallback = None
    while frame:
        kind = kind_of(frame.f_code.co_filename)
        if kind is _USER or (kind is _OWN and or_own):
            return frame
        if kind is _LIBRARY and fallback is None:
            fallback = frame
        frame = frame.f_back
    return fallback


def site_of(frame: FrameType | None) -> tuple[str, int] | None:
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def innermost(lines: Iterable[tuple[FrameType, int]]) -> tuple[str, int] | None:
    """The same choice for a traceback, which is given outermost first."""
    sites = [(frame.f_code.co_filename, line) for frame, line in lines]
    chosen = [site for site in sites if kind_of(site[0]) is Code.USER] or sites
    return chosen[-1] if chosen else None
