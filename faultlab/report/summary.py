"""What the terminal and the page both say about a run as a whole."""

from __future__ import annotations

from faultlab.checks import Finding, Judgement
from faultlab.history.model import History, Launch

PAGE_FILE = "report.html"
TRACE_FILE = "trace.json"
VERDICT_WORDS = {"pass": "PASSED", "fail": "FAILED", "invalid": "INVALID"}


def headline(judgement: Judgement) -> str:
    """The first cause, or the first reason why nothing was proved. Empty for a pass."""
    return judgement.findings[0].message if judgement.findings else "".join(judgement.doubts[:1])


def findings_of(judgement: Judgement, launch: Launch) -> list[Finding]:
    return [finding for finding in judgement.findings if finding.launch == launch.number]


def caveats(history: History) -> list[str]:
    if history.cut_off:
        return ["The history is cut off: what happened after its last whole line is not known."]
    unfinished = (launch for launch in history.launches if not launch.finished)
    return [f"Launch {launch.number} was interrupted: its end is not recorded." for launch in unfinished]
