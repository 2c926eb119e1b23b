"""Whether a run's findings are the failure that a scenario says it reproduces."""

from __future__ import annotations

import re
from collections.abc import Iterable

from faultlab.findings import Finding
from faultlab.scenario import KnownBug


def reproduces(known_bug: KnownBug, findings: Iterable[Finding]) -> bool:
    """Whether a listed check failed, with a message, detail or exception that matches."""
    return any(
        finding.check in known_bug.fails and re.search(known_bug.match or "", _text(finding), re.MULTILINE)
        for finding in findings
    )


def unexpected(known_bug: KnownBug, findings: Iterable[Finding]) -> list[Finding]:
    """The findings of any other check."""
    return [finding for finding in findings if finding.check not in known_bug.fails]


def _text(finding: Finding) -> str:
    """A message quotes only the gist of an exception."""
    errors = [process.error for process in finding.processes if finding.check == "outcome"]
    return "\n".join([finding.message, *finding.detail, *(error.message for error in errors if error)])
