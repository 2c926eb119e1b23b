"""Measures code coverage in a rank. The data is saved before any fault that may end or hang the rank."""

from __future__ import annotations

import warnings
from typing import Any

_running: list[Any] = []


def start(keywords: dict[str, Any] | None) -> None:
    if keywords is None:
        return
    try:
        import coverage
    except ImportError:  # A command may run the Python of another environment.
        return
    measurement = coverage.Coverage.current() or coverage.Coverage(data_suffix=True, **keywords)
    measurement.set_option(
        "run:disable_warnings", ["no-data-collected", "module-not-measured", "module-not-imported"]
    )
    if measurement is not coverage.Coverage.current():
        measurement.start()
    _running.append(measurement)


def save() -> None:
    for measurement in _running:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            measurement.save()
