"""Reports a run in the terminal: the cause, a timeline, the evidence, and then what to type next.

The report on a case shows the run that decided its outcome, and sums up its repeats.
"""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from faultlab.findings import Finding, Judgement
from faultlab.history.folders import SCENARIO_FILE
from faultlab.history.model import History, Launch
from faultlab.report.excerpts import Excerpt, Stack, merged_stacks, relevant_output, relevant_tracebacks
from faultlab.report.moments import Row, chronicle, paired
from faultlab.report.terminal import run_report
from faultlab.report.text import (
    HEADINGS,
    PAGE_FILE,
    code_of,
    details,
    findings_of,
    headline,
    line_to_change,
    one_line,
    other_reasons,
    printable,
    remarks,
    shortened,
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
_MOST_DETAILS = 8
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
    blocks = [
        *_timelines(scenario, history, judgement),
        _findings(history, judgement),
        _warnings(history, judgement),
        _untested(judgement),
        [line for remark in remarks(judgement) for line in _lines(remark, "dim")],
    ]
    for launch in history.launches:
        findings = findings_of(judgement, launch)
        if findings or judgement.verdict == "invalid":
            blocks += _evidence(launch, findings, _place(history, launch.number))
    blocks.append(_next_steps(folder, replay))
    return Text("\n\n").join([title, *_indented(blocks)])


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


def _findings(history: History, judgement: Judgement) -> Block:
    """List the findings. The first message is already the headline, and no detail or hint is repeated."""
    lines: Block = []
    shown: set[str] = set()
    for index, finding in enumerate(judgement.findings[:_MOST_FINDINGS]):
        style = "dim" if finding.consequence else "bold red"
        lines += _message(history, finding, style) if index else [Text(_label(history, finding), style)]
        lines += _notes(finding, shown)
    return lines + _more(len(judgement.findings) - _MOST_FINDINGS, "more finding")


def _warnings(history: History, judgement: Judgement) -> Block:
    lines: Block = []
    for warning in judgement.warnings[:_MOST_FINDINGS]:
        lines += _message(history, warning, "yellow") + _notes(warning, set())
    return lines + _more(len(judgement.warnings) - _MOST_FINDINGS, "more warning")


def _label(history: History, finding: Finding) -> str:
    """Return the tag, and the check if it has another name: `ignore` and `known_bug` take that name."""
    check = "" if finding.check == finding.code else f" of the check {finding.check}"
    label = tag(finding) + check + _place(history, finding.launch)
    return f"{label} (consequence)" if finding.consequence else label


def _message(history: History, finding: Finding, style: str) -> Block:
    first, *rest = _lines(finding.message)
    return [Text.assemble((f"{_label(history, finding)}: ", style), first), *rest]


def _notes(finding: Finding, shown: set[str]) -> Block:
    texts = [text for text in details(finding) if text not in shown]
    hint = None if finding.hint in shown else finding.hint
    kept = shortened(texts, _MOST_DETAILS)
    shown.update(kept, [hint or ""])
    lines = [Text(f"  {one_line(text)}", "cyan") for text in line_to_change(finding)]
    lines += [line for text in kept for line in _lines(text, indent="  ")]
    lines += _more(len(texts) - _MOST_DETAILS, "more line", "  ")
    return lines + (_lines(f"hint: {hint}", "yellow", indent="  ") if hint else [])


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


def _next_steps(folder: Path | None, replay: str | None) -> Block:
    lines: Block = []
    if folder and (folder / PAGE_FILE).is_file():
        lines += _lines(f"report: {folder / PAGE_FILE}")
    if replay is None and folder:
        path = str(folder / SCENARIO_FILE)
        replay = shlex.join(["faultlab", "run", f"./{path}" if path.startswith("-") else path])
    return lines + (_lines(f"replay: {replay}") if replay else [])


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
        parts += _indented([_warnings(run.history, run.judgement)])
        parts += [Text(f"  {one_line(remark, 400)}", "dim") for remark in remarks(run.judgement)]
        if verbose and run.history.launches:
            parts += [Text(), run_report.timeline(run.scenario, run.history, run.judgement), Text()]
    return Text("\n").join(parts + [Text(f"  {note}", "dim") for note in _case_notes(tally)])


def _remark(tally: Tally) -> str:
    run = tally.deciding
    if tally.outcome == "pass":
        skipped = f", and {limit(round(run.skipped_s))} skipped" if run.skipped_s >= 1 else ""
        return f" ({run.seconds:.2f} s{skipped})"
    if tally.outcome == "known":
        return f": {tag(run.findings[0])}: {printable(headline(run.judgement))}"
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
        f"{bug.seen:5,}x {one_line(bug.symptom.message)} [{code_of(bug.symptom)}] "
        f"({printable(str(bug.run.dir))})"
        for bug in groups[:_MOST_SIGNATURES]
    ]
    if len(groups) > _MOST_SIGNATURES:
        lines.append(f"and {len(groups) - _MOST_SIGNATURES:,} more kinds")
    return lines


def _case_notes(tally: Tally) -> list[str]:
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
