"""Fixes the time and the pid on the lines that make a seed of them, as `manual_seed(int(time.time()))` does.

The rest of the program needs their real values, and reads the clock often. So each of the user's modules is
searched before it runs, and a program with no such line keeps the real functions.
"""

from __future__ import annotations

import datetime
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from faultlab.observe import entropy, hook_errors, sites, tap
from faultlab.rank.entropy.generators import set_native_method
from faultlab.rank.entropy.seed_lines import CLOCKS, DATES, seed_lines

_FUNCTIONS = (*CLOCKS, *DATES, "getpid")
_CALLS_ONE = re.compile(rf"\b(?:{'|'.join(_FUNCTIONS)})\(".encode())
# All times lie within one hour, so that ranks and launches still agree on a seed that is made of the date.
_START_NS, _HOUR_NS = 1_700_042_400 * 10**9, 3600 * 10**9
_PIDS = range(1000, 32768)

_lines: set[tuple[str, int, str]] = set()  # the file's real path, the line and the function
_real_path = sites.Cache(os.path.realpath)


def install() -> None:
    def searching(get_code: Callable[..., CodeType]) -> Callable[..., CodeType]:
        passed_on = hook_errors.on_behalf(get_code)

        def search_first(loader: SourceFileLoader, fullname: str) -> CodeType:
            fix_seeds_in(loader.path)
            return passed_on(loader, fullname)

        return functools.wraps(get_code)(tap.guarded(search_first))

    tap.replace(SourceFileLoader, "get_code", searching)


def fix_seeds_in(path: str) -> None:
    if sites.is_users(path) and os.path.isfile(path):  # A script may be a pipe, which can be read only once.
        for line, sources in seed_lines(os.path.abspath(path), _CALLS_ONE).items():
            for function in sources.intersection(_FUNCTIONS):
                _lines.add((_real_path[path], line, function))
                _tap(function)


def _number_for(function: str) -> int | None:
    """Return a random number if the caller of a tapped function is on one of the lines."""
    frame = sys._getframe(1).f_back
    if frame and (_real_path[frame.f_code.co_filename], frame.f_lineno, function) in _lines:
        return int.from_bytes(entropy.draw(8, frame), "big")
    return None


def _time_ns(number: int) -> int:
    return _START_NS + number % _HOUR_NS


@functools.cache
def _tap(function: str) -> None:
    def answering(real: Callable[[], float]) -> Callable[..., float]:
        @functools.wraps(real)
        def answer(*_instance: Any) -> float:  # Unlike the real one, it is bound if a class holds it.
            if (number := _number_for(function)) is None:
                return real()
            if function == "getpid":
                return _PIDS[number % len(_PIDS)]
            return _time_ns(number) if function.endswith("_ns") else _time_ns(number) / 1e9

        return answer

    if function in DATES:
        _tap_date(function)
    else:
        tap.replace(os if function == "getpid" else time, function, answering)


def _tap_date(function: str) -> None:
    real = vars(datetime.datetime)[function]

    def answer(cls: type[datetime.datetime], *args: Any, **kwargs: Any) -> Any:
        now = real(cls, *args, **kwargs)
        number = _number_for(function)
        return now if number is None else cls.fromtimestamp(_time_ns(number) / 1e9, now.tzinfo)

    set_native_method(datetime.datetime, function, classmethod(answer))
