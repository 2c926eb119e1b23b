"""The question `race`: does the job end the same way if one rank is late?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit.profile import Profile, Visit, late
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom

_EXPECT = {"complete_on_success": True}


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if len(profile.launch.ranks) < 2:
        yield Untested("one-rank", "the job has one rank")
        return

    def hold(visit: Visit, priority: Priority) -> Experiment:
        when = "after" if visit.is_operation else None
        return visit.experiment(priority, _EXPECT, may_not_fire=True, do="hold", when=when)

    on_files = (
        [] if profile.saved_outside else profile.places(lambda v: v.is_file, profile.reads_of_own_files)
    )
    for place in on_files + profile.places(lambda visit: visit.is_operation):
        for visits in place.ranks:
            # Which rank is late decides a race on files. After a collective, the next file is held anyway.
            is_first_round = visits[0].is_file or visits is place.highest
            yield hold(late(visits), Priority.EVERY_POINT if is_first_round else Priority.DEPTH)
            if len(visits) > 1 and visits[0].is_file:
                yield hold(visits[0], Priority.DEPTH)


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    hint = "Put a barrier between one rank's file operation and another's that depends on it."
    if not run.findings:
        return
    symptom = Symptom.of(run.findings[0], hint=hint)
    # One line that runs too early can find a file missing, half written or stale, and that is one bug.
    errors = (process.error for process in run.findings[0].processes if process.error)
    site = next((error.site for error in errors if not error.origin), None)
    yield replace(symptom, signature=f"race|{site}") if site else symptom
