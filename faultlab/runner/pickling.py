"""Pickles a function for the ranks, and refuses objects whose copy would see nothing there.

An assertion on such a copy, such as that nothing was logged, would pass whatever the rank did.
"""

from __future__ import annotations

import io
import logging
import warnings

import dill

from faultlab.scenario import Problem, ScenarioError

_CAPTURES = "capture it inside the function, or state it in `expect.ranks` as `output`"
_PYTEST_OBSERVERS = {
    "CaptureFixture": ("`capsys` or `capfd`", _CAPTURES),
    "LogCaptureFixture": ("`caplog`", "add a logging handler inside the function"),
    "WarningsChecker": ("`pytest.warns`", "use it inside the function"),
    "Subtests": ("`subtests`", "use plain asserts, or parametrize the test"),
    "SubTests": ("`subtests`", "use plain asserts, or parametrize the test"),
    "CheckContextManager": ("`check`", "use plain asserts"),
}


class _Unobservant(Exception):
    """The arguments are what the object is, and the remedy."""


class _Pickler(dill.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        """`recwarn` is not copied: each rank makes its own. See `rank/startup/main.py`."""
        kind = type(value)
        if str(kind.__module__).startswith(("_pytest.", "pytest_")):
            if kind.__name__ == "WarningsRecorder":
                return "recwarn"
            if kind.__name__ in _PYTEST_OBSERVERS:
                raise _Unobservant(*_PYTEST_OBSERVERS[kind.__name__])
        if kind is list and value is _list_of_caught_warnings():
            raise _Unobservant(
                "a list of caught warnings", "use `recwarn`, or catch them inside the function"
            )
        if issubclass(kind, logging.Handler) and _collects_records(value):
            raise _Unobservant("a logging handler", "add the handler inside the function")
        return None


def _list_of_caught_warnings() -> object:
    """That of the innermost `catch_warnings(record=True)`, which installs the list's `append`."""
    return getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)


def _collects_records(handler: object) -> bool:
    """Whether a logger of this process feeds it, and it keeps the records in memory."""
    if isinstance(handler, logging.StreamHandler) and not isinstance(handler.stream, io.StringIO):
        return False
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return any(handler in getattr(logger, "handlers", ()) for logger in loggers)


def pickled(function: object, name: str, *, whole: bool) -> bytes:
    """`whole` takes the globals that it uses along: a rank cannot import the caller's `__main__`."""
    try:
        _Pickler(file := io.BytesIO(), dill.settings["protocol"], recurse=whole).dump(function)
        return file.getvalue()
    except _Unobservant as error:
        why = "it uses {}, which cannot see what happens in another process; {}".format(*error.args)
    except Exception as error:
        why = f"{error}; create that object inside the function, or leave out the fixture that holds it"
    raise ScenarioError([Problem(f"{name} cannot be sent to the ranks: {why}")])
