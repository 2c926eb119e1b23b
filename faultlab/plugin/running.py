"""Running a case as a test."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path

import pytest

from faultlab.api import Lab
from faultlab.history.folders import DEFAULT_OUT
from faultlab.report.cases import describe_case
from faultlab.report.summary import PAGE_FILE
from faultlab.report.text import printable
from faultlab.runner.case import Case
from faultlab.runner.programs import Function
from faultlab.scenario import Scenario
from faultlab.search.repeat import Tally


class TestLab(Lab):
    """A lab that follows pytest's options, and tells pytest where its runs are."""

    __test__ = False

    def __init__(self, item: pytest.Item) -> None:
        config = self._config = item.config
        given = config.getoption("fault_out")
        out = config.invocation_params.dir / given if given else config.rootpath / DEFAULT_OUT
        super().__init__(_here=item.path.parent, _out=Path(out))
        self._item = item

    def _run_as_test(self, scenario: Scenario, body: Callable[..., object] | None = None) -> None:
        tally = self._run_case(Case(scenario, out=self._out, function=body and self._function(body)))
        errors = [rank.error for rank in tally.deciding.ranks]
        if errors and all(error and error.type == "Skipped" for error in errors):
            pytest.skip(errors[0].message if errors[0] else "")
        if tally.outcome == "known":
            pytest.xfail(describe_case(tally).plain.removeprefix("KNOWN BUG "))
        if tally.outcome == "skip":
            self._complain(tally)
        if tally.outcome != "pass":
            pytest.fail(describe_case(tally).plain, pytrace=False)

    def _name(self, of_program: str) -> str:
        return printable(self._item.name).replace("${", "$${")

    def _function(self, function: Callable[..., object]) -> Function:
        return Function(function, replay=f"pytest {shlex.quote(self._item.nodeid)}")

    def _tally(self, case: Case) -> Tally:
        return Tally(case, self._config.getoption("fault_repeat"), self._config.getoption("fault_seed"))

    def _run_case(self, case: Case) -> Tally:
        tally = super()._run_case(case)
        if (folder := tally.deciding.dir) and (folder / PAGE_FILE).exists():
            self._item.user_properties.append(("faultlab_report", printable(str(folder / PAGE_FILE))))
        return tally

    def _complain(self, tally: Tally) -> None:
        __tracebackhide__ = True
        if tally.outcome == "skip":
            pytest.skip(tally.deciding.reasons[0])
        super()._complain(tally)
