"""The question `resume`: if the job is killed and launched again, does it end as if nothing had happened?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, repeat
from typing import Any

from faultlab.audit import symptoms
from faultlab.audit.profile import Profile, Visit, late
from faultlab.findings import Untested
from faultlab.history.model import Call
from faultlab.protocol.points import counts_bytes
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, LaunchPlan, Priority, Symptom
from faultlab.training.commits import begun_saves
from faultlab.wording import call_name

_MOST_SAVES = 8  # The job is resumed from this many saves before the audit goes into depth.


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if reason := profile.why_no_file_faults():
        yield reason
        return
    if not profile.resumes:
        yield profile.why_no_resume or Untested("never-loads", "the job saves but never loads")
        return
    if profile.reference and not profile.reference.compares_training:
        yield Untested(
            "not-repeatable",
            f"each relaunch finished, but runs with no fault already differ in {profile.left_out}: "
            "seed the job, and save with torch.save, pickle or safetensors",
        )
    if profile.after_kill in profile.runs:
        yield profile.after_kill
    yield from _second_kills(profile)
    yield from _kills_in_saves(profile)
    yield from _kills_at_steps(profile)


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    return symptoms.bad_resume(profile, run)


def _kills_in_saves(profile: Profile) -> Iterator[Experiment]:
    def around(visit: Visit, priority: Priority) -> Iterator[Experiment]:
        """Kill before and inside a file operation. The moment after it is the one before the next."""
        yield _kill(profile, visit, priority)
        if visit.half_written is not None:
            yield _kill(profile, visit, priority, bytes=visit.half_written)

    def is_of_a_save(visit: Visit) -> bool:
        return visit.call in profile.checkpoint_writes if counts_bytes(visit.call.op) else visit.is_file

    for place in profile.places(is_of_a_save):
        visits = place.highest
        yield from around(late(visits), Priority.LIKELIEST)
        if place.lowest:
            yield from around(late(place.lowest), Priority.DEPTH)
        if len(visits) > 1:  # The first save has no earlier checkpoint to fall back on.
            yield from around(visits[0], Priority.DEPTH)
        if len(visits) > 2:
            yield from around(visits[-1], Priority.DEPTH)
        if not counts_bytes(visits[0].call.op):
            yield _kill(profile, late(visits), Priority.DEPTH, when="after")


def _kills_at_steps(profile: Profile) -> Iterator[Experiment]:
    """Kill at the step after each save, since what a checkpoint lacks may matter only at some steps."""
    steps = profile.main_loop.highest if profile.main_loop else []
    following = _steps_after(steps, (save.calls for save in profile.training.saves))
    for number, step in enumerate(following):
        yield _kill(profile, step, Priority.LIKELIEST if number < _MOST_SAVES else Priority.DEPTH)
    for step in dict.fromkeys(steps[:1] + steps[-1:]):
        if step not in following:
            yield _kill(profile, step, Priority.EVERY_POINT)


def _second_kills(profile: Profile) -> Iterator[Experiment]:
    """Kill the resumed job too, since what it saves may be wrong although what it had loaded was right.

    The kills follow two consecutive saves. Of the first two such pairs, one is usually within an epoch.
    """
    steps, kinds = (
        profile.main_loop.highest if profile.main_loop else [],
        symptoms.kinds_resumed_from(profile),
    )
    saves = [
        [file.write for file in save.files]
        for save in begun_saves(profile.training)
        if save.turn and (not kinds or any(save.kind_of(file) in kinds for file in save.files))
    ]
    following = _steps_after(steps, saves)

    def twice(first: Visit, second: Visit, priority: Priority) -> Experiment:
        # The resumed job counts its steps from where the first one was killed.
        fault = steps[steps.index(second) - steps.index(first)].fault(do="kill")
        launches = LaunchPlan((first.fault(do="kill"),)), LaunchPlan((fault,), args=profile.resume_args)
        target = second.target(fault)
        target = target._replace(point=f"{target.point}, after a resume from before {call_name(first.call)}")
        # A peer may finish a step and save it before it hears of the kill, which leaves one step fewer.
        return Experiment(launches, profile.resuming(), priority, target, may_not_fire=second is steps[-1])

    priorities = chain([Priority.LIKELIEST, Priority.EVERY_POINT], repeat(Priority.DEPTH))
    for (first, second), priority in zip(pairwise(following[:_MOST_SAVES]), priorities, strict=False):
        yield twice(first, second, priority)
    if following:  # The checkpoint must also outlast a launch that loads it and saves nothing.
        yield twice(following[0], following[0], Priority.EVERY_POINT)


def _steps_after(steps: list[Visit], saves: Iterable[list[Call]]) -> list[Visit]:
    """Return the first step after each save, which is given by its calls."""
    ends = (max(call.t for call in calls) for calls in saves)
    firsts = (next((step for step in steps if step.call.t > end), None) for end in ends)
    return list(dict.fromkeys(filter(None, firsts)))


def _kill(profile: Profile, visit: Visit, priority: Priority, **keys: Any) -> Experiment:
    return visit.experiment(priority, profile.resuming(), do="kill", **keys)
