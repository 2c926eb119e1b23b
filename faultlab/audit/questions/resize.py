"""The question `resize`: launched again with fewer or more ranks, does the job go on from where it was?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit import evidence, spreading, symptoms
from faultlab.audit.profile import Profile, late
from faultlab.audit.questions.resume import steps_after_saves
from faultlab.checks.resize import SAVE_WHOLE_TENSORS, load_of
from faultlab.findings import Untested
from faultlab.grouping import by_key
from faultlab.runner.result import Run
from faultlab.scenario.limits import RANKS
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.training.model import Training, has_succeeded
from faultlab.wording import counted

_GARBLED = ("state-of-another-rank", "state-changed-by-save")
_FIXED_SIZE = Untested(
    "fixed-size", "the program starts its ranks itself, and faultlab found no option that sets their number"
)


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    assert profile.main_loop
    if reason := profile.why_no_relaunch():
        yield reason
        return
    # The kill is early, since an epoch has fewer steps with more ranks, and some must be left.
    size, step = (
        spreading.world_size(profile),
        [*steps_after_saves(profile), late(profile.main_loop.highest)][0],
    )
    for other in (other for other in (size // 2, size * 2) if 0 < other <= RANKS):
        if (words := spreading.words_for_size(profile, other)) is None:
            yield _FIXED_SIZE
            return
        sized = {"ranks": other, "hosts": spreading.hosts_for_size(profile, other)}
        expect = {"resumes": {"args": (*profile.resume_args, *words) or None, **sized}}
        experiment = step.experiment(Priority.EVERY_POINT, expect, do="kill")
        anew = {"resumes": {"args": words or None, **sized}}
        control = profile.main_loop.highest[0].experiment(Priority.EVERY_POINT, anew, do="kill")
        yield replace(experiment, control=control).with_keys(f"and then {counted(other, 'rank')}")


def judge(profile: Profile, run: Run) -> Iterator[Symptom | Untested]:
    if len(run.history.launches) < 2:
        yield Untested("not-relaunched", "the run ended before the job was launched with another world size")
        return
    relaunch, size = run.history.launches[1], run.scenario.launches()[1].ranks
    training = Training(run.history.launches, profile.training)
    failure = next((each for each in run.findings if each.check == "resume"), None)
    if relaunch.ranks and len(relaunch.last_attempts) != size:
        started = counted(len(relaunch.last_attempts), "rank")
        yield Untested(_FIXED_SIZE.code, f"the job starts {started} even if it is told to start {size}")
    elif has_succeeded(relaunch) and not relaunch.ranks:
        yield Untested(_FIXED_SIZE.code, f"with {counted(size, 'rank')}, the job forms no process group")
    elif not profile.starts_with.get(size, training.loads or Training([relaunch]).turns):
        why = f": {failure.message}" if failure else ""
        yield Untested(_FIXED_SIZE.code, f"the job does not start with {counted(size, 'rank')}{why}")
    elif has_succeeded(relaunch) and not profile.training.rule.has_optimizer:
        yield Untested("no-optimizer", "the relaunch finished, but has no optimizer whose weights to compare")
    elif has_succeeded(relaunch):
        yield from _gone_wrong_silently(profile, run)
    elif symptoms.fails_to_resume(profile):
        yield Untested("fails-anyway", "the job does not resume with its own number of ranks either")
    elif failure:
        load = load_of(training)
        resized = f"with {counted(size, 'rank')} in place of {spreading.world_size(profile)}"
        symptom = Symptom.of(failure, severity="warning")
        symptom = replace(symptom, signature="resize fails", message=f"{resized}, {failure.message}")
        symptom = replace(symptom, hint=SAVE_WHOLE_TENSORS, code="resize-fails")
        yield evidence.blaming(symptom, *((load.site, load.library) if load else (None, None)))


def _gone_wrong_silently(profile: Profile, run: Run) -> Iterator[Symptom]:
    """What the job also gets wrong with its own number of ranks is the bug that `resume` reports."""
    garbled = [each for each in symptoms.after_kill(profile) if each.code in _GARBLED]
    found = by_key((f for f in (*run.findings, *run.judgement.warnings) if f.launch == 2), lambda f: f.check)
    for finding in found["resume"] or found["divergence"]:
        is_explained = garbled and finding.code == "state-not-restored"
        yield Symptom.of(garbled[0] if is_explained else finding, severity=finding.severity)
