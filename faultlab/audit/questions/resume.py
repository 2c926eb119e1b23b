"""resume: killed at any moment, and launched again, does the job end as if nothing had happened?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from faultlab.audit import symptoms as aftermath
from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.audit.profile import Profile, Visit, late
from faultlab.protocol.points import counts_bytes
from faultlab.runner.result import Run

_MOST_SAVES = 8  # that are each resumed from before the audit goes into depth


def why_not(profile: Profile) -> str | None:
    if why := profile.why_no_file_faults():
        return why
    if profile.resumes:
        return None
    return "the job saves but never loads: if it resumes with an argument, name that with --resume"


def probes(profile: Profile) -> Iterator[Probe]:
    def kill(visit: Visit, stage: Stage, **keys: Any) -> Probe:
        return visit.probe("resume", stage, profile.resuming(), do="kill", **keys)

    def around(visit: Visit, stage: Stage) -> Iterator[Probe]:
        """The moment after one operation is the moment before the next, or before the next step."""
        yield kill(visit, stage)
        if visit.half_written is not None:
            yield kill(visit, stage, bytes=visit.half_written)

    def is_of_a_save(visit: Visit) -> bool:
        return visit.call in profile.checkpoint_writes if counts_bytes(visit.call.op) else visit.is_file

    for place in profile.places(is_of_a_save):
        visits = place.highest
        yield from around(late(visits), Stage.SAVES)
        if place.lowest:
            yield from around(late(place.lowest), Stage.DEPTH)
        if len(visits) > 1:  # with no earlier checkpoint to fall back on
            yield from around(visits[0], Stage.DEPTH)
        if len(visits) > 2:
            yield from around(visits[-1], Stage.DEPTH)
        if not counts_bytes(visits[0].call.op):
            yield kill(late(visits), Stage.DEPTH, when="after")
    # What a checkpoint lacks may matter only in the middle of an epoch, or after a warm-up, so each is tried.
    steps = profile.main_loop.highest if profile.main_loop else []
    ends = (max(call.t for call in save.calls) for save in profile.job.saves)
    following = dict.fromkeys(next((step for step in steps if step.call.t > end), None) for end in ends)
    for number, step in enumerate(filter(None, following)):
        yield kill(step, Stage.SAVES if number < _MOST_SAVES else Stage.DEPTH)
    for step in dict.fromkeys(steps[:1] + steps[-1:]):
        if step not in following:
            yield kill(step, Stage.EVERY_POINT)


def symptoms(profile: Profile, run: Run) -> Iterator[Symptom]:
    return aftermath.bad_resume(profile, run)
