"""What an audit has found: each run's result, each distinct bug, and the answer to each question."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.history.model import Process
from faultlab.runner.result import Run, finding_json
from faultlab.scenario import Scenario
from faultlab.training.model import Training
from faultlab.wording import counted, source_text

Status = Literal["pass", "warning", "fail", "not tested"]
STATUSES: tuple[Status, ...] = ("fail", "warning", "not tested", "pass")  # the worst first


@dataclass(eq=False)
class Bug:
    """The symptoms of one signature, shown by one run."""

    question: str
    symptom: Symptom
    run: Run
    scenario: Scenario  # that reproduces it
    reproducer: Path
    probe: Probe | None  # None if it needs no fault
    seen_in: list[Probe] = field(default_factory=list)
    reproduced: tuple[int, int] = (1, 1)  # in so many of so many runs, the first included
    needs_no_fault: bool = False  # it also showed in some runs with no fault
    cold: bool | None = None  # whether it showed in new interpreters, if that was tried

    @property
    def is_failure(self) -> bool:
        return self.symptom.severity == "failure"

    def window(self) -> str:
        """Where in the job the faults of its own question bring it out."""
        own = sorted((p for p in self.seen_in if p.question == self.question), key=lambda p: p.position)
        places = [f"{one.point} on {'all ranks' if one.rank == 'all' else f'rank {one.rank}'}" for one in own]
        if len(places) < 2:
            return "".join(places)
        return f"at {len(places)} points, the first {places[0]}, the last {places[-1]}"

    def culprit(self) -> tuple[list[Process], str]:
        """Who caused it, and at which line. For a state that was not restored, that is the load."""
        finding, launches = next(iter(self.symptom.findings), None), self.run.history.launches
        if finding is None:
            return list(self.symptom.culprits), self.symptom.site
        culprits = list(finding.culprit_processes)
        calls = [call for call in finding.calls if call.process in culprits]
        if finding.check == "resume":
            job = Training(launches)
            calls += [one.call for one in launches[0].firings if one.call and one.process in culprits]
            calls += [read.call for read in job.reads if read.file]
            culprits = culprits or list(finding.processes)
        own_errors = [p.error for p in culprits if p.error and not p.error.origin]
        lines = (
            source_text(one.site, one.library) for one in (*own_errors, *(calls or finding.calls)) if one.site
        )
        return culprits, next(lines, "")

    def confirmation(self) -> str:
        hits, runs = self.reproduced
        cold = {None: "", True: ", one from a cold start", False: "; not from a cold start"}[self.cold]
        return f"failed in {hits} of {counted(runs, 'run')}{cold}" if runs > 1 else "not repeated"

    def to_json(self) -> dict[str, Any]:
        culprits, site = self.culprit()
        return {
            "scenario": self.scenario.name,
            "question": self.question,
            "severity": self.symptom.severity,
            "message": self.symptom.message,
            "remedy": self.symptom.remedy,
            "findings": [finding_json(finding) for finding in self.symptom.findings],
            "culprits": sorted({process.rank for process in culprits if process.rank is not None}),
            "site": site or None,
            "window": self.window(),
            "reproducer": str(self.reproducer),
            "reproduced": list(self.reproduced),
            "cold": self.cold,
            "dir": str(self.run.dir),
        }


@dataclass(eq=False)
class Result:
    """Of one probe. It keeps no history, so that memory does not grow with the audit."""

    probe: Probe
    dir: Path | None
    bugs: list[Bug]
    reason: str | None  # why it proves nothing
    same_as: Probe | None = None  # it left the folder as that probe did, whose relaunch stands for both

    @property
    def status(self) -> Status:
        if self.bugs:
            return "fail" if any(bug.is_failure for bug in self.bugs) else "warning"
        return "not tested" if self.reason else "pass"


@dataclass(frozen=True)
class Answer:
    question: str
    status: Status
    detail: str = ""
    bugs: tuple[Bug, ...] = ()
    gaps: tuple[str, ...] = ()  # what was not tested, where the status does not already say so

    def untested(self) -> list[str]:
        return [self.detail] if self.status == "not tested" else list(self.gaps)


def answer(question: str, planned: Sequence[Probe], results: Sequence[Result], bugs: Sequence[Bug]) -> Answer:
    """A question passes only if each of its distinct points was tried, and the run proved something."""
    untried = sum(p.stage < Stage.DEPTH for p in set(planned) - {result.probe for result in results})
    unproved = [result for result in results if result.status == "not tested"]
    if any(result.status != "not tested" for result in results):
        unproved = [one for one in unproved if one.probe.stage < Stage.DEPTH and not one.probe.optional]
    gaps = []
    if untried:
        gaps.append(f"{counted(untried, 'point')} not reached in time: give it longer with --for")
    if unproved:
        gaps.append(
            f"{len(unproved)} of {counted(len(results), 'point')} proved nothing: {unproved[0].reason}"
        )
    if not bugs:
        tried = counted(len(results), "point") if results else ""
        return Answer(question, "not tested" if gaps else "pass", "; ".join(gaps) or tried)
    worst = max(bugs, key=lambda bug: bug.is_failure)
    hits = sum(worst in result.bugs for result in results)
    text = worst.symptom.message if worst.question == question else f"the same as under {worst.question}"
    detail = f"{hits} of {counted(len(results), 'point')}: {text}" if hits else text
    return Answer(question, "fail" if worst.is_failure else "warning", detail, tuple(bugs), tuple(gaps))
