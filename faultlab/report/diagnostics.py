"""Presents a finding as a compiler presents an error: a code, a title, the source lines, then the evidence.

A `Diagnostic` is what every report shows of a check's finding or of a search's bug. This module renders it
for a terminal and as Markdown. `html/assets/diagnostic.html` renders it for a page, and `github` as an
annotation.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from rich.text import Text

from faultlab.c10d.errors import is_native_frame, without_boilerplate
from faultlab.checks.printed_errors import printed_error
from faultlab.findings import Finding, Place, Severity
from faultlab.grouping import grouped
from faultlab.report.quotes import Quote, Sources
from faultlab.report.text import as_markdown, details, explain_pointer, one_line, printable, shortened, tag
from faultlab.search.experiments import Bug, Symptom
from faultlab.wording import call_name, counted, error_text, without_ansi

_MOST_DETAILS = 8
_MOST_PLACES = 2
_MOST_ERROR_LINES = 8
_LONGEST_LINE = 1000
_STYLES = {"failure": "bold red", "warning": "bold yellow"}
_MARGIN_STYLE = "bold blue"


@dataclass(frozen=True)
class Diagnostic:
    severity: Severity
    code: str
    title: str
    remark: str = ""  # This follows the title in parentheses, as "in launch 2" does.
    to_change: Quote | None = None
    places: tuple[Quote, ...] = ()  # If no line to change is known, these lines are part of the evidence.
    evidence: tuple[str, ...] = ()  # An entry may have several lines.
    help: str | None = None
    replay: str | None = None
    accepted: str | None = None  # This is the reason that the user has given.
    is_consequence: bool = False

    @property
    def tag(self) -> str:
        return tag("accepted" if self.accepted else self.severity, self.code)

    @property
    def heading(self) -> str:
        """All that follows the tag in the first line."""
        return one_line(self.title) + (f" ({self.remark})" if self.remark else "")

    @property
    def quotes(self) -> list[tuple[str, Quote]]:
        """The quotes, each after its arrow. Only the line to change has `-->`."""
        return [("-->", self.to_change)] if self.to_change else [(":::", place) for place in self.places]

    @property
    def notes(self) -> list[str]:
        """The evidence, and then what to do."""
        named = {"reason": self.accepted, "help": self.help, "replay": self.replay}
        return [*self.evidence, *(f"{name}: {text}" for name, text in named.items() if text)]


def of_findings(
    findings: Iterable[Finding], sources: Sources, *, has_launches: bool, most_details: int = _MOST_DETAILS
) -> list[Diagnostic]:
    """Present findings in the report of their run, which shows whole tracebacks. No text is repeated.

    A finding names its check if that has another name, because `ignore` and `known_bug` take that name.
    """
    diagnostics: list[Diagnostic] = []
    for finding in findings:
        shown = {text for earlier in diagnostics for text in (*earlier.evidence, earlier.help)}
        symptom = Symptom.of(finding, severity=finding.severity)
        texts = _limited([text for text in details(finding) if text not in shown], most_details)
        if finding.check != finding.code:
            texts.append(f"check: {finding.check}")
        remarks = [f"in launch {finding.launch}"] if has_launches else []
        if finding.consequence:
            remarks.append("a consequence")
        diagnostic = _diagnostic(symptom, sources, texts, is_consequence=finding.consequence)
        hint = None if finding.hint in shown else finding.hint
        diagnostics.append(replace(diagnostic, remark=", ".join(remarks), help=hint))
    return diagnostics


def of_bug(bug: Bug, *, has_traceback: bool = False) -> Diagnostic:
    """Present a bug. Unless the report `has_traceback`, the evidence has more of a long exception."""
    symptom, run = bug.symptom, bug.run
    texts = [text for first in symptom.findings[:1] for text in _limited(details(first), _MOST_DETAILS)]
    sources = Sources(run.scenario, run.history, run.dir)
    return _diagnostic(symptom, sources, texts if has_traceback else [*_long_exception(symptom), *texts])


def _diagnostic(
    symptom: Symptom, sources: Sources, texts: Sequence[str], *, is_consequence: bool = False
) -> Diagnostic:
    place = symptom.place_to_change
    said = [part for part in clauses(symptom.message) if part != symptom.title]
    return Diagnostic(
        symptom.severity,
        symptom.public_code,
        symptom.title,
        to_change=sources.quote(place) if place else None,
        places=() if place or is_consequence else _places(symptom, sources),
        evidence=(*said, *(text for text in texts if not any(part.endswith(text) for part in said))),
        help=symptom.hint,
        is_consequence=is_consequence,
    )


def _places(symptom: Symptom, sources: Sources) -> tuple[Quote, ...]:
    """Quote the places that a finding names, or else those of its errors and calls that can be quoted."""
    if not symptom.findings:
        return ()
    finding = symptom.findings[0]
    if finding.places:
        return tuple(map(sources.quote, finding.places))
    distinct = grouped(_errors_and_calls(finding), lambda place: place.site)
    quotes = (sources.quote(places[0]) for places in distinct[:_MOST_PLACES])
    return tuple(quote for quote in quotes if quote.lines)


def _errors_and_calls(finding: Finding) -> Iterator[Place]:
    for process in (*finding.culprit_processes, *finding.processes):
        if (error := process.error) and error.site and error.type in finding.message:
            yield Place(f"{process.name} raised {error.type} here", error.site, error.library)
    for call in finding.calls:
        if call.site:
            yield Place(f"{call.process.name} called {call_name(call)} here", call.site, call.library)


def clauses(message: str) -> list[str]:
    """Split a message at each semicolon that is not within brackets."""
    parts: list[str] = []
    for piece in message.split("; "):
        if parts and sum(map(parts[-1].count, "([{")) > sum(map(parts[-1].count, ")]}")):
            parts[-1] += f"; {piece}"
        else:
            parts.append(piece)
    return parts


def _limited(texts: list[str], most: int) -> list[str]:
    kept, left_out = shortened(texts, most), len(texts) - most
    return [*kept, f"({counted(left_out, 'more line')} left out)"] if left_out > 0 else kept


def _long_exception(symptom: Symptom) -> list[str]:
    """Return more of the exception that the message quotes, if that has further lines."""
    processes = [p for finding in symptom.findings for p in (*finding.culprit_processes, *finding.processes)]
    for error in (process.error or printed_error(process) for process in processes):
        if error and not error.origin and error_text(error) in symptom.message:
            lines = [line.strip() for line in without_ansi(error.message).splitlines()]
            lines = [without_boilerplate(line) for line in lines if line and not is_native_frame(line)]
            if len(lines) < 2 or " ".join(lines) in symptom.message:
                return []
            if (left_out := len(lines) - _MOST_ERROR_LINES) > 0:
                lines[_MOST_ERROR_LINES:] = [f"({counted(left_out, 'more line')} left out)"]
            return ["\n  ".join([f"the {error.type} says:", *lines])]
    return []


def describe(diagnostic: Diagnostic) -> Text:
    """Return the diagnostic for a terminal."""
    is_minor = diagnostic.accepted or diagnostic.is_consequence
    style = "dim" if is_minor else _STYLES[diagnostic.severity]
    lines = [Text.assemble((diagnostic.tag, style), (f": {diagnostic.heading}", "" if is_minor else "bold"))]
    width = _gutter_width(quote for _, quote in diagnostic.quotes)
    for arrow, quote in diagnostic.quotes:
        lines += describe_quote(quote, arrow, width)
    for note in diagnostic.notes:
        first, *rest = printable(note).split("\n")
        if note in diagnostic.evidence:
            first, *rest = (one_line(line, _LONGEST_LINE) for line in (first, *rest))
        lines.append(Text.assemble((f"{'':{width}} = ", _MARGIN_STYLE), first))
        lines[-1].highlight_regex(r"(?<== )(?:reason|help|replay):", "bold")
        lines += [Text(f"{'':{width}}   {line}") for line in rest]
    return Text("\n").join(lines)


def _gutter_width(quotes: Iterable[Quote]) -> int:
    return max([2, *(len(str(number)) for quote in quotes for number, _ in quote.lines)])


def describe_quote(quote: Quote, arrow: str, width: int = 0) -> list[Text]:
    """Return a quote's location, and its lines beside a gutter of this width. Its label follows its line."""
    width = width or _gutter_width([quote])
    head = Text.assemble((f"{'':{width}}{arrow} ", _MARGIN_STYLE), quote.location)
    if not quote.lines:
        return [Text.assemble(head, f": {quote.label}" if quote.label else "")]
    lines = [head, Text(f"{'':{width}} |", _MARGIN_STYLE)]
    for number, text in quote.lines:
        lines.append(Text.assemble((f"{number:{width}} |", _MARGIN_STYLE), f" {text}".rstrip()))
        if number == quote.line:
            indent = " " * (len(text) - len(text.lstrip()))
            label = (f" {indent}^ {quote.label}", "cyan")
            lines.append(Text.assemble((f"{'':{width}} |", _MARGIN_STYLE), label))
    return lines


def markdown(diagnostic: Diagnostic) -> list[str]:
    lines = [f"**{as_markdown(diagnostic.tag)}:** {as_markdown(diagnostic.heading)}", ""]
    width = _gutter_width(quote for _, quote in diagnostic.quotes)
    code = [line.plain for arrow, quote in diagnostic.quotes for line in describe_quote(quote, arrow, width)]
    if code:
        fence = "`" * max([3, *(len(run) + 1 for line in code for run in re.findall("`+", line))])
        lines += [fence, *code, fence, ""]
    for note in diagnostic.notes:
        lines.append("- " + "<br>".join(as_markdown(line.strip()) for line in note.split("\n")))
    return lines


def announced(symptom: Symptom) -> str:
    """Return the first line of a symptom's diagnostic."""
    return f"{tag(symptom.severity, symptom.public_code)}: {one_line(symptom.title)}"


def pointer_for(diagnostics: Iterable[Diagnostic]) -> str:
    return explain_pointer(diagnostic.code for diagnostic in diagnostics if not diagnostic.accepted)
