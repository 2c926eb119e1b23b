"""The report on a sweep or a hunt: the map, each distinct failure, and what it all adds up to."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from faultlab.report.sweep_map import MAP_FILE, SweepMap
from faultlab.report.terminal import run_report
from faultlab.report.terminal.cases import publish
from faultlab.report.text import HEADINGS, one_line, printable, with_warnings
from faultlab.search.failure import Failure
from faultlab.search.outcomes import bound, percent
from faultlab.search.search import Search
from faultlab.search.sweep import Sweep
from faultlab.wording import counted, listed

_COUNTS = {
    "pass": "passed",
    "fail": "failed",
    "known": "showed the known bug",
    "invalid": "proved nothing",
    "error": "broke faultlab",
}
_MOST_IN_FULL = 5
_LONGEST_ANNOUNCEMENT = 300


def publish_search(search: Search) -> None:
    """Writes the pages. A full disk costs only those."""
    for failure in search.failures.values():
        publish(failure.result.run)
    if isinstance(search, Sweep) and search.cells:
        with contextlib.suppress(OSError):
            SweepMap.of(search).write_page(search.folder)


def summary_json(search: Search) -> dict[str, Any]:
    counts, page = search.counts, search.folder / MAP_FILE
    return {
        "scenario": search.name,
        "verdict": search.outcome,
        "runs": counts.total(),
        "failures": len(search.failures),
        "verdicts": dict(counts),
        "seconds": round(search.seconds, 3),
        "seed": search.seed,
        "dir": str(search.folder),
        "map": str(page) if page.exists() else None,
        "notes": with_warnings(search.notes(), search.warnings()),
        "reasons": list(troubles(search)),
    }


def troubles(search: Search) -> Iterator[str]:
    """Why the search proved less than it might have."""
    if search.obstacle:
        yield ": ".join([search.obstacle, *(search.fault_free.run.reasons[:1] if search.fault_free else ())])
    if search.unreached:
        yield f"nothing could strike at {listed(search.unreached, 'or')}; see `faultlab points`"
    if search.missed:
        first = min(search.missed, key=lambda arrival: arrival.t)
        yield (
            f"later runs did not get to {counted(len(search.missed), 'point')} of the fault-free run, "
            f"such as {first.at} #{first.nth} on rank {first.rank_key}; "
            "does the program keep state between runs?"
        )
    if search.interrupted:
        yield "interrupted; this is what was found so far"
    for outcome, reasons in search.reasons.items():
        yield from (f"a run {_COUNTS[outcome]}: {reason}" for reason in reasons)


def describe_search(search: Search, *, replay: str = "faultlab run", with_map: bool = True) -> Text:
    """`replay` is the command that takes a reproducer."""
    blocks = [_failure(failure, replay) for failure in search.failures.values()]
    notes = [Text(f"  {printable(trouble)}", "yellow") for trouble in troubles(search)]
    notes += [Text(f"  {one_line(note)}", "dim") for note in search.notes()]
    if with_map and isinstance(search, Sweep) and search.cells:
        blocks.append(SweepMap.of(search).describe())
        notes.append(Text(f"  map: {printable(str(search.folder / MAP_FILE))}"))
    return Text("\n\n").join([*blocks, Text("\n").join([headline(search), *notes])])


def announcement(failure: Failure) -> str:
    """One line, for the moment at which it is found."""
    message = one_line(failure.result.findings[0].message, _LONGEST_ANNOUNCEMENT)
    return f"found failure {failure.number}: {message} ({printable(str(failure.reproducer))})"


def headline(search: Search) -> Text:
    counts, runs = search.counts, search.counts.total()
    found = counted(len(search.failures), "distinct failure") if search.failures else "no failure"
    tally = ", ".join(f"{counts[key]:,} {words}" for key, words in _COUNTS.items() if counts[key])  # type: ignore[index]
    text = f"{found} in {counted(runs, 'run')} ({tally})" if runs else "no run with a fault of its own"
    if search.kind == "hunt" and search.outcome == "pass" and not counts["known"]:
        text += f", so under {percent(bound(counts['pass']))} of such schedules fail (95% confidence)"
    name = (one_line(search.name), "bold")
    when = (f" [{search.seconds:.1f} s, seed {search.seed}]", "dim")
    return Text.assemble(HEADINGS[search.outcome], f" {search.kind} of ", name, f": {text}", when)


def _failure(failure: Failure, replay: str) -> Text:
    run, candidate = failure.result.run, failure.result.candidate
    command = f"{replay} {shlex.quote(str(failure.reproducer))}"
    if failure.number <= _MOST_IN_FULL:
        report = run_report.describe(run.scenario, run.history, run.judgement, run.dir, replay=command)
    else:
        report = Text(printable(f"{failure.result.findings[0].message}\n  replay: {command}"))
    faults = [f"fault: {fault.describe()}" for fault in candidate.faults] or [
        "it needs no fault of the search's"
    ]
    seen = f"seen in {counted(failure.seen, 'run')}; reproducer: {failure.confirmation()}"
    lines = [*faults, *[f"ranks: {candidate.ranks}"] * bool(candidate.ranks), seen]
    return Text.assemble(
        (f"[{failure.number}] ", "bold red"), report, *(f"\n  {printable(line)}" for line in lines)
    )
