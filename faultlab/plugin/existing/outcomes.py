"""Hands pytest the outcome of a test that ran in other processes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import pytest

from faultlab.checks import validity as fault_checks
from faultlab.plugin.exchange import Exchange, attachment_of
from faultlab.plugin.existing import requests, summary
from faultlab.plugin.options import with_own_flags
from faultlab.report.terminal import flakes
from faultlab.report.terminal.cases import publish
from faultlab.report.text import printable
from faultlab.search.flakes.runs import Mode, Result, Runner, Schedule
from faultlab.search.flakes.search import FlakeSearch
from faultlab.search.outcomes import describe_rate


def report_search(item: pytest.Item, search: FlakeSearch, runner: Runner) -> bool:
    """False if no other process could run the test, so that this one has to."""
    attachment_of(item).update(existing=list(summary.entry_of(search)), remarks=summary.remarks_of(runner))
    own = search.own
    if shown := search.shown:
        if search.find:
            item.user_properties.append(
                ("faultlab_replay", printable(flakes.replay_of(search, search.find.schedule)))
            )
        _fail(item, flakes.describe_failure(search), shown)
    elif search.verdict == "broken":
        _log(item, _made_up(item, "failed", printable(f"faultlab broke: {search.reason}")))
    elif own and own.outcome == "failed" and not own.details:
        _fail(item, [own.exception], own)
    elif own and own.outcome in ("passed", "failed", "skipped"):
        _log(item, _own_reports(item, own))
    elif search.verdict == "not searched" and not requests.is_under_torchrun():
        return False
    else:
        reason = (
            summary.reason_of(search) or "no time was left; give --fault-flakes more, or select fewer tests"
        )
        place = str(item.path), (item.location[1] or 0) + 1
        _log(item, _made_up(item, "skipped", (*place, printable(f"Skipped: faultlab: {reason}"))))
    return True


def inject(item: pytest.Item, runner: Runner, faults: Schedule) -> None:
    """Run the test with the faults, in a private copy. As with `faultlab run`, a single run is cold."""
    test, runs = requests.test_of(item), item.config.getoption("fault_repeat") or 1
    first_bad, failures, fired, refused = None, 0, 0, 0
    mode = Mode(warm=runs > 1, code_from_copy=True)
    for _ in range(runs):
        result = runner.run(test, mode, faults, survey=False)
        if result.outcome == "not run" and result.run.verdict != "error" and mode.code_from_copy:
            runner.discard(
                result
            )  # an installed package may keep the test from being collected from the copy
            mode = replace(mode, code_from_copy=False)
            result = runner.run(test, mode, faults, survey=False)
        has_fired = bool(result.run.history.launches) and not _doubts(result) and result.outcome != "refused"
        fired += has_fired
        refused += result.outcome == "refused"
        failures += has_fired and result.outcome == "failed"
        if not first_bad and result.outcome != "skipped" and not (has_fired and result.outcome == "passed"):
            first_bad = result
        else:
            runner.discard(result)
        if result.outcome in ("skipped", "not run"):
            break
    notes = flakes.findings(result) if not first_bad and result.outcome == "passed" else []
    entry = summary.Entry(test.name, "injected", "", notes)
    attachment_of(item).update(existing=list(entry), remarks=summary.remarks_of(runner))
    if not first_bad:
        _log(item, _own_reports(item, result))
        return
    lines = [] if first_bad.outcome == "passed" else [first_bad.exception]
    if first_bad.outcome == "refused":
        lines = [with_own_flags(first_bad.exception)]
    lines += _doubts(first_bad) if first_bad.outcome not in ("not run", "refused") else []
    if runs > 1 and fired:
        lines.append(f"with the faults, {describe_rate(failures, fired)}")
        if unfired := runs - fired - refused:
            lines.append(f"in {unfired} more, a fault never fired")
        if refused:
            lines.append(f"{refused} more failed after a refusal by the sandbox, and proved nothing")
    _fail(item, [lines[0], *(f"  {line}" for line in lines[1:])], first_bad)


def note_left_alone(item: pytest.Item) -> None:
    attachment_of(item)["existing"] = list(summary.Entry(requests.name_of(item), "faultlab's", "", []))


def _doubts(result: Result) -> list[str]:
    """Why the faults did not take place as written."""
    launch = result.launch
    unfired = [*launch.blind, *fault_checks.never_fired(result.run.scenario, launch)]
    if unfired and not launch.ranks:
        return [f"{unfired[0].rpartition(': ')[0] or unfired[0]}: the test started no ranks"]
    return unfired


def _fail(item: pytest.Item, lines: list[str], result: Result) -> None:
    if page := publish(result.run):
        lines = [*lines, f"  report: {page}"]
        item.user_properties.append(("faultlab_report", printable(str(page))))
        attachment_of(item)["folders"].append(str(page.parent))
    text = printable("\n".join([*lines, "", result.details]).rstrip())
    reports = _made_up(item, "failed", text)
    reports[1].duration = result.run.seconds
    reports[1].sections = [
        (name, content) for its in result.reports[-1:] for name, content in its["sections"]
    ]
    _log(item, reports)


def _made_up(
    item: pytest.Item, outcome: Literal["failed", "skipped"], longrepr: Any
) -> list[pytest.TestReport]:
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    return [
        pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, "setup"),
        pytest.TestReport(item.nodeid, item.location, keywords, outcome, longrepr, "call"),
        pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, "teardown"),
    ]


def _own_reports(item: pytest.Item, result: Result) -> list[pytest.TestReport]:
    reports = []
    for data in result.reports:
        data = data | {"nodeid": item.nodeid, "location": item.location}
        if isinstance(data["longrepr"], list):  # of a skip. JSON has no tuples
            data["longrepr"] = tuple(data["longrepr"])
        data["sections"] = list(map(tuple, data["sections"]))
        reports.append(item.config.hook.pytest_report_from_serializable(config=item.config, data=data))
    return reports


def _log(item: pytest.Item, reports: list[pytest.TestReport]) -> None:
    exchange = item.config.pluginmanager.get_plugin(Exchange.NAME)
    assert isinstance(exchange, Exchange)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    exchange.attach(item, next((report for report in reports if report.failed), reports[-1]))
    for report in reports:
        report.user_properties = [*map(tuple, report.user_properties), *item.user_properties]  # type: ignore[list-item]
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
