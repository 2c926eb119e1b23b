"""The result of one run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from faultlab import checks
from faultlab.findings import Finding, Judgement, Routine, Untested
from faultlab.history.model import History, Launch, Process, Wait
from faultlab.protocol.events import Error
from faultlab.runner.redaction import RESULT_BYTES
from faultlab.scenario import Scenario

RESULT_VERSION = 1

Verdict = Literal["pass", "fail", "invalid", "skip", "error"]


@dataclass(frozen=True)
class Rank:
    """How the last attempt of a rank ended."""

    rank: int
    exit: int | None  # This is None if a signal ended the rank.
    signal: str | None
    error: Error | None
    values: dict[str, Any]
    launcher: int | None
    attempt: int
    _process: Process = field(repr=False, compare=False)

    @property
    def output(self) -> str:
        """The last megabyte of its stdout, followed by the last megabyte of its stderr."""
        return "".join(self._process.output.tails(RESULT_BYTES))


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One run of a scenario, with its verdict."""

    scenario: Scenario
    verdict: Verdict
    reasons: tuple[str, ...]  # These say why the run is invalid, was skipped, or broke.
    seconds: float
    seed: int
    dir: Path | None  # This is None if nothing was started.
    history: History
    judgement: Judgement
    # If the run failed after the sandbox had refused something, this says what, and how to allow it.
    refusal: str | None = None

    def __repr__(self) -> str:
        return f"<Run of {self.scenario.name}: {self.verdict}>"

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The findings of all checks, with the first cause first."""
        return self.judgement.findings

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """The findings whose severity is "warning". They do not change the verdict."""
        return self.judgement.warnings

    @cached_property
    def ranks(self) -> list[Rank]:
        """The ranks of the last launch, in order of launcher and rank."""
        if not self.history.launches:
            return []
        scenario, launch = self.launches()[-1]
        return [_rank(scenario, process) for process in launch.last_attempts]

    @property
    def untested(self) -> tuple[Untested, ...]:
        """The `reasons`, each with its code. For a run that was skipped or broke, the code is its verdict."""
        codes = [reason.code for reason in self.judgement.untested] or [self.verdict]
        return tuple(map(Untested, codes, self.reasons))

    def _refused(self, sentence: str) -> Run:
        """Return this run as one that failed after a refusal: invalid, and with no findings."""
        judgement = Judgement(
            "invalid", untested=(Untested("refusal", sentence),), notes=self.judgement.notes
        )
        return replace(self, verdict="invalid", reasons=(sentence,), judgement=judgement, refusal=sentence)

    def waits(self, rank: int | None = None) -> list[Wait]:
        """Return the waits of one rank, or of all, in the last launch, in the order in which they began."""
        waits = self.history.launches[-1].waits if self.history.launches else []
        return [wait for wait in waits if wait.rank is not None and rank in (None, wait.rank)]

    @property
    def skipped_s(self) -> float:
        return sum(launch.clock.skipped for launch in self.history.launches)

    @property
    def real_time_reasons(self) -> list[str]:
        """The reasons why waiting took real time, although the clock was to be virtual."""
        return list(dict.fromkeys(why for launch in self.history.launches for why in launch.clock.reasons))

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints, and what result.json holds."""
        return (
            {
                "version": RESULT_VERSION,
                "scenario": self.scenario.name,
                "verdict": self.verdict,
                "seconds": round(self.seconds, 3),
                "seed": self.seed,
                "dir": self.dir and str(self.dir),
                "findings": [finding_json(finding) for finding in self.findings],
                "warnings": [finding_json(warning) for warning in self.warnings],
                "checked": list(self.judgement.checked),
                "faults": self._faults_json(),
                "ranks": [_rank_json(rank) for rank in self.ranks],
                "reasons": list(self.reasons),
            }
            | ({"refusal": self.refusal} if self.refusal else {})
            | self._clock_json()
            | self._gpus_json()
            | self._recovery_json()
        )

    def _recovery_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"notes": list(notes)} if (notes := self.judgement.notes) else {}
        if recovery := self.judgement.recovery:
            found["recovery"] = recovery._asdict() | {
                "seconds": recovery.seconds and round(recovery.seconds, 3)
            }
        return found

    def _gpus_json(self) -> dict[str, Any]:
        return {"gpus": self.scenario.gpus} if self.scenario.gpus else {}

    def _clock_json(self) -> dict[str, Any]:
        if self.scenario.clock == "real":
            return {}
        return {"clock": {"skipped": round(self.skipped_s, 3), "reasons": self.real_time_reasons}}

    @property
    def cold_starts(self) -> list[str]:
        """Notes that say what a warm run had to start or import cold, and why."""
        notes = (note for launch in self.history.launches for note in launch.cold_starts)
        return list(map(Routine, dict.fromkeys(notes)))

    def launches(self) -> list[tuple[Scenario, Launch]]:
        """Return the scenario and the history of each launch that took place."""
        return list(zip(self.scenario.launches(), self.history.launches, strict=False))

    def _faults_json(self) -> list[dict[str, Any]]:
        fired = [checks.fired(scenario, launch) for scenario, launch in self.launches()]
        return [
            {
                "do": fault.do,
                "rank": _one_or_list(fault.rank),
                "fired": number < len(fired) and fired[number][index],
                "launch": number + 1,
            }
            for number, scenario in enumerate(self.scenario.launches())
            for index, fault in enumerate(scenario.faults)
        ]


def finding_json(finding: Finding) -> dict[str, Any]:
    place = finding.place_to_change
    return {
        "code": finding.code,
        "title": finding.title,
        "severity": finding.severity,
        "check": finding.check,
        "launch": finding.launch,
        "ranks": list(finding.ranks),
        "culprits": list(finding.culprits),
        "site": str(place.site) if place else None,
        "library": str(place.library) if place and place.library else None,
        "message": finding.message,
        "hint": finding.hint,
    }


def _one_or_list(ranks: tuple[int, ...] | str | None) -> object:
    if isinstance(ranks, tuple):
        return ranks[0] if len(ranks) == 1 else list(ranks)
    return ranks


def _rank(scenario: Scenario, process: Process) -> Rank:
    code, signal = (process.exit.code, process.exit.signal) if process.exit else (None, None)
    values = checks.values_of(scenario, process)
    return Rank(
        process.rank or 0, code, signal, process.error, values, process.launcher, process.attempt, process
    )


def _finite(value: object) -> object:
    """Turn NaN and infinity, which JSON lacks, into text. Only a value read from the output can be one."""
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _rank_json(rank: Rank) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "exit": rank.exit,
        "signal": rank.signal,
        "error": rank.error and {"type": rank.error.type, "message": rank.error.message},
        "values": {name: _finite(value) for name, value in rank.values.items()},
        "launcher": rank.launcher,
        "attempt": rank.attempt,
    }
