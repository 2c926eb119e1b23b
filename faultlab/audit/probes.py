"""What a question plans, and what it makes of a run."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from faultlab.findings import Finding
from faultlab.history.model import Process
from faultlab.scenario import Fault

Severity = Literal["failure", "warning"]
Expectations = Mapping[str, Any]  # keys of `expect`


class Stage(enum.IntEnum):
    """The order of the plan. A question is answered once the first two are through."""

    SAVES = 0
    EVERY_POINT = 1
    DEPTH = 2


@dataclass(frozen=True, eq=False)
class Probe:
    """One run that the audit plans."""

    question: str
    stage: Stage
    faults: tuple[Fault, ...]
    expect: Expectations
    point: str  # "before all_reduce #3"
    site: str
    rank: str
    position: tuple[float, int]  # in the job, for the map and for a finding's window
    optional: bool = False  # the fault may have nothing to act on there, which leaves nothing untested


@dataclass(frozen=True)
class Symptom:
    """Something wrong in one run. Symptoms with one signature are one bug."""

    severity: Severity
    signature: str
    message: str
    remedy: str | None = None
    findings: tuple[Finding, ...] = ()
    expect: Expectations = field(default_factory=dict)  # what its reproducer adds, so that it fails
    # Where no finding says who caused it, and at which line.
    culprits: tuple[Process, ...] = ()
    site: str = ""

    @classmethod
    def of(cls, finding: Finding, severity: Severity = "failure", *, remedy: str | None = None) -> Symptom:
        return cls(severity, finding.signature, finding.message, finding.hint or remedy, (finding,))
