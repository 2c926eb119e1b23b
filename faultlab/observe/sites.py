"""Decides what counts as the user's code, and finds the line of it that a call comes from.

A file is classified by its path alone, because a stored run may come from another machine.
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
# The parts of faultlab whose frames lie among the program's own frames, and are hidden from it.
OBSERVING = (
    *("protocol/", "system/", "observe/", "rank/", "warm/", "simulated_gpus/", "c10d/taps/"),
    *("training/recording/weights.py", "training/recording/restores.py"),
    *(f"training/recording/{name}.py" for name in ("batches", "loaders", "module_calls")),
    *("sandbox/paths.py", "sandbox/linked_folders.py"),
)

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3[.\d]*t?/(\w+)")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)", re.DOTALL)
_TYPED_IN = ("<stdin>", "<console>", "<python-input", "<ipython-input")
# A line in one of these libraries adds nothing to the name of the operation or to the error.
_BASIC_LIBRARIES = (None, "torch", "numpy", "safetensors", "fsspec", "typing_extensions")


class Code(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    STANDARD = enum.auto()
    OBSERVING = enum.auto()  # faultlab's taps and start-up
    OWN = enum.auto()  # the rest of faultlab, such as faultlab.recovery


class Cache(dict[str, T]):
    """Caches a function of a name. This is quicker than `functools.cache`, which matters in a hot hook."""

    def __init__(self, compute: Callable[[str], T]) -> None:
        self._compute = compute

    def __missing__(self, name: str) -> T:
        answer = self[name] = self._compute(name)
        return answer


def _top_module(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")


def _as_imported(file: str) -> str | None:
    """Return the path of a library's file relative to sys.path, such as "torch/optim/sgd.py"."""
    if file.startswith(PACKAGE):
        return "faultlab/" + file.removeprefix(PACKAGE)
    return match[1] if (match := _INSTALLED.match(file)) else None


def _classify(file: str) -> Code:
    if path := _as_imported(file):
        if path.startswith("faultlab/"):
            return Code.OBSERVING if path.removeprefix("faultlab/").startswith(OBSERVING) else Code.OWN
        # multiprocess starts the warm ranks, so it stands in for the standard library's multiprocessing.
        return Code.STANDARD if _top_module(path) == "multiprocess" else Code.LIBRARY
    if file.startswith((_STANDARD_LIBRARY, "<frozen ", "<string>")):
        return Code.STANDARD
    if file.startswith("<"):  # Code with no file was typed in, or was generated as by torch.fx.
        return Code.USER if file.startswith(_TYPED_IN) else Code.LIBRARY
    match = _ANY_STANDARD_LIBRARY.search(file)
    return Code.STANDARD if match and match[1] in sys.stdlib_module_names else Code.USER


def package_of(file: str) -> str | None:
    """Return the library that a file belongs to, such as "torch", or None for user code and Python's own."""
    return _top_module(path) if (path := _as_imported(file)) else None


def expand_short_path(file: str) -> str:
    """Turn a path from py-spy, which is relative to sys.path, into one that can be classified."""
    if _top_module(file) in ("faultlab", "torch", "multiprocess", "dill"):
        return f"/site-packages/{file}"
    return _STANDARD_LIBRARY + file if _top_module(file) in sys.stdlib_module_names else file


def is_users(file: str) -> bool:
    return kind_of(file) is Code.USER


def note_generated(file: str) -> None:
    """Give a script that the job itself has written one name in sites, as its own differs in each run."""
    _NAMES[file] = "<generated script>"


_NAMES = Cache(str)
kind_of = Cache(_classify).__getitem__
_NOT_USERS = Cache(lambda file: not is_users(file))
_NOT_USERS_OR_OWN = Cache(lambda file: kind_of(file) not in (Code.USER, Code.OWN))
_IS_OF_LIBRARY = Cache(
    lambda file: kind_of(file) is Code.LIBRARY and package_of(file) not in _BASIC_LIBRARIES
)


def works_for() -> FrameType | None:
    """Return the frame in another thread that this thread works for. The taps on torch replace this."""
    return None


def caller(start: FrameType | None, *, or_own: bool = False) -> FrameType | None:
    """Return the user's innermost frame from `start` outwards, or else the innermost frame of a library.

    With `or_own`, a frame of faultlab's own code (`Code.OWN`) ends the search too.
    """
    frame, skipped = start, _NOT_USERS_OR_OWN if or_own else _NOT_USERS
    while frame is not None and skipped[frame.f_code.co_filename]:
        frame = frame.f_back
    if frame is None:
        frame = works_for()
        while frame is not None and skipped[frame.f_code.co_filename]:
            frame = frame.f_back
    if frame is not None:
        return frame
    while start and kind_of(start.f_code.co_filename) is not Code.LIBRARY:
        start = start.f_back
    return start


def callers(frame: FrameType | None) -> tuple[tuple[str, int], ...]:
    """Return the lines of the user's code that led to `frame`, innermost first."""
    lines = []
    while frame and (frame := frame.f_back):
        if not _NOT_USERS[frame.f_code.co_filename]:
            lines.append((_NAMES[frame.f_code.co_filename], frame.f_lineno))
    return tuple(lines)


def library_callers(frame: FrameType | None) -> tuple[tuple[str, int], ...]:
    """Return the lines on the stack that belong to a library such as transformers, innermost first."""
    lines = []
    while frame:
        if _IS_OF_LIBRARY[frame.f_code.co_filename]:
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def library_line(inwards: Iterable[tuple[FrameType, int]]) -> Site | None:
    """Return the innermost line of the library, such as transformers, that the user's code called last."""
    found, package, is_below_user = None, None, False
    for frame, line in inwards:
        file = frame.f_code.co_filename
        kind = kind_of(file)
        if kind is Code.USER:
            found, package, is_below_user = None, None, True
        elif is_below_user and kind is Code.LIBRARY and (name := package_of(file)) not in _BASIC_LIBRARIES:
            package = package or name
            if name == package:
                found = file, line
    return Site(*found) if found else None


def library_below(site: FrameType | None, start: FrameType | None) -> Site | None:
    """Return the `library_line` of a call in progress. `site` is what `caller(start)` has returned."""
    outwards = []
    while start:
        outwards.append((start, start.f_lineno))
        start = None if start is site else start.f_back
    return library_line(reversed(outwards))


def is_own(frame: FrameType | None) -> bool:
    return frame is not None and kind_of(frame.f_code.co_filename) is Code.OWN


def site_of(frame: FrameType | None) -> Site | None:
    return Site(_NAMES[frame.f_code.co_filename], frame.f_lineno) if frame else None


def innermost(lines: Iterable[tuple[FrameType, int]]) -> Site | None:
    """Return the user's innermost line of a traceback, or else its innermost line of all."""
    sites = [Site(frame.f_code.co_filename, line) for frame, line in lines]
    chosen = [site for site in sites if is_users(site[0])] or sites
    return Site(_NAMES[chosen[-1].file], chosen[-1].line) if chosen else None
