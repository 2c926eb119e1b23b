"""Which line of the user's code a call comes from."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TypeVar

from faultlab.protocol import tap

T = TypeVar("T")

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Code(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    STANDARD = enum.auto()
    OBSERVING = enum.auto()  # faultlab's taps and start-up
    OWN = enum.auto()  # the rest of faultlab, such as faultlab.recovery


class _ByFile(dict[str, T]):
    """Quicker than `functools.cache`."""

    def __init__(self, work_out: Callable[[str], T]) -> None:
        self._work_out = work_out

    def __missing__(self, file: str) -> T:
        answer = self[file] = self._work_out(file)
        return answer


def _classify(file: str) -> Code:
    if file.startswith(tap.PACKAGE):
        return Code.OBSERVING if file.startswith(tap.OBSERVING) else Code.OWN
    if "-packages/" in file:
        return Code.STANDARD if "-packages/multiprocess/" in file else Code.LIBRARY  # it starts warm ranks
    return Code.STANDARD if file.startswith((_STANDARD_LIBRARY, "<frozen ", "<string>")) else Code.USER


kind_of = _ByFile(_classify).__getitem__
_NOT_USERS = _ByFile(lambda file: kind_of(file) is not Code.USER)
NOT_USERS_OR_OWN = _ByFile(lambda file: kind_of(file) not in (Code.USER, Code.OWN))


def caller(start: FrameType | None, *, or_own: bool = False) -> FrameType | None:
    """The user's innermost frame, else a library's. With `or_own`, one of faultlab's ends the search."""
    frame, passed = start, NOT_USERS_OR_OWN if or_own else _NOT_USERS
    while frame is not None and passed[frame.f_code.co_filename]:
        frame = frame.f_back
    if frame is not None:
        return frame
    while start and kind_of(start.f_code.co_filename) is not Code.LIBRARY:
        start = start.f_back
    return start


def callers(frame: FrameType | None) -> tuple[tuple[str, int], ...]:
    """The lines of the user's code that led to `frame`, innermost first."""
    lines = []
    while frame and (frame := frame.f_back):
        if not _NOT_USERS[frame.f_code.co_filename]:
            lines.append((frame.f_code.co_filename, frame.f_lineno))
    return tuple(lines)


def is_own(frame: FrameType | None) -> bool:
    return frame is not None and kind_of(frame.f_code.co_filename) is Code.OWN


def site_of(frame: FrameType | None) -> tuple[str, int] | None:
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def innermost(lines: Iterable[tuple[FrameType, int]]) -> tuple[str, int] | None:
    """The same choice for a traceback, which is given outermost first."""
    sites = [(frame.f_code.co_filename, line) for frame, line in lines]
    chosen = [site for site in sites if kind_of(site[0]) is Code.USER] or sites
    return chosen[-1] if chosen else None
