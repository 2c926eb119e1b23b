"""Running a case as a test."""

from __future__ import annotations

import shlex
from collections.abc import Callable

import pytest

from faultlab.api import Lab
from faultlab.plugin import options
from faultlab.plugin.exchange import parcel_of
from faultlab.plugin.options import Share
from faultlab.report.cases import describe_case
from faultlab.report.summary import PAGE_FILE
from faultlab.report.text import printable
from faultlab.runner.case import Case
from faultlab.runner.programs import Function
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape
from faultlab.search.repeat import Tally


class TestLab(Lab):
    """A lab that follows pytest's options, and tells pytest where its runs are."""

    __test__ = False

    def __init__(self, item: pytest.Item) -> None:
        super().__init__(_here=item.path.parent, _out=options.out_folder(item.config))
        self._item, self._config = item, item.config

    def _run_as_test(
        self, scenario: Scenario, body: Callable[..., object] | None = None, share: Share | None = None
    ) -> None:
        case = Case(scenario, out=self._out, function=body and self._function(body))
        if share:
            from faultlab.plugin.searching import run_share

            run_share(self._item, case, share)
            return
        tally = self._run_case(case)
        if len(tally.signatures) == 1:
            skip_if_ranks_did(tally.deciding)
        if tally.outcome == "known":
            pytest.xfail(describe_case(tally).plain.removeprefix("KNOWN BUG "))
        if tally.outcome == "skip":
            self._complain(tally)
        if tally.outcome != "pass":
            pytest.fail(describe_case(tally).plain, pytrace=False)

    def _name(self, of_program: str) -> str:
        return escape(printable(self._item.name))

    def _function(self, function: Callable[..., object]) -> Function:
        return Function(function, replay=f"pytest {shlex.quote(self._item.nodeid)}")

    def _tally(self, case: Case) -> Tally:
        seed = options.seed_for(self._config, case.scenario.seed)
        return Tally(case, self._config.getoption("fault_repeat"), seed)

    def _run_case(self, case: Case) -> Tally:
        tally = super()._run_case(case)
        if (folder := tally.deciding.dir) and (folder / PAGE_FILE).exists():
            self._item.user_properties.append(("faultlab_report", printable(str(folder / PAGE_FILE))))
        if folder and tally.outcome != "pass":
            folders = [folder, *(alike.dir for alike in tally.signatures.values())]
            parcel_of(self._item)["folders"] += list(dict.fromkeys(map(str, folders)))
        return tally

    def _complain(self, tally: Tally) -> None:
        __tracebackhide__ = True
        if tally.outcome == "skip":
            pytest.skip(tally.deciding.reasons[0])
        super()._complain(tally)


def skip_if_ranks_did(run: Run) -> None:
    """Only if nothing else went wrong, in any launch."""
    causes = [finding for finding in run.findings if not finding.consequence]
    errors = [rank.error for rank in run.ranks] + [p.error for finding in causes for p in finding.processes]
    only_ended = all(finding.check == "outcome" for finding in causes)
    if errors and only_ended and all(error and error.type == "Skipped" for error in errors):
        pytest.skip(errors[0].message if errors[0] else "")
