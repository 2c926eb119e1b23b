"""The question `resume`: if the job is killed and launched again, does it end as if nothing had happened?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise, repeat
from typing import Any

from faultlab.audit import alike, symptoms
from faultlab.audit.kills_in_saves import Kill, kills_in_saves
from faultlab.audit.profile import Profile, Visit
from faultlab.findings import Untested
from faultlab.grouping import grouped
from faultlab.history.model import Call
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, LaunchPlan, Priority, Symptom
from faultlab.training.commits import begun_saves
from faultlab.training.model import Training
from faultlab.training.saves import pattern_of
from faultlab.wording import call_name

_MOST_SAVES = 8  # The job is resumed from this many saves before the audit goes into depth.


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if reason := profile.why_no_relaunch():
        yield reason
        return
    if profile.reference and not profile.reference.compares_training:
        yield Untested(
            "not-repeatable",
            f"each relaunch finished, but runs with no fault already differ in {profile.left_out}: "
            "seed the job, and save with torch.save, pickle or safetensors",
        )
    if profile.after_kill in profile.runs:
        yield profile.after_kill
    in_saves = list(kills_in_saves(profile))
    for kill in in_saves:
        experiment = _kill(profile, kill.visit, kill.priority, **kill.keys)
        yield replace(experiment, family=kill.family)
    yield from _kills_at_steps(profile, in_saves)
    if not _cannot_resume(profile):
        yield from _second_kills(profile)


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    return symptoms.bad_resume(profile, run)


def _cannot_resume(profile: Profile) -> bool:
    """Return whether the relaunch fails on a whole checkpoint, which leaves no resumed job to kill."""
    run = profile.killed
    if not (run and any(finding.code == "resume-fails" for finding in run.findings)):
        return False
    return not any(call.op == "step" for call in run.history.launches[-1].calls)


def _kills_at_steps(profile: Profile, in_saves: list[Kill]) -> Iterator[Experiment]:
    """Kill at the step after each save, since what a checkpoint lacks may matter only at some steps.

    A kill in the first write of the next save leaves the job the same checkpoint to resume from.
    """
    steps, saves = profile.main_loop.highest if profile.main_loop else [], profile.training.saves
    killed = {kill.visit.call for kill in in_saves if kill.priority <= Priority.EVERY_POINT and kill.keys}
    others = [profile.killed_step.call] if profile.killed_step else []
    firsts = (calls[0] for save in saves for calls in grouped(save.calls, lambda call: call.process))
    others += [call for call in firsts if call in killed]
    following = _steps_after(profile, (save.calls for save in saves))

    def saves_before(call: Call) -> int:
        return sum(max(each.t for each in save.calls) < call.t for save in saves)

    resumed_from = set(map(saves_before, others))
    for number, step in enumerate(following):
        priority = Priority.ALIKE if saves_before(step.call) in resumed_from else Priority.LIKELIEST
        yield _kill(profile, step, priority if number < _MOST_SAVES else Priority.DEPTH)
    for step in dict.fromkeys(steps[:1] + steps[-1:]):
        # Nobody tells a job to resume while there is no checkpoint.
        is_new = not (saves_before(step.call) or profile.resume_args or 0 in resumed_from)
        yield _kill(profile, step, Priority.EVERY_POINT if is_new else Priority.ALIKE)


def _second_kills(profile: Profile) -> Iterator[Experiment]:
    """Kill the resumed job too, since what it saves may be wrong although what it had loaded was right.

    The kills follow two consecutive saves. Such pairs are alike if epochs begin at the same places in them.
    """
    steps, following = profile.main_loop.highest if profile.main_loop else [], steps_after_saves(profile)

    def twice(first: Visit, second: Visit, priority: Priority) -> Experiment:
        # The resumed job counts its steps from where the first one was killed.
        fault = steps[steps.index(second) - steps.index(first)].fault(do="kill")
        launches = LaunchPlan((first.fault(do="kill"),)), LaunchPlan((fault,), args=profile.resume_args)
        target = second.target(fault)
        target = target._replace(point=f"{target.point}, after a resume from before {call_name(first.call)}")
        # A peer may finish a step and save it before it hears of the kill, which leaves one step fewer.
        return Experiment(launches, profile.resuming(), priority, target, may_not_fire=second is steps[-1])

    epochs = _first_steps_of_epochs(profile)

    def kind_of(pair: tuple[Visit, Visit]) -> alike.Kind:
        first, second = (steps.index(step) + 1 for step in pair)
        if not epochs:  # Of the first two pairs, one is usually within an epoch.
            return alike.Kind((first,))
        return alike.Kind((first in epochs, any(first < step <= second for step in epochs)))

    priorities = chain([Priority.LIKELIEST, Priority.EVERY_POINT], repeat(Priority.DEPTH))
    for pair, priority in alike.one_of_each(list(pairwise(following[:_MOST_SAVES])), kind_of):
        yield twice(*pair, next(priorities) if priority == Priority.EVERY_POINT else priority)
    if following:  # The checkpoint must also outlast a launch that loads it and saves nothing.
        priority = Priority.EVERY_POINT if _may_change_what_it_loads(profile) else Priority.ALIKE
        yield twice(following[0], following[0], priority)


def steps_after_saves(profile: Profile) -> list[Visit]:
    """Return the first step after each save of the kind that the job resumes from."""
    kinds = symptoms.kinds_resumed_from(profile)
    saves = [
        [file.write for file in save.files]
        for save in begun_saves(profile.training)
        if save.turn and (not kinds or any(save.kind_of(file) in kinds for file in save.files))
    ]
    return _steps_after(profile, saves)


def _first_steps_of_epochs(profile: Profile) -> set[int]:
    """Return the steps, from 1, that train on the first batch of a DataLoader. Return none if unknown."""
    steps = profile.main_loop.highest if profile.main_loop else []
    trained = list(steps[0].call.process.state.batches.values()) if steps else []
    if len(trained) != len(steps) or any(b.get("is_ambiguous") for batches in trained for b in batches):
        return set()
    return {step for step, batches in enumerate(trained, 1) if any(b.get("position") == 0 for b in batches)}


def _may_change_what_it_loads(profile: Profile) -> bool:
    """Return False if a relaunch was seen to leave the checkpoints alone until it had taken a step."""
    run = profile.runs.get(profile.after_kill) if profile.after_kill else None
    if not (run and profile.main_loop and len(run.history.launches) == 2):
        return True
    relaunch, op = run.history.launches[1], profile.main_loop.highest[0].call.op
    first_step_s = next((call.t for call in relaunch.calls if call.op == op and not call.parent), None)
    written = Training(run.history.launches, profile.training).folder.written
    changes = (
        change for file in written if pattern_of(file.path) not in profile.logs for change in file.changes
    )
    return first_step_s is None or any(c.launch is relaunch and c.call.t < first_step_s for c in changes)


def _steps_after(profile: Profile, saves: Iterable[list[Call]]) -> list[Visit]:
    """Return the first step after each save, which is given by its calls. A rank may lag behind the saver."""
    steps = profile.main_loop.highest if profile.main_loop else []
    ends = ((max(call.t for call in calls), min(map(profile.turn_of, calls))) for calls in saves)
    firsts = (next((step for step in steps[turn:] if step.call.t > end), None) for end, turn in ends)
    return list(dict.fromkeys(filter(None, firsts)))


def _kill(profile: Profile, visit: Visit, priority: Priority, **keys: Any) -> Experiment:
    return visit.experiment(priority, profile.resuming(), do="kill", **keys)
