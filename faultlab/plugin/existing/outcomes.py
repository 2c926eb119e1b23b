"""Hands pytest the outcome of a test that ran in other processes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import pytest

from faultlab.checks import validity
from faultlab.plugin.exchange import attachment_of, exchange_of
from faultlab.plugin.existing import requests
from faultlab.plugin.existing.summary import Entry, entry_of, reason_of
from faultlab.plugin.options import is_verbose, with_own_flags
from faultlab.report.terminal import flakes
from faultlab.report.terminal.run_report import publish
from faultlab.report.text import notes_to_show, printable, with_warnings
from faultlab.search.experiments import describe_rate
from faultlab.search.flakes.job import Mode, PytestJob
from faultlab.search.flakes.runs import Conditions, PytestRun, Schedule
from faultlab.search.flakes.search import FlakeSearch
from faultlab.search.flakes.suite import Suite
from faultlab.wording import counted


def report_search(item: pytest.Item, search: FlakeSearch) -> bool:
    """Report a search as the test's outcome. Return False if no other pytest could run the test."""
    attachment_of(item).update(
        existing=list(entry_of(search)), remarks=remarks_of(search.job.suite, item.config)
    )
    survey = search.job.survey
    for port in sorted(search.planner.progress.ports):
        item.user_properties.append(("faultlab_port", printable(f"{port.code} {port.line}")))
    if shown := search.shown:
        if command := flakes.replay_of(search):
            item.user_properties.append(("faultlab_replay", printable(command)))
        flakes.annotate_failure(search)
        _fail(item, flakes.describe_failure(search), shown)
    elif search.verdict == "broken":
        _log(item, _reports_with(item, "failed", printable(f"faultlab broke: {search.reason}")))
    elif search.verdict == "unproved":
        _skip(item, f"it failed, and the time ended before that was checked: {search.reason}")
    elif survey and survey.outcome == "failed" and not survey.details:
        _fail(item, [survey.exception], survey)
    elif survey and survey.outcome in ("passed", "failed", "skipped"):
        _log(item, _reports_from(item, survey))
    elif search.verdict == "not searched" and not (
        search.job.test.processes or search.job.test.request.workers
    ):
        return False
    else:
        _skip(
            item, reason_of(search) or "no time was left; give --fault-flakes more, or run it again to go on"
        )
    return True


def _skip(item: pytest.Item, reason: str) -> None:
    place = str(item.path), (item.location[1] or 0) + 1
    _log(item, _reports_with(item, "skipped", (*place, printable(f"Skipped: faultlab: {reason}"))))


def replay(item: pytest.Item, job: PytestJob, faults: Schedule, conditions: Conditions) -> None:
    """Run the test with the faults, in a private copy. As with `faultlab run`, a single run is cold."""
    runs = item.config.getoption("fault_repeat") or 1
    first_bad, failures, fired, refused = None, 0, 0, 0
    mode = Mode(warm=runs > 1 and not conditions.hash_seeds, code_from_copy=True)
    for _ in range(runs):
        run = job.run_pytest(mode, faults, conditions, survey=False)
        if run.outcome == "not run" and run.verdict != "error" and mode.code_from_copy:
            # An installed package may keep the test from being collected from the copy.
            job.discard(run)
            mode = replace(mode, code_from_copy=False)
            run = job.run_pytest(mode, faults, conditions, survey=False)
        has_fired = bool(run.history.launches) and not _why_not_fired(run) and run.outcome != "refused"
        fired += has_fired
        refused += run.outcome == "refused"
        failures += has_fired and run.outcome == "failed"
        is_skipped = run.outcome == "skipped" and not run.is_clean
        if not (first_bad or is_skipped or (has_fired and run.is_clean)):
            first_bad = run
        else:
            job.discard(run)
        if is_skipped or run.outcome == "not run":
            break
    job.keep_only(first_bad)
    notes = flakes.findings(run) if not first_bad and run.outcome == "passed" else []
    entry = Entry(job.test.name, "replayed", "", notes)
    attachment_of(item).update(existing=list(entry), remarks=remarks_of(job.suite, item.config))
    if not first_bad:
        _log(item, _reports_from(item, run))
        return
    lines = [] if first_bad.is_clean else [first_bad.exception]
    if first_bad.outcome == "refused":
        lines = [with_own_flags(first_bad.exception)]
    lines += _why_not_fired(first_bad) if first_bad.outcome not in ("not run", "refused") else []
    if runs > 1 and fired:
        lines.append(f"with the faults, {describe_rate(failures, fired)}")
        if unfired := runs - fired - refused:
            lines.append(f"in {unfired} more, a fault never fired")
        if refused:
            lines.append(f"{refused} more failed after a refusal by the sandbox, and proved nothing")
    _fail(item, [lines[0], *(f"  {line}" for line in lines[1:])], first_bad)


