"""What counts as the user's code, and which line of it a call comes from.

A file is classified by its path alone, as a stored run may come from another machine.
"""

from __future__ import annotations

import enum
import os
import re
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TypeVar

from faultlab.protocol.events import Site
from faultlab.protocol.plan import PACKAGE_FOLDER

T = TypeVar("T")

PACKAGE = PACKAGE_FOLDER + os.sep
# The parts of faultlab whose frames lie between the program's, and are hidden from it.
OBSERVING = (
    *("protocol/", "system/", "observe/", "sandbox/", "rank/", "warm/"),
    *("training/recording/weights.py", "simulated_gpus/", "c10d/taps/"),
)

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3[.\d]*t?/(\w+)")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)", re.DOTALL)
_TYPED_IN = ("<stdin>", "<console>", "<python-input", "<ipython-input")
# A line in one of these says no more than the operation's name, or the error, does.
_BASIC_LIBRARIES = (None, "torch", "numpy", "safetensors", "fsspec", "typing_extensions")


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


def _top(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")


def _as_imported(file: str) -> str | None:
    """The path of a library's file from its entry of sys.path on, such as "torch/optim/sgd.py"."""
    if file.startswith(PACKAGE):
        return "faultlab/" + file.removeprefix(PACKAGE)
    return match[1] if (match := _INSTALLED.match(file)) else None


def _classify(file: str) -> Code:
    if path := _as_imported(file):
        if path.startswith("faultlab/"):
            return Code.OBSERVING if path.removeprefix("faultlab/").startswith(OBSERVING) else Code.OWN
        return Code.STANDARD if _top(path) == "multiprocess" else Code.LIBRARY  # it starts warm ranks
    if file.startswith((_STANDARD_LIBRARY, "<frozen ", "<string>")):
        return Code.STANDARD
    if file.startswith("<"):  # code with no file: typed in, or else generated, as by torch.fx
        return Code.USER if file.startswith(_TYPED_IN) else Code.LIBRARY
    match = _ANY_STANDARD_LIBRARY.search(file)
    return Code.STANDARD if match and match[1] in sys.stdlib_module_names else Code.USER


def package_of(file: str) -> str | None:
    """The library that a file belongs to, such as "torch". None for the user's code and Python's own."""
    return _top(path) if (path := _as_imported(file)) else None


def expand_short_path(file: str) -> str:
    """py-spy gives only what follows an entry of sys.path. This gives a path that can be classified."""
    if _top(file) in ("faultlab", "torch", "multiprocess", "dill"):
        return f"/site-packages/{file}"
    return _STANDARD_LIBRARY + file if _top(file) in sys.stdlib_module_names else file


def is_users(file: str) -> bool:
    return kind_of(file) is Code.USER


kind_of = _ByFile(_classify).__getitem__
_NOT_USERS = _ByFile(lambda file: not is_users(file))
NOT_USERS_OR_OWN = _ByFile(lambda file: kind_of(file) not in (Code.USER, Code.OWN))


def works_for() -> FrameType | None:
    """The frame in another thread that this one is working for. The taps on torch replace this function."""
    return None


def caller(start: FrameType | None, *, or_own: bool = False) -> FrameType | None:
    """The user's innermost frame, else a library's. With `or_own`, one of faultlab's ends the search."""
    frame, passed = start, NOT_USERS_OR_OWN if or_own else _NOT_USERS
    while frame is not None and passed[frame.f_code.co_filename]:
        frame = frame.f_back
    if frame is None:
        frame = works_for()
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


def library_line(inwards: Iterable[tuple[FrameType, int]]) -> Site | None:
    """The innermost line of the library, such as transformers, that the user's innermost line has called."""
    found, package, is_below_user = None, None, False
    for frame, line in inwards:
        kind = kind_of(file := frame.f_code.co_filename)
        if kind is Code.USER:
            found, package, is_below_user = None, None, True
        elif is_below_user and kind is Code.LIBRARY and (its := package_of(file)) not in _BASIC_LIBRARIES:
            package = package or its
            found = (file, line) if its == package else found
    return Site(*found) if found else None


def library_below(site: FrameType | None, start: FrameType | None) -> Site | None:
    """The same for a call. `site` is what `caller` has chosen from `start`."""
    outwards = []
    while start:
        outwards.append((start, start.f_lineno))
        start = None if start is site else start.f_back
    return library_line(reversed(outwards))


def is_own(frame: FrameType | None) -> bool:
    return frame is not None and kind_of(frame.f_code.co_filename) is Code.OWN


def site_of(frame: FrameType | None) -> Site | None:
    return Site(frame.f_code.co_filename, frame.f_lineno) if frame else None


def innermost(lines: Iterable[tuple[FrameType, int]]) -> Site | None:
    """The same choice for a traceback, which is given outermost first."""
    sites = [Site(frame.f_code.co_filename, line) for frame, line in lines]
    chosen = [site for site in sites if is_users(site[0])] or sites
    return chosen[-1] if chosen else None
