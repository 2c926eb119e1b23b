"""Pickles a function for the ranks, and refuses objects whose copy would see nothing there.

An assertion on such a copy, such as that nothing was logged, would pass whatever the rank did.
"""

from __future__ import annotations

import io
import logging
import warnings

import dill

from faultlab.scenario import Problem, ScenarioError

_CAPTURE_HINT = "capture it inside the function, or state it in `expect.ranks` as `output`"
_PYTEST_OBSERVERS = {
    "CaptureFixture": ("`capsys` or `capfd`", _CAPTURE_HINT),
    "LogCaptureFixture": ("`caplog`", "add a logging handler inside the function"),
    "WarningsChecker": ("`pytest.warns`", "use it inside the function"),
    "Subtests": ("`subtests`", "use plain asserts, or parametrize the test"),
    "SubTests": ("`subtests`", "use plain asserts, or parametrize the test"),
    "CheckContextManager": ("`check`", "use plain asserts"),
}


class _CannotObserve(Exception):
    """An object cannot observe a rank. The arguments are a description of the object, and a hint."""


class _Pickler(dill.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        """Refuse observers, and leave `recwarn` out, which each rank makes anew.

        See `rank/startup/main.py`.
        """
        kind = type(value)
        if str(kind.__module__).startswith(("_pytest.", "pytest_")):
            if kind.__name__ == "WarningsRecorder":
                return "recwarn"
            if kind.__name__ in _PYTEST_OBSERVERS:
                raise _CannotObserve(*_PYTEST_OBSERVERS[kind.__name__])
        if kind is list and value is _list_of_caught_warnings():
            raise _CannotObserve(
                "a list of caught warnings", "use `recwarn`, or catch them inside the function"
            )
        if issubclass(kind, logging.Handler) and _collects_records(value):
            raise _CannotObserve("a logging handler", "add the handler inside the function")
        return None


def _list_of_caught_warnings() -> object:
    """Return the list of the innermost `catch_warnings(record=True)`, which installs its `append`."""
    return getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)


def _collects_records(handler: object) -> bool:
    """Return whether a handler is attached to a logger of this process, and keeps its records in memory."""
    if isinstance(handler, logging.StreamHandler) and not isinstance(handler.stream, io.StringIO):
        return False
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return any(handler in getattr(logger, "handlers", ()) for logger in loggers)


def pickled(function: object, name: str, *, with_globals: bool) -> bytes:
    """Pickle a function, or raise a ScenarioError that says why it cannot be sent to the ranks.

    With `with_globals`, the pickle includes the globals that the function uses. A function of `__main__`
    needs that, because a rank cannot import the caller's `__main__`.
    """
    file = io.BytesIO()
    try:
        _Pickler(file, dill.settings["protocol"], recurse=with_globals).dump(function)
        return file.getvalue()
    except _CannotObserve as error:
        why = "it uses {}, which cannot see what happens in another process; {}".format(*error.args)
    except Exception as error:
        why = f"{error}; create that object inside the function, or leave out the fixture that holds it"
    raise ScenarioError([Problem(f"{name} cannot be sent to the ranks: {why}")])
