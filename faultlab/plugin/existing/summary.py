"""Writes the session's summary: each test under a heading, the ports that can clash, and the coverage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from faultlab.grouping import grouped
from faultlab.plugin.options import with_own_flags
from faultlab.report.terminal import flakes
from faultlab.report.text import explain_pointer, printable
from faultlab.search.flakes.memory import Memory, Progress
from faultlab.search.flakes.search import FlakeSearch
from faultlab.wording import counted

_MOST_LISTED = 20
# If the workers that share a test's search disagree, the earlier heading is the test's.
_HEADINGS = {
    "flaky": "flaky",
    "failing": "failed in every run, also alone and with no fault",
    "broken": "not searched, as faultlab broke",
    "unproved": "failed, but the time ended before that was checked; the next search begins there",
    "unexplained": "failed under a schedule, but not often enough to blame it, or not with real spawn",
    "flaky before": "did not fail this time, but an earlier search found the same code flaky",
    "whole": "no flake found",
    "searched": "no flake found, but not every point was tried",
    "no ranks": "started no ranks, so not searched",
    "own": "skipped, xfailed, or failed with no rank, so not searched",
    "not searched": "could not be searched",
    "refused": "not searched, as the sandbox refused something that the test needs",
    "no time": "got no time in this session; give --fault-flakes more, or run it again to go on",
    "faultlab's": "ran as always, since faultlab starts the ranks; use --fault-hunt or --fault-scenario",
}


class Entry(NamedTuple):
    """One test in the summary, or one worker's share of it. It is plain data, which a worker can send."""

    name: str
    kind: str  # This is the key of a heading, or else "replayed".
    remark: str
    lines: list[str]
    progress: str = ""  # This is the JSON of the test's `Progress`, if it was to be searched.
    command: str = ""  # This runs the test alone.


def entry_of(search: FlakeSearch, *, whole: bool = False) -> Entry:
    """Return a test's entry. With `whole`, it holds what would otherwise be in the test's own report."""
    remark, lines = reason_of(search), [f"note: {note}" for note in flakes.notes(search)]
    if search.shown:
        replay = flakes.replay_of(search)
        remark, lines = search.shown.exception, [f"replay: {replay}"] if replay else []
        if whole:
            lines = [line.strip() for line in flakes.describe_cause(search)]
    progress = search.planner.progress.model_dump_json()
    return Entry(search.job.test.name, search.verdict, remark, lines, progress, flakes.command_for(search))


def reason_of(search: FlakeSearch) -> str:
    """Return why a test was not searched."""
    return with_own_flags(search.reason) if search.verdict == "refused" else search.reason


class Summary:
    """Collects the entries of a session, and stores each test's progress as its entry arrives."""

    def __init__(self, option: str, memory: Memory) -> None:
        self.memory = memory
        self.remarks: dict[str | None, list[str]] = {}  # These are the latest of each xdist worker.
        self._option = option
        self._entries: dict[str, Entry] = {}
        self._progress: dict[str, Progress] = {}  # This is by a test's name, as `_entries` is.
        self._before: dict[str, Progress] = {}  # This is by a test's key.

    def remember(self, progress: dict[str, Progress]) -> None:
        self._before = progress

    def add(self, entry: Entry) -> None:
        if entry.progress:
            progress = Progress.model_validate_json(entry.progress)
            if other := self._progress.get(entry.name):
                progress = progress.joined_with(other, self._before.get(progress.test))
            self._progress[entry.name] = progress
            if progress.time > self._time_before(progress):
                self.memory.save(progress)
        if (other_entry := self._entries.get(entry.name)) and entry.kind in _HEADINGS:
            first, second = sorted([other_entry, entry], key=lambda each: list(_HEADINGS).index(each.kind))
            lines = [*first.lines, *second.lines] if first.kind == second.kind else first.lines
            entry = first._replace(lines=list(dict.fromkeys(lines)))
        self._entries[entry.name] = entry

    def _time_before(self, progress: Progress) -> float:
        return before.time if (before := self._before.get(progress.test)) else 0.0

    def lines(self, *, is_verbose: bool) -> Iterator[str]:
        if not self._entries:
            return
        entries = list(map(self._with_coverage, self._entries.values()))
        lines = [
            *_under_headings(entries, is_verbose),
            *self._ports(),
            *self._replayed(entries),
            *self._coverage(entries),
            *self.memory.warnings,
        ]
        yield from map(printable, lines)
        yield from dict.fromkeys(line for remarks in self.remarks.values() for line in remarks)

    def _with_coverage(self, entry: Entry) -> Entry:
        progress = self._progress.get(entry.name)
        if entry.kind == "no time" and progress and progress.planned:
            return entry._replace(remark=f"so far, {flakes.coverage(progress)}")
        if entry.kind not in ("searched", "unexplained") or not progress:
            return entry
        if progress.flaky:
            return entry._replace(kind="flaky before", remark=progress.flaky)
        if not (progress.tried or progress.missed or progress.seeds_tried):
            return entry._replace(kind="no time", remark="it ran once, with no fault")
        is_whole = entry.kind == "searched" and progress.is_whole
        return entry._replace(kind="whole" if is_whole else entry.kind, remark=flakes.coverage(progress))

    def _ports(self) -> Iterator[str]:
        found = [(port, name) for name, progress in self._progress.items() for port in sorted(progress.ports)]
        for at_one_line in grouped(found, lambda pair: pair[0].line):
            port, name = at_one_line[0]
            tests = list(dict.fromkeys(name for _, name in at_one_line))
            yield from flakes.describe_port(port, tests, self._entries[name].command)
        if found:
            yield explain_pointer(port.code for port, _ in found)

    def _replayed(self, entries: list[Entry]) -> Iterator[str]:
        if replayed := [entry for entry in entries if entry.kind == "replayed"]:
            yield f"{counted(len(replayed), 'test')} ran under {self._option}"
        for entry in replayed:
            yield from (f"  {entry.name}: note: {line}" for line in entry.lines)

    def _coverage(self, entries: list[Entry]) -> Iterator[str]:
        if all(entry.kind in ("no ranks", "faultlab's") for entry in entries):
            yield (
                f"{self._option} had nothing to act on: a rank is a process that joins a group, or opens a "
                "store. To run a test's body in ranks, mark it `faultlab` and use --fault-hunt"
            )
        searchable = [progress for progress in self._progress.values() if progress.planned]
        waiting = [entry.name for entry in entries if entry.kind in ("no time", "unproved")]
        unknown = sum(not self._progress[name].time for name in waiting)
        if searchable or unknown:
            yield flakes.describe_total(searchable, unknown)


def _under_headings(entries: list[Entry], is_verbose: bool) -> Iterator[str]:
    for kind, heading in _HEADINGS.items():
        if not (alike := [entry for entry in entries if entry.kind == kind]):
            continue
        yield f"{counted(len(alike), 'test')}: {heading}"
        # A long list is cut short, but never at the cost of a find or a note.
        shown = [
            entry for index, entry in enumerate(alike) if index < _MOST_LISTED or entry.lines or is_verbose
        ]
        for entry in shown:
            yield f"  {entry.name}: {entry.remark}" if entry.remark else f"  {entry.name}"
            yield from (f"    {line}" for line in entry.lines)
        if len(shown) < len(alike):
            yield f"  and {len(alike) - len(shown):,} more, which -v lists"
