"""Hands pytest the outcome of a test that ran in other processes, and writes the session's summary."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import pytest

from faultlab.checks import validity
from faultlab.plugin.exchange import Exchange, attachment_of
from faultlab.plugin.existing import requests
from faultlab.plugin.options import with_own_flags
from faultlab.report.terminal import flakes
from faultlab.report.terminal.run_report import publish
from faultlab.report.text import printable, with_warnings
from faultlab.search.experiments import describe_rate
from faultlab.search.flakes.job import Mode, PytestJob, Suite
from faultlab.search.flakes.runs import PytestRun, Schedule
from faultlab.search.flakes.search import FlakeSearch
from faultlab.wording import counted

_MOST_LISTED = 20
_HEADINGS = {
    "flaky": "flaky",
    "failing": "failed in every run, also alone and with no fault",
    "searched": "no flake found",
    "unfinished": "no flake found, but not every point was tried",
    "no time": "got no time, so not searched; give --fault-flakes more, or select fewer tests",
    "no ranks": "started no ranks, so not searched",
    "own": "skipped, xfailed, or failed with no rank, so not searched",
    "not searched": "could not be searched",
    "refused": "not searched, as the sandbox refused something that the test needs",
    "broken": "not searched, as faultlab broke",
    "faultlab's": "ran as always, since faultlab starts the ranks; use --fault-hunt or --fault-scenario",
}


class Entry(NamedTuple):
    """One test in the summary. It is plain data, so that an xdist worker can send it."""

    name: str
    kind: str
    remark: str
    lines: list[str]


def report_search(item: pytest.Item, search: FlakeSearch) -> bool:
    """Report a search as the test's outcome. Return False if no other pytest could run the test."""
    attachment_of(item).update(existing=list(entry_of(search)), remarks=remarks_of(search.job.suite))
    survey = search.job.survey
    if shown := search.shown:
        if search.planner.find:
            item.user_properties.append(
                ("faultlab_replay", printable(flakes.replay_of(search, search.planner.find)))
            )
        _fail(item, flakes.describe_failure(search), shown)
    elif search.verdict == "broken":
        _log(item, _reports_with(item, "failed", printable(f"faultlab broke: {search.reason}")))
    elif survey and survey.outcome == "failed" and not survey.details:
        _fail(item, [survey.exception], survey)
    elif survey and survey.outcome in ("passed", "failed", "skipped"):
        _log(item, _reports_from(item, survey))
    elif search.verdict == "not searched" and not requests.is_under_torchrun():
        return False
    else:
        reason = reason_of(search) or "no time was left; give --fault-flakes more, or select fewer tests"
        place = str(item.path), (item.location[1] or 0) + 1
        _log(item, _reports_with(item, "skipped", (*place, printable(f"Skipped: faultlab: {reason}"))))
    return True


def inject(item: pytest.Item, suite: Suite, faults: Schedule) -> None:
    """Run the test with the faults, in a private copy. As with `faultlab run`, a single run is cold."""
    job = PytestJob(requests.test_of(item), suite)
    runs = item.config.getoption("fault_repeat") or 1
    first_bad, failures, fired, refused = None, 0, 0, 0
    mode = Mode(warm=runs > 1, code_from_copy=True)
    for _ in range(runs):
        run = job.run_pytest(mode, faults, survey=False)
        if run.outcome == "not run" and run.verdict != "error" and mode.code_from_copy:
            # An installed package may keep the test from being collected from the copy.
            job.discard(run)
            mode = replace(mode, code_from_copy=False)
            run = job.run_pytest(mode, faults, survey=False)
        has_fired = bool(run.history.launches) and not _why_not_fired(run) and run.outcome != "refused"
        fired += has_fired
        refused += run.outcome == "refused"
        failures += has_fired and run.outcome == "failed"
        if not first_bad and run.outcome != "skipped" and not (has_fired and run.outcome == "passed"):
            first_bad = run
        else:
            job.discard(run)
        if run.outcome in ("skipped", "not run"):
            break
    notes = flakes.findings(run) if not first_bad and run.outcome == "passed" else []
    entry = Entry(job.test.name, "injected", "", notes)
    attachment_of(item).update(existing=list(entry), remarks=remarks_of(suite))
    if not first_bad:
        _log(item, _reports_from(item, run))
        return
    lines = [] if first_bad.outcome == "passed" else [first_bad.exception]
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
    if unfired and not launch.ranks:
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
    exchange = item.config.pluginmanager.get_plugin(Exchange.NAME)
    assert isinstance(exchange, Exchange)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    exchange.attach(item, next((report for report in reports if report.failed), reports[-1]))
    for report in reports:
        report.user_properties = [*map(tuple, report.user_properties), *item.user_properties]  # type: ignore[list-item]
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def entry_of(search: FlakeSearch, *, whole: bool = False) -> Entry:
    """Return a test's entry. With `whole`, it holds what would otherwise be in the test's own report."""
    name, kind = search.job.test.name, search.verdict
    if search.shown:
        find = search.planner.find
        lines = [f"replay: {flakes.replay_of(search, find)}"] if find else []
        if whole:
            lines = [line.strip() for line in flakes.describe_failure(search)[1:]]
        return Entry(name, kind, search.shown.exception, lines)
    if kind != "searched":
        return Entry(name, kind, reason_of(search), [])
    notes = [f"note: {note}" for note in flakes.notes(search)]
    if not (search.planner.tried or search.planner.missed) and search.planner.planned:
        return Entry(name, "no time", "it passed once, with no fault", notes)
    is_whole = search.planner.tried == search.planner.planned > 0
    return Entry(name, "searched" if is_whole else "unfinished", flakes.coverage(search), notes)


def reason_of(search: FlakeSearch) -> str:
    """Return why a test was not searched."""
    return with_own_flags(search.reason) if search.verdict == "refused" else search.reason


def remarks_of(suite: Suite) -> list[str]:
    """Return what the sandbox has refused in all of a suite's runs so far, and where those have worked."""
    return list(map(printable, with_warnings(suite.notes(), list(map(with_own_flags, suite.warnings())))))


def summary_lines(entries: list[Entry], option: str, is_verbose: bool) -> Iterator[str]:
    for kind, heading in _HEADINGS.items():
        if not (alike := [entry for entry in entries if entry.kind == kind]):
            continue
        yield f"{counted(len(alike), 'test')}: {heading}"
        # A long list is cut short, but never at the cost of a find or a note.
        shown = [
            entry for index, entry in enumerate(alike) if index < _MOST_LISTED or entry.lines or is_verbose
        ]
        for entry in shown:
            yield printable(f"  {entry.name}: {entry.remark}" if entry.remark else f"  {entry.name}")
            yield from (printable(f"    {line}") for line in entry.lines)
        if len(shown) < len(alike):
            yield f"  and {len(alike) - len(shown):,} more, which -v lists"
    injected = [entry for entry in entries if entry.kind == "injected"]
    if injected:
        yield f"{counted(len(injected), 'test')} ran under {option}"
    for entry in injected:
        yield from (printable(f"  {entry.name}: note: {line}") for line in entry.lines)
    if all(entry.kind in ("no ranks", "faultlab's") for entry in entries):
        yield (
            f"{option} had nothing to act on: a rank is a child process that joins a process group. To run a "
            "test's body in ranks, mark it `faultlab` and use --fault-hunt"
        )
