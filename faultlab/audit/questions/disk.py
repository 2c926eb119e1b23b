"""disk: when a checkpoint cannot be written, does the job say so, and can it still resume?"""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.audit import aftermath
from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.audit.profile import Profile, Visit, late
from faultlab.runner.result import Run


def why_not(profile: Profile) -> str | None:
    return profile.why_no_file_faults()


def probes(profile: Profile) -> Iterator[Probe]:
    expect = {"complete_on_success": True, **(profile.resuming() if profile.resumes else {})}

    def fill(visit: Visit, stage: Stage) -> Probe:
        return visit.probe("disk", stage, expect, do="io_error", bytes=visit.half_written)

    # No later save makes up for the last one.
    for place in profile.places(lambda visit: visit.call in profile.checkpoint_writes):
        yield fill(place.highest[-1], Stage.SAVES)
        if place.lowest:
            yield fill(place.lowest[-1], Stage.DEPTH)
        if len(place.highest) > 1:
            yield fill(late(place.highest) if len(place.highest) > 2 else place.highest[0], Stage.DEPTH)


def symptoms(profile: Profile, run: Run) -> Iterator[Symptom]:
    remedy = "Let a failed save end the job. If it runs in the background, read its result before exiting."
    hidden = list(aftermath.false_success(profile, run, remedy))
    yield from aftermath.broken_handlers(run)
    yield from aftermath.never_ending(run)
    yield from hidden or aftermath.bad_resume(profile, run)
