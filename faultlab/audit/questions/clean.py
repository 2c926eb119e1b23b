"""clean: with no fault, does the job end well, with replicas that agree, and the same each time?"""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.audit.probes import Symptom
from faultlab.audit.profile import Profile
from faultlab.findings import Finding, Untested
from faultlab.runner.result import Run
from faultlab.training.reference import reference_of

EXPECT = {"replicas_agree": True, "finite": True}
FATAL = ("outcome", "hang", "mismatch")  # after one of these, no run with a fault would mean anything


def is_fatal(run: Run) -> bool:
    return any(finding.check in FATAL for finding in run.findings)


def symptoms(run: Run) -> Iterator[Symptom]:
    causes = [finding for finding in run.findings if not finding.consequence]
    fatal = [finding for finding in causes if finding.check in FATAL]
    return map(Symptom.of, fatal[:1] or causes)


def symptoms_of_repeating(profile: Profile, again: Run) -> Iterator[Symptom]:
    reference = reference_of(again.history)
    if isinstance(reference, Untested):
        if not profile.failed:
            yield Symptom("warning", "not repeatable", f"the job is not repeatable: {reference.message}")
    elif not reference.is_repeatable:
        yield Symptom(
            "warning",
            "not repeatable",
            f"two runs with no fault differ in {profile.left_out}, which no comparison can therefore use",
            "Seed every random generator, and the sampler.",
            expect={"same_as_baseline": "weights"} if profile.job.rule.has_optimizer else {},
        )
    if profile.resumes and (changed := [finding for finding in again.findings if finding.launch == 2]):
        yield _of_launching_again(profile, changed[0])


def _of_launching_again(profile: Profile, finding: Finding) -> Symptom:
    """A job that needs arguments to resume was killed as it exited, and its relaunch was given them."""
    how = "launched again after it had finished"
    remedy: str | None = "A scheduler may requeue a finished job. Check the step count before the first step."
    if profile.resume_args:
        how, remedy = f"launched again with `{profile.resume_args}` after its last step", finding.hint
    return Symptom("warning", "launched again", f"{how}: {finding.message}", remedy, (finding,))
