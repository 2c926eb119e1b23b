"""The report on one run in the terminal: the cause, a timeline, the evidence, then what to type next."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from faultlab.findings import Finding, Judgement
from faultlab.history.folders import SCENARIO_FILE
from faultlab.history.model import History, Launch
from faultlab.report.excerpts import Excerpt, Stack, merged_stacks, relevant_output, relevant_tracebacks
from faultlab.report.moments import Row, chronicle, paired
from faultlab.report.text import (
    HEADINGS,
    PAGE_FILE,
    details,
    findings_of,
    headline,
    one_line,
    other_reasons,
    printable,
    remarks,
)
from faultlab.scenario import Scenario
from faultlab.wording import counted, describe_ranks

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


def describe(
    scenario: Scenario,
    history: History,
    judgement: Judgement,
    folder: Path | None,
    *,
    replay: str | None = None,
) -> Text:
    """Return the whole report. It has no control character but newlines, and nothing is read as markup."""
    title = Text.assemble(HEADINGS[judgement.verdict], " ", (one_line(scenario.name), "bold"))
    if cause := headline(judgement):
        title.append(f": {printable(cause)}")
    blocks = [
        *_timelines(scenario, history, judgement),
        _findings(history, judgement),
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
        label = finding.check + _place(history, finding.launch)
        if finding.consequence:
            label += " (consequence)"
        style = "dim" if finding.consequence else "bold red"
        if index:
            first, *rest = _lines(finding.message)
            lines += [Text.assemble((f"{label}: ", style), first), *rest]
        else:
            lines.append(Text(f"failed check: {label}", style))
        lines += _notes(finding, shown)
    return lines + _more(len(judgement.findings) - _MOST_FINDINGS, "more finding")


def _notes(finding: Finding, shown: set[str]) -> Block:
    texts = [text for text in details(finding) if text not in shown]
    hint = None if finding.hint in shown else finding.hint
    shown.update(texts[:_MOST_DETAILS], [hint or ""])
    lines = [line for text in texts[:_MOST_DETAILS] for line in _lines(text, indent="  ")]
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
