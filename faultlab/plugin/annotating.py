"""Writes GitHub's annotations when the session ends, since pytest captures what a test prints.

The annotations of a test travel on one of its reports, so that those of an xdist worker reach the controller.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from faultlab.report import github

_FIELD = "faultlab_annotations"  # This is an attribute of a test's report.


class Annotations:
    """The hooks that are registered only under GitHub Actions."""

    def __init__(self) -> None:
        self._of_test: list[str] = []
        self._of_session: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        with github.collecting() as self._of_test:
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A test that passes has expected the failures of its runs, so only their warnings are kept."""
        if self._of_test and (report.failed or report.when == "teardown"):
            kept = [line for line in self._of_test if report.failed or not github.is_error(line)]
            setattr(report, _FIELD, kept)
            self._of_test.clear()
        self._of_session += getattr(report, _FIELD, [])

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if not hasattr(config, "workerinput"):
            github.write(self._of_session)
