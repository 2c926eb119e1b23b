"""disk: when a checkpoint cannot be written, does the job say so, and can it still resume?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit import symptoms as aftermath
from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.audit.profile import Profile, Visit, late
from faultlab.history.model import Launch
from faultlab.protocol.points import LIFE_CYCLE
from faultlab.runner.result import Run


def why_not(profile: Profile) -> str | None:
    return profile.why_no_file_faults()


def probes(profile: Profile) -> Iterator[Probe]:
    expect = {"complete_on_success": True, **(profile.resuming() if profile.resumes else {})}

    def fill(visit: Visit, stage: Stage) -> Probe:
        return visit.probe("disk", stage, expect, do="io_error", bytes=visit.half_written)

    # A file that is written in the temporary folder is first within reach as it is moved in.
    aimable = {visit.call for visit in profile.visits}
    files = (file for save in profile.job.saves for file in save.files)
    firsts = {next((one.call for one in file.changes if one.call in aimable), None) for file in files}
    # No later save makes up for the last one.
    for place in profile.places(lambda visit: visit.call in firsts):
        yield fill(place.highest[-1], Stage.SAVES)
        if place.lowest:
            yield fill(place.lowest[-1], Stage.DEPTH)
        if len(place.highest) > 1:
            yield fill(late(place.highest) if len(place.highest) > 2 else place.highest[0], Stage.DEPTH)


def symptoms(profile: Profile, run: Run) -> Iterator[Symptom]:
    remedy = "Let a failed save end the job. If it runs in the background, read its result before exiting."
    hidden = list(aftermath.false_success(profile, run, remedy))
    if _went_on(aftermath.first_launch(run)):  # or else it is what `crash` finds: any error gives status 0
        hidden = [replace(symptom, signature="save error ignored") for symptom in hidden]
    yield from aftermath.broken_handlers(run)
    yield from aftermath.never_ending(run)
    yield from hidden or aftermath.bad_resume(profile, run)


def _went_on(launch: Launch) -> bool:
    """Whether the rank carried on with its work after the error, or never heard of it."""
    firing = launch.firings[0]
    later = (call for call in firing.process.calls if call.t > firing.t and not call.parent)
    is_in_background = firing.call is not None and firing.call.thread != firing.process.pid
    return is_in_background or any(call.op not in (*LIFE_CYCLE, "exit") for call in later)
