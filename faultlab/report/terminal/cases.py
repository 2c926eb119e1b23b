"""The report on a case: its deciding run, and what its runs add up to."""

from __future__ import annotations

import contextlib
from pathlib import Path

from rich.text import Text

from faultlab.report.terminal import run_report
from faultlab.report.text import HEADINGS, headline, one_line, printable, remarks
from faultlab.runner.result import Run
from faultlab.search.outcomes import describe_rate
from faultlab.search.repeat import Tally
from faultlab.wording import limit

_SLOW_IMPORT_SHARE = 0.4
_MOST_PAGES = 20  # of the runs of one case that ended alike
_MOST_SIGNATURES = 10


def publish(run: Run) -> Path | None:
    """Writes the page and the trace of a run that did not pass. A full disk costs only those."""
    if run.dir is None or run.verdict not in ("fail", "invalid"):
        return None
    from faultlab.report.html.page import write_files

    with contextlib.suppress(OSError):
        return write_files(run.scenario, run.history, run.judgement, run.dir)
    return None


def publish_unless_repeated(tally: Tally, run: Run) -> None:
    """For a run that was just added. `faultlab report` writes the page of any other."""
    alike = tally.signatures[run.findings[0].signature].count if run.findings else tally.counts[run.verdict]
    if alike <= _MOST_PAGES or run is tally.deciding:
        publish(run)


def describe_case(tally: Tally, *, verbose: bool = False) -> Text:
    """One line for what went as it should, unless `verbose`; else the whole report."""
    run, function = tally.deciding, tally.case.function
    if tally.outcome in ("fail", "invalid"):
        replay = function.replay if function and not run.scenario.run else None
        parts = [run_report.describe(run.scenario, run.history, run.judgement, run.dir, replay=replay)]
    else:
        word, style = HEADINGS[tally.outcome]
        parts = [Text.assemble((word, style), " ", (one_line(run.scenario.name), "bold"), _remark(tally))]
        parts += [Text(f"  {one_line(remark, 400)}", "dim") for remark in remarks(run.judgement)]
        if verbose and run.history.launches:
            parts += [Text(), run_report.timeline(run.scenario, run.history, run.judgement), Text()]
    return Text("\n").join(parts + [Text(f"  {note}", "dim") for note in _notes(tally)])


def _remark(tally: Tally) -> str:
    run = tally.deciding
    if tally.outcome == "pass":
        skipped = f", and {limit(round(run._skipped_s))} skipped" if run._skipped_s >= 1 else ""
        return f" ({run.seconds:.2f} s{skipped})"
    if tally.outcome == "known":
        return f": {printable(headline(run.judgement))}"
    if tally.outcome == "fixed":
        return ": its known bug did not show; remove `known_bug` if it is fixed, or raise `repeat`"
    return f": {printable(' '.join(run.reasons))}"


def flakiness(tally: Tally) -> list[str]:
    """The failure rate of a repeated case, and its failures by signature."""
    counts = tally.counts
    if counts.total() < 2:
        return []
    failed = counts["fail"] + counts["known"]
    judged = failed + counts["pass"]
    lines = [describe_rate(failed, judged)] if judged else []
    lines += [
        f"{count:,} more with the verdict {outcome}: not counted"
        for outcome in ("invalid", "error", "skip")
        if (count := counts[outcome])
    ]
    groups = sorted(tally.signatures.values(), key=lambda alike: -alike.count)
    lines += [
        f"{alike.count:5,}x {one_line(alike.message)} ({printable(str(alike.dir))})"
        for alike in groups[:_MOST_SIGNATURES]
    ]
    if len(groups) > _MOST_SIGNATURES:
        lines.append(f"and {len(groups) - _MOST_SIGNATURES:,} more kinds")
    return lines


def _notes(tally: Tally) -> list[str]:
    notes = flakiness(tally)
    notes += map(printable, tally.case.notes())
    notes += [f"waiting took real time: {one_line(why)}" for why in tally.deciding._real_time_reasons]
    if tally.outcome == "invalid" and tally.deciding.findings:
        notes.append("this looks like the known bug, but proves nothing, as a fault did not take place")
    notes += map(one_line, tally.cold_starts)
    if tally.planned == 1 and (slow := _slow_imports(tally.deciding)):
        notes.append(
            f"imports took much of this run; to pay for them once, add `preload: [{', '.join(slow)}]`"
        )
    return notes


def _slow_imports(run: Run) -> list[str]:
    slow: set[str] = set()
    for scenario, launch in zip(run.scenario.launches(), run.history.launches, strict=False):
        for rank in launch.ranks if scenario.start_method == "warm" and not scenario.command else ():
            if sum(rank.slow_imports.values()) > _SLOW_IMPORT_SHARE * launch.end:
                slow.update(map(one_line, rank.slow_imports))
    return sorted(slow)
