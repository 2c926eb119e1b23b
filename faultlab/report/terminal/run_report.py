"""Reports a run in the terminal: the findings, a timeline, the evidence, and then where to read on.

The report on a case shows the run that decided its outcome, and sums up its repeats.
"""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rich.text import Text

from faultlab.findings import Finding, Judgement
from faultlab.history.folders import SCENARIO_FILE
from faultlab.history.model import History, Launch
from faultlab.report import diagnostics, github
from faultlab.report.diagnostics import Diagnostic
from faultlab.report.excerpts import Excerpt, Stack, merged_stacks, relevant_output, relevant_tracebacks
from faultlab.report.moments import Row, chronicle, paired
from faultlab.report.quotes import Sources
from faultlab.report.terminal import run_report
from faultlab.report.text import (
    HEADINGS,
    PAGE_FILE,
    findings_of,
    headline,
    in_brief,
    notes_to_show,
    one_line,
    other_reasons,
    printable,
    remarks,
    tag,
)
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.search.experiments import Trial, describe_rate
from faultlab.search.repeat import Tally
from faultlab.wording import counted, describe_ranks, limit

_ROW_STYLES = {"fault": "magenta", "evidence": "red", "abort": "yellow", "exit": "dim", "stuck": "dim"}
_WIDEST_WHO = 32  # A longer text does not widen its column, and only shifts the rest of its row.
_WIDEST_WHAT = 64
# These limits keep a report to a screen or two. It says what it left out, and the page has the rest.
_MOST_ROWS = 12
_MOST_FINDINGS = 6
_MOST_EXCERPTS = 3
_MOST_STACKS = 4
_MOST_FRAMES = 6
_LONGEST_OUTPUT_LINE = 300

Block = list[Text]
_SLOW_IMPORT_SHARE = 0.4  # Imports that take more than this share of a launch are worth preloading.
_MOST_PAGES = 20  # Pages are slow to write, and more pages for runs that ended alike would add nothing.
_MOST_SIGNATURES = 10  # A longer list would push the report itself off the screen.


def describe(
    scenario: Scenario,
    history: History,
    judgement: Judgement,
    folder: Path | None,
    *,
    replay: str | None = None,
    verbose: bool = False,
) -> Text:
    """Return the whole report. It has no control character but newlines, and nothing is read as markup."""
    title = Text.assemble(HEADINGS[judgement.verdict], " ", (one_line(scenario.name), "bold"))
    if cause := headline(judgement):
        title.append(f": {printable(cause)}")
    replay = replay or _replay_command(folder)
    found = diagnostics_of(scenario, history, judgement, folder, replay=replay)
    last = [] if judgement.findings or not replay else _lines(f"replay: {replay}")
    last += _lines(pointer, "dim") if (pointer := diagnostics.pointer_for(found)) else []
    return Text("\n\n").join(
        [title, *body(found, scenario, history, judgement, folder, last, verbose=verbose)]
    )


def diagnostics_of(
    scenario: Scenario, history: History, judgement: Judgement, folder: Path | None, *, replay: str | None
) -> list[Diagnostic]:
    """Present the first few findings and warnings. The first cause has the command that replays the run."""
    chosen = (*judgement.findings[:_MOST_FINDINGS], *judgement.warnings[:_MOST_FINDINGS])
    sources = Sources(scenario, history, folder)
    found = diagnostics.of_findings(chosen, sources, has_launches=len(history.launches) > 1)
    if judgement.findings:
        found[0] = replace(found[0], replay=replay)
    return found


def body(
    found: Sequence[Diagnostic],
    scenario: Scenario,
    history: History,
    judgement: Judgement,
    folder: Path | None,
    last: Iterable[Text] = (),
    *,
    verbose: bool,
) -> list[Text]:
    """Return the paragraphs of a report below its title. `last` are its last lines."""
    notes = notes_to_show(remarks(judgement), verbose=verbose)
    blocks = [
        _more(len(judgement.findings) - _MOST_FINDINGS, "more finding")
        + _more(len(judgement.warnings) - _MOST_FINDINGS, "more warning"),
        *_timelines(scenario, history, judgement),
        _untested(judgement),
        [line for note in notes for line in _lines(note, "dim")],
    ]
    for launch in history.launches:
        findings = findings_of(judgement, launch)
        if findings or judgement.verdict == "invalid":
            blocks += _evidence(launch, findings, _place(history, launch.number))
    page = _lines(f"report: {folder / PAGE_FILE}") if folder and (folder / PAGE_FILE).is_file() else []
    return [*map(diagnostics.describe, found), *_indented([*blocks, [*page, *last]])]


