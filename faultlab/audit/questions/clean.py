"""The question `clean`: with no fault, does the job end well, with replicas that agree, and repeatably?

It plans no new runs. The runs that profile the job answer it. They have fixed entropy, so a job need not set
a seed in order to be repeatable.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit import symptoms
from faultlab.audit.profile import FAULT_FREE, Profile
from faultlab.checks.printed_errors import printed_error
from faultlab.findings import Finding, Untested
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Symptom
from faultlab.training.reference import reference_of

_LAUNCHED_AGAIN = "launched-again"
_NOT_REPEATABLE = "not-repeatable"
_FIND_THE_SOURCE = (
    "faultlab has seeded the generators of Python, NumPy and torch, so the cause is something else. Look for "
    "a seed that a shell script or native code draws, work that depends on the clock or on the order of "
    "threads, or a GPU kernel that is not deterministic."
)


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    yield FAULT_FREE
    if profile.after_end in profile.runs:
        yield profile.after_end


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    if run is profile.again:
        yield from _not_repeatable(profile, run)
        yield from _changed_by_second_launch(profile, run)
        return
    causes = [finding for finding in run.findings if not finding.consequence]
    fatal = [finding for finding in causes if finding.check in symptoms.FATAL_CHECKS]
    yield from map(Symptom.of, fatal[:1] or causes)


def _not_repeatable(profile: Profile, again: Run) -> Iterator[Symptom]:
    reference = reference_of(again.history)
    if isinstance(reference, Untested):
        if not profile.intermittent:  # Otherwise, that failure is reported instead.
            message = f"the job is not repeatable: {reference.message}"
            yield Symptom("warning", "not repeatable", message, code=_NOT_REPEATABLE)
    elif not reference.is_repeatable:
        yield Symptom(
            "warning",
            "not repeatable",
            f"two runs with no fault differ in {profile.left_out}, which no comparison can therefore use",
            _FIND_THE_SOURCE,
            expect={"same_as_baseline": "weights"} if profile.training.rule.has_optimizer else {},
            code=_NOT_REPEATABLE,
        )


def _changed_by_second_launch(profile: Profile, again: Run) -> Iterator[Symptom]:
    """Warn of a finished job that goes wrong if it is launched again.

    If the same goes wrong after a kill, the warning gets that bug's signature, so that it is shown once.
    """
    finding = next((finding for finding in again.findings if finding.launch == 2), None)
    if not (finding and profile.resumes):
        return
    how = "launched again after it had finished"
    hint: str | None = "A scheduler may requeue a finished job. Check the step count before the first step."
    if profile.resume_args:  # The job was killed as it exited, so that its relaunch would get them.
        how = f"launched again with `{shlex.join(profile.resume_args)}` after its last step"
        hint = finding.hint
    resumes = [symptom for symptom in symptoms.bad_resume(profile, again) if symptom.severity == "failure"]
    for symptom in resumes:
        yield replace(symptom, severity="warning", message=f"{how}: {symptom.message}")
    if not resumes:
        signature = _signature_after_kill(profile, finding) or _LAUNCHED_AGAIN
        if place := finding.place_to_change:
            finding = replace(finding, site=place.site, library=place.library)
        yield Symptom(
            "warning", signature, f"{how}: {finding.message}", hint, (finding,), code=_LAUNCHED_AGAIN
        )


def _signature_after_kill(profile: Profile, finding: Finding) -> str | None:
    """Return the signature of the failure to resume that also explains this finding, if there is one."""
    if finding.signature == "completion|||steps after the end":
        return "resume|||samples: steps after the end"
    killed = profile.runs.get(profile.after_kill) if profile.after_kill else None
    failures = (s for s in symptoms.bad_resume(profile, killed) if s.severity == "failure") if killed else ()
    return next((s.signature for s in failures if _errors_in(s.findings[0]) == _errors_in(finding)), None)


def _errors_in(finding: Finding) -> set[tuple[str, str]]:
    errors = (process.error or printed_error(process) for process in finding.processes)
    return {(error.type, str(error.site)) for error in errors if error}
