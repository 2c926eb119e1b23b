"""race: does the job end the same way if one rank is late?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.audit.profile import Profile, Visit, late
from faultlab.runner.result import Run

_EXPECT = {"complete_on_success": True}


def why_not(profile: Profile) -> str | None:
    return None if len(profile.launch.ranks) > 1 else "the job has one rank"


def probes(profile: Profile) -> Iterator[Probe]:
    def hold(visit: Visit, stage: Stage) -> Probe:
        when = "after" if visit.is_operation else None
        return visit.probe("race", stage, _EXPECT, optional=True, do="hold", when=when)

    on_files = (
        [] if profile.saved_outside else profile.places(lambda v: v.is_file, profile.reads_of_own_files)
    )
    for place in on_files + profile.places(lambda visit: visit.is_operation):
        for visits in place.ranks:
            # Which rank is late decides a race on files. After a collective, the next file is held anyway.
            is_first_round = visits[0].is_file or visits is place.highest
            yield hold(late(visits), Stage.EVERY_POINT if is_first_round else Stage.DEPTH)
            if len(visits) > 1 and visits[0].is_file:
                yield hold(visits[0], Stage.DEPTH)


def symptoms(profile: Profile, run: Run) -> Iterator[Symptom]:
    remedy = "Put a barrier between one rank's file operation and another's that depends on it."
    for finding in run.findings[:1]:
        symptom = Symptom.of(finding, remedy=remedy)
        # A line that comes too early can fail in several ways: the file is missing, half written, or stale.
        errors = (process.error for process in finding.processes if process.error)
        site = next((error.site for error in errors if not error.origin), None)
        yield replace(symptom, signature=f"race|{site}") if site else symptom
