"""Writes the session's summary: what was found, and which tests were not searched, or not to the end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from faultlab.plugin.options import with_own_flags
from faultlab.report.terminal import flakes
from faultlab.report.text import printable, with_warnings
from faultlab.search.flakes.job import Suite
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


def lines(entries: list[Entry], option: str, is_verbose: bool) -> Iterator[str]:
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