def note_left_alone(item: pytest.Item) -> None:
    attachment_of(item)["existing"] = list(Entry(requests.name_of(item), "faultlab's", "", []))


def _why_not_fired(run: PytestRun) -> list[str]:
    """Return the reasons why the faults did not take place as written."""
    launch = run.launch
    undamaged = filter(None, (firing.why_undamaged for firing in launch.firings))
    unfired = [*launch.blind, *undamaged, *validity.never_fired(run.scenario, launch)]
    if (nth := run.conditions.taken_port) and not any(use["is_taken"] for use in run.used_ports):
        if nth <= len(run.used_ports):
            return ["the port could not be taken, as it was in use; the test may hold it, which is safe"]
        return [f"no port was taken: the test gave its stores {counted(len(run.used_ports), 'port')}"]
    if unfired and run.scenario.faults and not launch.ranks:
        return [f"the fault {run.scenario.faults[0].describe()} never fired: the test started no ranks"]
    return unfired


def _fail(item: pytest.Item, lines: list[str], run: PytestRun) -> None:
    if page := publish(run):
        lines = [*lines, f"  report: {page}"]
        item.user_properties.append(("faultlab_report", printable(str(page))))
        attachment_of(item)["folders"].append(str(page.parent))
    text = printable("\n".join([*lines, "", run.details]).rstrip())
    reports = _reports_with(item, "failed", text)
    reports[1].duration = run.seconds
    if run.reports:
        reports[1].sections = [(name, content) for name, content in run.reports[-1]["sections"]]
    _log(item, reports)


def _reports_with(
    item: pytest.Item, outcome: Literal["failed", "skipped"], longrepr: Any
) -> list[pytest.TestReport]:
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    return [
        pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, "setup"),
        pytest.TestReport(item.nodeid, item.location, keywords, outcome, longrepr, "call"),
        pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, "teardown"),
    ]


def _reports_from(item: pytest.Item, run: PytestRun) -> list[pytest.TestReport]:
    reports = []
    for data in run.reports:
        data = data | {"nodeid": item.nodeid, "location": item.location}
        if isinstance(data["longrepr"], list):  # A skip has a tuple there, which JSON lacks.
            data["longrepr"] = tuple(data["longrepr"])
        data["sections"] = list(map(tuple, data["sections"]))
        reports.append(item.config.hook.pytest_report_from_serializable(config=item.config, data=data))
    return reports


def _log(item: pytest.Item, reports: list[pytest.TestReport]) -> None:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    exchange_of(item.config).attach(item, next((report for report in reports if report.failed), reports[-1]))
    for report in reports:
        report.user_properties = [*map(tuple, report.user_properties), *item.user_properties]  # type: ignore[list-item]
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def remarks_of(suite: Suite, config: pytest.Config) -> list[str]:
    """Return what the sandbox has refused in all of a suite's runs so far, and where those have worked."""
    notes = notes_to_show(suite.notes(), verbose=is_verbose(config))
    return list(map(printable, with_warnings(notes, list(map(with_own_flags, suite.warnings())))))
