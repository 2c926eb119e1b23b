"""Tapping a function of `os` or `io` under all the names that it has."""

from __future__ import annotations

import functools
import os
import pathlib
from types import ModuleType
from typing import Any

from faultlab.observe import tap


class _Builtin(functools.partial[Any]):
    """Like the builtin that it stands for, it does not become a method in `class A: remove = os.remove`."""

    __name__: str

    def __get__(self, instance: object, owner: type | None = None) -> _Builtin:
        return self

    def __reduce__(self) -> Any:
        return self.__name__


def patch(module: ModuleType, name: str, around: tap.Around) -> None:
    original = getattr(module, name)
    tapped = functools.update_wrapper(_Builtin(tap.wrapped(original, around)), original)
    tap.replace(module, name, lambda _: tapped, aliases_in="")
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in supported:  # shutil asks
            supported.add(tapped)
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10
        for alias in [alias for alias, value in vars(accessor).items() if value is original]:
            setattr(accessor, alias, tapped)
