"""The report on a case, which shows the run that decided its outcome and sums up its repeats."""

from __future__ import annotations

import contextlib
from pathlib import Path

from rich.text import Text

from faultlab.report.terminal import run_report
from faultlab.report.text import HEADINGS, headline, one_line, printable, remarks
from faultlab.runner.result import Run
from faultlab.search.experiments import Trial
from faultlab.search.outcomes import describe_rate
from faultlab.search.repeat import Tally
from faultlab.wording import limit

_SLOW_IMPORT_SHARE = 0.4  # Imports that take more than this share of a launch are worth preloading.
_MOST_PAGES = 20  # Pages are slow to write, and more pages for runs that ended alike would add nothing.
_MOST_SIGNATURES = 10  # A longer list would push the report itself off the screen.


def publish(run: Run) -> Path | None:
    """Write the page and the trace of a run that did not pass. A full disk does not fail the run."""
    if run.dir is None or run.verdict not in ("fail", "invalid"):
        return None
    from faultlab.report.html.page import write_files  # This loads jinja2, which a passing run does not need.

    with contextlib.suppress(OSError):
        return write_files(run.scenario, run.history, run.judgement, run.dir)
    return None


def publish_unless_repeated(tally: Tally, trial: Trial, run: Run) -> None:
    """Publish the run that was just added to a tally, unless many like it have been published."""
    alike = trial.bugs[0].seen if trial.bugs else tally.counts[run.verdict]
    if alike <= _MOST_PAGES or run is tally.deciding:
        publish(run)


def describe_case(tally: Tally, *, verbose: bool = False) -> Text:
    """Return the whole report on a failed or invalid case. Any other gets one line, unless `verbose`."""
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
        skipped = f", and {limit(round(run.skipped_s))} skipped" if run.skipped_s >= 1 else ""
        return f" ({run.seconds:.2f} s{skipped})"
    if tally.outcome == "known":
        return f": {printable(headline(run.judgement))}"
    if tally.outcome == "fixed":
        return ": its known bug did not show; remove `known_bug` if it is fixed, or raise `repeat`"
    return f": {printable(' '.join(run.reasons))}"


def flakiness(tally: Tally) -> list[str]:
    """Return lines that give the failure rate of a repeated case, and its failures by signature."""
    counts = tally.counts
    if counts.total() < 2:
        return []
    failed = counts["fail"] + counts["known"]
    judged = failed + counts["pass"]
    lines = [describe_rate(failed, judged)] if judged else []
    for outcome in ("invalid", "error", "skip"):
        if counts[outcome]:
            lines.append(f"{counts[outcome]:,} more with the verdict {outcome}: not counted")
    groups = sorted(tally.bugs, key=lambda bug: -bug.seen)
    lines += [
        f"{bug.seen:5,}x {one_line(bug.symptom.message)} ({printable(str(bug.run.dir))})"
        for bug in groups[:_MOST_SIGNATURES]
    ]
    if len(groups) > _MOST_SIGNATURES:
        lines.append(f"and {len(groups) - _MOST_SIGNATURES:,} more kinds")
    return lines


def _notes(tally: Tally) -> list[str]:
    notes = flakiness(tally)
    notes += map(printable, tally.notes())
    notes += [f"waiting took real time: {one_line(why)}" for why in tally.deciding.real_time_reasons]
    if tally.outcome == "invalid" and tally.deciding.findings:
        notes.append("this looks like the known bug, but proves nothing, as a fault did not take place")
    notes += map(one_line, tally.job.cold_starts)
    if tally.planned == 1 and (slow := _slow_imports(tally.deciding)):
        notes.append(
            f"imports took much of this run; to pay for them once, add `preload: [{', '.join(slow)}]`"
        )
    return notes


def _slow_imports(run: Run) -> list[str]:
    slow: set[str] = set()
    for scenario, launch in zip(run.scenario.launches(), run.history.launches, strict=False):
        if scenario.start_method != "warm" or scenario.command:
            continue
        for rank in launch.ranks:
            if sum(rank.slow_imports.values()) > _SLOW_IMPORT_SHARE * launch.end:
                slow.update(map(one_line, rank.slow_imports))
    return sorted(slow)
