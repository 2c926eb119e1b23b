"""The question `resize`: launched again with fewer or more ranks, does the job go on from where it was?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit import evidence, spreading, symptoms
from faultlab.audit.profile import Profile, late
from faultlab.checks.resize import SAVE_WHOLE_TENSORS
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.scenario.limits import RANKS
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.training.model import Training, has_succeeded
from faultlab.wording import counted

_FIXED_SIZE = Untested(
    "fixed-size", "the program starts its ranks itself, and faultlab found no option that sets their number"
)


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    assert profile.main_loop
    if reason := profile.why_no_relaunch():
        yield reason
        return
    if not profile.training.rule.has_optimizer:
        yield Untested("no-optimizer", "the job has no optimizer, whose weights could be compared")
        return
    size, step = spreading.world_size(profile), profile.killed_step or late(profile.main_loop.highest)
    for other in (other for other in (size // 2, size * 2) if 0 < other <= RANKS):
        if (words := spreading.words_for_size(profile, other)) is None:
            yield _FIXED_SIZE
            return
        expect = {"resumes": {"args": (*profile.resume_args, *words) or None, "ranks": other}}
        experiment = step.experiment(Priority.EVERY_POINT, expect, do="kill")
        yield experiment.with_keys(f"and then {counted(other, 'rank')}")


def judge(profile: Profile, run: Run) -> Iterator[Symptom | Untested]:
    if len(run.history.launches) < 2:
        return
    relaunch, size = run.history.launches[1], run.scenario.launches()[1].ranks
    training = Training(run.history.launches, profile.training)
    if relaunch.ranks and len(relaunch.last_attempts) != size:
        yield _FIXED_SIZE
    elif has_succeeded(relaunch):
        yield from _gone_wrong_silently(profile, run)
    elif symptoms.fails_to_resume(profile):
        yield Untested("fails-anyway", "the job does not resume with its own number of ranks either")
    elif failure := next((each for each in run.findings if each.check == "resume"), None):
        load = next((read.call for read in training.reads if read.file and read.file.is_serialized), None)
        if not training.reads:  # It has not come as far as its checkpoint.
            yield Untested(
                "fixed-size", f"the job does not start with {counted(size, 'rank')}: {failure.message}"
            )
            return
        message = (
            f"with {counted(size, 'rank')} in place of {spreading.world_size(profile)}, {failure.message}"
        )
        symptom = Symptom(
            "warning", "resize fails", message, SAVE_WHOLE_TENSORS, (failure,), code="resize-fails"
        )
        yield evidence.blaming(symptom, *((load.site, load.library) if load else (None, None)))


def _gone_wrong_silently(profile: Profile, run: Run) -> Iterator[Symptom]:
    """Leave out what the job also loses with its own number of ranks, as `resume` reports that."""
    known = symptoms.after_kill(profile)
    for finding in (*run.findings, *run.judgement.warnings):
        subject = finding.signature.partition("resized: ")[2]
        if subject and not any(each.code == finding.code or subject in each.signature for each in known):
            yield Symptom.of(finding, severity=finding.severity)
        elif finding.launch == 2 and finding.check == "divergence" and run.findings[0].check != "resume":
            yield replace(Symptom.of(finding), message=f"at another world size, {finding.message}")
