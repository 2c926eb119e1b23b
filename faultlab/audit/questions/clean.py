"""The question `clean`: with no fault, does the job end well, with replicas that agree, and repeatably?

It plans no new runs. The runs that profile the job answer it.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from faultlab.audit import symptoms
from faultlab.audit.profile import FAULT_FREE, Profile
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Symptom
from faultlab.training.reference import reference_of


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
            yield Symptom("warning", "not repeatable", f"the job is not repeatable: {reference.message}")
    elif not reference.is_repeatable:
        yield Symptom(
            "warning",
            "not repeatable",
            f"two runs with no fault differ in {profile.left_out}, which no comparison can therefore use",
            "Seed every random generator, and the sampler.",
            expect={"same_as_baseline": "weights"} if profile.training.rule.has_optimizer else {},
        )


def _changed_by_second_launch(profile: Profile, again: Run) -> Iterator[Symptom]:
    finding = next((finding for finding in again.findings if finding.launch == 2), None)
    if not (finding and profile.resumes):
        return
    how = "launched again after it had finished"
    hint: str | None = "A scheduler may requeue a finished job. Check the step count before the first step."
    if profile.resume_args:  # The job was killed as it exited, so that its relaunch would get them.
        how = f"launched again with `{shlex.join(profile.resume_args)}` after its last step"
        hint = finding.hint
    yield Symptom("warning", "launched again", f"{how}: {finding.message}", hint, (finding,))