def timeline(scenario: Scenario, history: History, judgement: Judgement) -> Text:
    """Return only the timeline. Its times count from each launch's first fault, or else its start."""
    return Text("\n\n").join(_indented(_timelines(scenario, history, judgement)))


def _indented(blocks: Iterable[Block]) -> list[Text]:
    return [Text("\n").join(Text("  ") + line for line in block) for block in blocks if block]


def _lines(text: str, style: str = "", *, indent: str = "") -> Block:
    return [Text(indent + line, style) for line in printable(text).split("\n")]


def _place(history: History, number: int) -> str:
    return f" in launch {number}" if len(history.launches) > 1 else ""


def _timelines(scenario: Scenario, history: History, judgement: Judgement) -> Iterator[Block]:
    for plan, launch in paired(scenario, history):
        rows = _table(*chronicle(plan, launch, findings_of(judgement, launch), _MOST_ROWS))
        yield [Text(f"launch {launch.number}", "bold"), *rows] if len(history.launches) > 1 else rows


def _table(rows: list[Row], left_out: int) -> Block:
    time_width = max((len(row.time) for row in rows), default=0)
    who_width = max((len(row.who) for row in rows if len(row.who) <= _WIDEST_WHO), default=0)
    what_width = max((len(row.what) for row in rows if row.site and len(row.what) <= _WIDEST_WHAT), default=0)
    lines = []
    for row in rows:
        line = Text.assemble((row.time.rjust(time_width), "dim"), f"  {row.who.ljust(who_width)}  ")
        line.append(row.what, _ROW_STYLES.get(row.kind))
        if row.site:
            line.append(" " * (what_width - len(row.what)) + f"  {row.site}", "cyan")
        lines.append(line)
    return lines + _more(left_out, "more line")


def _more(number: int, noun: str, indent: str = "") -> Block:
    return [Text(f"{indent}({counted(number, noun)} left out)", "dim")] if number > 0 else []


def _untested(judgement: Judgement) -> Block:
    reasons = other_reasons(judgement)
    lines = [line for reason in reasons[:_MOST_FINDINGS] for line in _lines(f"also: {reason}", "yellow")]
    lines += _more(len(reasons) - _MOST_FINDINGS, "more reason")
    if judgement.verdict == "invalid":
        lines.append(Text("No check failed, but this run proves nothing, so it does not count as passed."))
    return lines


def _evidence(launch: Launch, findings: Sequence[Finding], place: str) -> Iterator[Block]:
    yield from _excerpts("traceback", relevant_tracebacks(launch, findings), place)
    output = relevant_output(launch, findings)
    for excerpt in output:
        excerpt.text = "\n".join(one_line(line, _LONGEST_OUTPUT_LINE) for line in excerpt.text.split("\n"))
    yield from _excerpts("output", output, place)
    culprits = {process for finding in findings for process in finding.culprit_processes}
    stacks = merged_stacks(launch.processes)
    relevant = [s for s in stacks if s.processes[0].role == "rank" or not culprits.isdisjoint(s.processes)]
    stacks = relevant or stacks
    stacks.sort(key=lambda stack: (not stack.main, culprits.isdisjoint(stack.processes)))
    lines = [line for stack in stacks[:_MOST_STACKS] for line in _stack(stack, place)]
    yield lines + _more(len(stacks) - _MOST_STACKS, "more stack")


def _excerpts(noun: str, excerpts: list[Excerpt], place: str) -> Iterator[Block]:
    for excerpt in excerpts[:_MOST_EXCERPTS]:
        who = one_line(describe_ranks(excerpt.processes))
        yield [Text(f"{noun} of {who}{place}:", "bold"), *_lines(excerpt.text, indent="  ")]
    if rest := [process for excerpt in excerpts[_MOST_EXCERPTS:] for process in excerpt.processes]:
        yield [Text(f"({noun} of {one_line(describe_ranks(rest))} left out)", "dim")]


