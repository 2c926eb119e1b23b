"""Unpickles a function, and gives it a `recwarn` that records this rank's warnings."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_recorders: list[Any] = []  # at most one: only the innermost would record


def unpickled(path: str) -> Callable[..., Any]:
    import dill

    class Unpickler(dill.Unpickler):  # type: ignore[misc]
        def persistent_load(self, _name: str) -> object:
            import pytest

            if not _recorders:
                _recorders.append(pytest.WarningsRecorder(_ispytest=True))
            return _recorders[0]

    with open(path, "rb") as file:
        return Unpickler(file).load()  # type: ignore[no-any-return]


@contextlib.contextmanager
def recording_warnings() -> Iterator[None]:
    """Around the function alone, so that it sees no warning from imports or from faultlab's init."""
    with contextlib.ExitStack() as stack:
        for recorder in _recorders:
            stack.enter_context(recorder)
            warnings.simplefilter("default")  # as pytest's fixture does
        yield
