"""Runs a case as a pytest test, and turns its outcome into a pass, a failure, a skip or an xfail."""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from faultlab.api import Lab
from faultlab.plugin import options
from faultlab.plugin.exchange import IS_FAULTLABS, attachment_of, with_controllers_paths
from faultlab.report.terminal.run_report import annotate_case, describe_case
from faultlab.report.text import PAGE_FILE, printable
from faultlab.runner.case import Case
from faultlab.runner.programs import Function
from faultlab.runner.result import Run
from faultlab.scenario import Problem, Scenario
from faultlab.scenario.placeholders import escape
from faultlab.search.repeat import Tally

IS_SPARE = pytest.StashKey[bool]()  # This worker only makes runs for the test, which another worker reports.


class TestLab(Lab):
    """A lab that follows pytest's options, and tells pytest where its runs are."""

    __test__ = False

    def __init__(self, item: pytest.Item) -> None:
        super().__init__(_here=item.path.parent, _out=options.out_folder(item.config))
        self._item, self._config = item, item.config
        item.stash[IS_FAULTLABS] = True

    def _run_as_test(self, case: Case) -> None:
        tally = self._run_case(case)
        _end_as_all_runs_did(tally)
        if tally.outcome == "known":
            pytest.xfail(describe_case(tally).plain.removeprefix("KNOWN BUG "))
        if tally.outcome == "skip":
            self._raise_for(tally)
        if tally.outcome != "pass":
            pytest.fail(describe_case(tally, verbose=self._is_verbose()).plain, pytrace=False)

    def _case(self, scenario: Scenario, function: Function | None) -> Case:
        if keys := options.cluster_keys(self._config):
            scenario = scenario.replace(**keys)
        return super()._case(options.sandbox_flags(self._config).apply(scenario), function)

    def _is_verbose(self) -> bool:
        return options.is_verbose(self._config)

    def _scratch(self) -> list[Path]:
        return options.scratch_folders(self._config)

    def _warn(self, warning: Problem) -> None:
        warn(self._item, replace(warning, message=options.with_own_flags(warning.message)))

    def _name(self, program_name: str) -> str:
        return escape(printable(self._item.name))

    def _function(self, function: Callable[..., object]) -> Function:
        return Function(function, replay=f"pytest {shlex.quote(self._item.nodeid)}")

    def _tally(self, case: Case) -> Tally:
        seed = options.seed_for(self._config, case.scenario.seed)
        return Tally(case, self._config.getoption("fault_repeat"), seed)

    def _run_case(self, case: Case) -> Tally:
        tally = super()._run_case(case)
        annotate_case(tally)
        folder = tally.deciding.dir
        if folder and (folder / PAGE_FILE).exists():
            self._item.user_properties.append(("faultlab_report", printable(str(folder / PAGE_FILE))))
        if folder and (tally.outcome != "pass" or (folder / PAGE_FILE).exists()):
            folders = [folder, *(bug.run.dir for bug in tally.bugs)]
            attachment_of(self._item)["folders"] += list(dict.fromkeys(map(str, folders)))
        return tally

    def _raise_for(self, tally: Tally) -> None:
        __tracebackhide__ = True
        if tally.outcome == "skip":
            pytest.skip(tally.deciding.reasons[0])
        _end_as_all_runs_did(tally)
        super()._raise_for(tally)


def warn(item: pytest.Item, warning: Problem) -> None:
    """Put a warning straight into pytest's summary, because `filterwarnings = error` would raise it."""
    if IS_SPARE in item.stash:
        return
    file, line = place_of(item, warning)
    text, path = with_controllers_paths(item.config, (warning.message, file))
    record_warning(item.ihook, text, path, line, item.nodeid)


def place_of(item: pytest.Item, warning: Problem) -> tuple[str, int]:
    """Return the file and the line of a warning, which are the test's if it has none of its own."""
    file, line = (warning.file, warning.line) if warning.file else (item.path, (item.location[1] or 0) + 1)
    return str(file), line or 1


def record_warning(hooks: Any, text: str, file: str, line: int, nodeid: str = "") -> None:
    message = warnings.WarningMessage(UserWarning(printable(text)), UserWarning, file, line)
    hooks.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": nodeid, "location": None}
    )


def name_of_case(item: pytest.Item, case: Case) -> str:
    """Return a name that all the tests of one case have, on every worker."""
    return f"{item.parent.nodeid if item.parent else ''}::{case.scenario.name}"


def replay_command(item: pytest.Item, case: Case) -> str:
    """Return the command that takes a reproducer. For a marked test, the test supplies the program."""
    nodeid = shlex.quote(item.nodeid.partition("[")[0])
    return f"pytest {nodeid} --fault-scenario" if case.function else "faultlab run"


def _end_as_all_runs_did(tally: Tally) -> None:
    if len(tally.bugs) == 1:
        end_as_ranks_did(tally.deciding)


def end_as_ranks_did(run: Run) -> None:
    """Skip the test if every rank called `pytest.skip`, or xfail it if any rank called `pytest.xfail`.

    This does nothing if anything else went wrong, in any launch.
    """
    __tracebackhide__ = True
    causes = [finding for finding in run.findings if not finding.consequence]
    errors = [process.error for finding in causes for process in finding.processes]
    if not errors or any(finding.check != "outcome" for finding in causes):
        return
    if not all(error and error.type in ("Skipped", "XFailed") for error in errors):
        return
    rank_errors = [rank.error for rank in run.ranks]
    if all(error and error.type == "Skipped" for error in errors + rank_errors):
        pytest.skip(errors[0].message if errors[0] else "")
    # A peer may lose its connection to the rank that left, but any error of its own is a failure.
    all_errors = [process.error for finding in run.findings for process in finding.processes if process.error]
    if all(error.type in ("Skipped", "XFailed") or error.origin for error in all_errors):
        for error in all_errors:
            if error.type == "XFailed":
                pytest.xfail(error.message)