def _stack(stack: Stack, place: str) -> Block:
    who = one_line(describe_ranks(stack.processes))
    title = f"stack of {who}" if stack.main else f"another thread of {who}"
    frames = [Text(f"  {one_line(line.text)}", "dim" if line.folded else "") for line in stack.lines]
    if len(frames) > _MOST_FRAMES:
        # The innermost frames say what the thread is doing, and the outermost are most often the user's.
        frames[_MOST_FRAMES - 3 : -2] = _more(len(frames) - _MOST_FRAMES + 1, "frame", "  ")
    return [Text(f"{title}{place}, innermost first:", "bold"), *frames]


def _replay_command(folder: Path | None) -> str | None:
    if not folder:
        return None
    path = str(folder / SCENARIO_FILE)
    return shlex.join(["faultlab", "run", f"./{path}" if path.startswith("-") else path])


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


def annotate_case(tally: Tally) -> None:
    """Annotate the findings of a case's deciding run under GitHub Actions. A known bug gets no annotation."""

    def found() -> Iterator[Diagnostic]:
        run = tally.deciding
        replay = _replay_of_function(tally) or _replay_command(run.dir)
        for diagnostic in diagnostics_of(run.scenario, run.history, run.judgement, run.dir, replay=replay):
            if tally.outcome == "fail" or diagnostic.severity == "warning":
                yield diagnostic

    github.annotate(found())


def _replay_of_function(tally: Tally) -> str | None:
    function = tally.case.function
    return function.replay if function and not tally.deciding.scenario.run else None


def describe_case(tally: Tally, *, verbose: bool = False) -> Text:
    """Return the whole report on a failed or invalid case. Any other gets one line, unless `verbose`."""
    run = tally.deciding
    notes = [Text(f"  {note}", "dim") for note in _case_notes(tally, verbose=verbose)]
    if tally.outcome in ("fail", "invalid"):
        judged = run.scenario, run.history, run.judgement, run.dir
        report = run_report.describe(*judged, replay=_replay_of_function(tally), verbose=verbose)
        return Text("\n").join([report, *notes])
    word, style = HEADINGS[tally.outcome]
    parts = [Text.assemble((word, style), " ", (one_line(run.scenario.name), "bold"), _remark(tally))]
    only_warnings = replace(run.judgement, findings=())
    warnings = diagnostics_of(run.scenario, run.history, only_warnings, run.dir, replay=None)
    parts += map(diagnostics.describe, warnings)
    parts += _indented([_more(len(run.warnings) - _MOST_FINDINGS, "more warning")])
    for remark in filter(None, [*remarks(run.judgement), diagnostics.pointer_for(warnings)]):
        parts.append(Text(f"  {one_line(remark, 400)}", "dim"))
    if verbose and run.history.launches:
        parts += [Text(), run_report.timeline(run.scenario, run.history, run.judgement), Text()]
    return Text("\n").join(parts + notes)


def _remark(tally: Tally) -> str:
    run = tally.deciding
    if tally.outcome == "pass":
        skipped = f", and {limit(round(run.skipped_s))} skipped" if run.skipped_s >= 1 else ""
        return f" ({run.seconds:.2f} s{skipped})"
    if tally.outcome == "known":
        return f": {tag('failure', run.findings[0].code)}: {printable(headline(run.judgement))}"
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
        f"{bug.seen:5,}x {one_line(in_brief(bug.symptom.message, bug.symptom.title))} "
        f"[{bug.symptom.public_code}] ({printable(str(bug.run.dir))})"
        for bug in groups[:_MOST_SIGNATURES]
    ]
    if len(groups) > _MOST_SIGNATURES:
        lines.append(f"and {len(groups) - _MOST_SIGNATURES:,} more kinds")
    return lines


def _case_notes(tally: Tally, *, verbose: bool) -> list[str]:
    notes = flakiness(tally)
    notes += map(printable, notes_to_show(tally.notes(), verbose=verbose))
    notes += [f"waiting took real time: {one_line(why)}" for why in tally.deciding.real_time_reasons]
    if tally.outcome == "invalid" and tally.deciding.findings:
        notes.append("this looks like the known bug, but proves nothing, as a fault did not take place")
    notes += map(one_line, notes_to_show(tally.job.cold_starts, verbose=verbose))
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
