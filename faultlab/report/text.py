"""The text that all reports share: escaping, and what they say about a run as a whole.

Anything that a program printed or raised goes through `printable`, so that it can control neither the
display nor a CI runner that reads it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from faultlab.c10d.errors import is_native_frame, short_name
from faultlab.checks.printed_errors import printed_error
from faultlab.findings import Finding, Judgement, Routine
from faultlab.history.model import Launch
from faultlab.wording import counted, first_line, listed, measured, source_text, without_ansi

# This matches control characters other than tab and newline, line separators, overrides of the writing
# direction, surrogates, and the two non-characters that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# GitHub's runner takes a line for a command if it begins with `::name`, or has `##[name]` anywhere.
_WORKFLOW_COMMAND = re.compile(r"^([^\S\n]*):(?=:[A-Za-z])|(#)#(?=\[)", re.MULTILINE)
_MARKDOWN = re.compile(r"[!-/:-@\[-`{-~]")  # This is all ASCII punctuation, which a backslash escapes.
_LONGEST_MARKDOWN_LINE = 600
_LONGEST_HEADLINE = 100


def visible(text: str) -> str:
    """Drop ANSI sequences, escape other control characters and lone surrogates, and expand tabs."""
    text = without_ansi(text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text).expandtabs(4)


def printable(text: str) -> str:
    """Return `visible` text, with one character escaped in whatever would be a workflow command."""
    return _WORKFLOW_COMMAND.sub(lambda found: r"#\x23" if found[2] else found[1] + r"\x3a", visible(text))


def printable_json(line: str) -> str:
    """Return the same JSON, spelled so that it holds no workflow command."""
    return line.replace("##[", "#\\u0023[")


def as_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text, _LONGEST_MARKDOWN_LINE))


def short_path(path: Path) -> str:
    """Return the path from the current folder, if it is below that."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith((os.pardir, "-")) else relative


def one_line(text: str, limit: int = 200) -> str:
    """Return `text` as one printable line of at most `limit` characters."""
    line = printable(text).replace("\n", "\\n")
    return line if len(line) <= limit else line[: limit - 1] + "…"


def gist(message: str) -> str:
    """Shorten an error message to a few words, without the ports and source paths that differ by rank."""
    return short_name(message) or one_line(first_line(message), 60)


PAGE_FILE = "report.html"
TRACE_FILE = "trace.json"
HEADINGS = {  # for each outcome, its word and its style in a terminal
    "pass": ("PASSED", "bold green"),
    "fail": ("FAILED", "bold red"),
    "invalid": ("INVALID", "bold yellow"),
    "known": ("KNOWN BUG", "bold cyan"),
    "fixed": ("FAILED", "bold red"),
    "skip": ("SKIPPED", "bold yellow"),
    "error": ("ERROR", "bold red"),
}


def headline(judgement: Judgement) -> str:
    """Return the first cause of a failure, or the first reason why a run is invalid, or "" for a pass."""
    if judgement.findings:
        return in_brief(judgement.findings[0].message, judgement.findings[0].title)
    return judgement.reasons[0] if judgement.reasons else ""


def in_brief(message: str, title: str) -> str:
    """Return the message of a finding if it is short enough for a headline, and otherwise its title."""
    return message if len(message) <= _LONGEST_HEADLINE else title


def tag(kind: str, code: str) -> str:
    """Return the words with which a report introduces a finding of this severity: "error[hang]"."""
    word = "error" if kind == "failure" else kind
    return f"{word}[{code}]" if code else word


def warning_text(warning: Finding) -> str:
    """Return a whole warning as plain text, for pytest's summary or standard error."""
    lines = [f"{tag(warning.severity, warning.code)}: {warning.title}"]
    if warning.site:
        lines.append(f"  --> {source_text(warning.site, warning.library)}")
    lines.append(f"   = {warning.message}")
    if warning.hint:
        lines.append(f"   = help: {warning.hint}")
    return "\n".join(lines)


def explain_pointer(codes: Iterable[str]) -> str:
    """Return the line that names `faultlab explain`, or "" if there is nothing to explain."""
    if not (distinct := list(dict.fromkeys(filter(None, codes)))):
        return ""
    which = "this code" if len(distinct) == 1 else "a code"
    return f"For more about {which}, run `faultlab explain {one_line(distinct[0])}`."


def notes_to_show(notes: Iterable[str], *, verbose: bool) -> list[str]:
    """Return the notes for a terminal. JSON and pages have all notes."""
    return [note for note in notes if verbose or not isinstance(note, Routine)]


def findings_of(judgement: Judgement, launch: Launch) -> list[Finding]:
    return [finding for finding in judgement.findings if finding.launch == launch.number]


def other_reasons(judgement: Judgement) -> tuple[str, ...]:
    """Return the reasons why the run is invalid, except the one that is the headline."""
    return judgement.reasons if judgement.findings else judgement.reasons[1:]


def remarks(judgement: Judgement) -> list[str]:
    """Return the lines that say what a pass has checked, what resuming cost, and what was left out."""
    parts = []
    if cost := judgement.recovery:
        if cost.resumed_from is not None:
            parts.append(f"resumed after step {cost.resumed_from:,}" if cost.resumed_from else "started over")
        if cost.steps_lost is not None:
            parts.append(f"{counted(cost.steps_lost, 'step')} lost")
        if cost.seconds is not None:
            parts.append(f"{measured(cost.seconds)} to recover")
    lines = []
    if judgement.verdict == "pass" and judgement.checked:
        lines.append(f"checked: {listed(judgement.checked)}")
    if parts:
        lines.append(f"recovery: {', '.join(parts)}")
    return [*lines, *judgement.notes]


def with_warnings(notes: list[str], warnings: list[str]) -> list[str]:
    """Return the notes as plain strings, for JSON or a page. Only a terminal shows warnings apart."""
    return [*(f"warning: {warning}" for warning in warnings), *map(str, notes)]


def details(finding: Finding) -> list[str]:
    """Return a finding's detail lines, without C++ frames and the traceback that a report shows anyway."""
    errors = [process.error for process in finding.processes]
    if finding.check == "outcome" and not finding.consequence:
        errors += map(printed_error, finding.processes)
    tracebacks = {error.traceback for error in errors if error}
    return [
        line
        for line in finding.detail
        if not is_native_frame(line) and not any(_quotes(line, text) for text in tracebacks)
    ]


def shortened(lines: list[str], most: int) -> list[str]:
    """Keep `most` lines of a finding's detail. A traceback's frames go first, so that its exception stays."""
    frames = [index for index, line in enumerate(lines) if line.startswith("  ")]
    dropped = set(frames[: max(0, len(lines) - most)])
    return [line for index, line in enumerate(lines) if index not in dropped][:most]


def _quotes(line: str, traceback: str) -> bool:
    last = traceback.rstrip().rpartition("\n")[2]
    return line.removesuffix("...") in traceback or (bool(last) and line.endswith(f": {last}"))
