"""The question `disk`: when a checkpoint cannot be written, does the job say so, and can it still resume?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit import alike, evidence, symptoms
from faultlab.audit.profile import Place, Profile, Visit
from faultlab.findings import Untested
from faultlab.history.model import Launch
from faultlab.protocol.points import LIFE_CYCLE
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.training.files import File
from faultlab.training.model import Training
from faultlab.training.saves import pattern_of

_LET_IT_FAIL = "Let a failed save end the job with a status other than 0."
_READ_RESULT = "The save runs in another thread. Read its result before exiting, and fail if it has failed."


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if reason := profile.why_no_file_faults():
        yield reason
        return
    expect = profile.finishing()

    def full_disk(visit: Visit, priority: Priority) -> Experiment:
        return visit.experiment(priority, expect, do="io_error", bytes=visit.half_written)

    # If a file is written in the shared temporary folder, the first chance for a fault is its rename.
    aimable = {visit.call for visit in profile.visits}
    files = [file for save in profile.training.saves for file in save.files]
    if any(file.is_serialized for file in files):
        reads = Training(profile.killed.history.launches).folder.reads if profile.killed else ()
        patterns_read = {pattern_of(read.path) for read in reads}
        files = [file for file in files if not _is_illustration(file, patterns_read)]
    firsts = {
        next((change.call for change in file.changes if change.call in aimable), None) for file in files
    }
    # The last save is tried first, because no later one can make up for it.
    places = profile.places(lambda visit: visit.call in firsts)
    places.sort(key=lambda p: (-profile.turn_of(p.highest[-1].call), -(p.highest[-1].half_written or 0)))

    def kind_of(place: Place) -> alike.Kind:
        """Each of the user's lines is a point, as each may raise another class of error."""
        call = place.highest[-1].call
        return alike.kind_at(profile, call, alike.users_line(call))

    for place, priority in alike.one_of_each(places, kind_of):
        yield full_disk(place.highest[-1], Priority.LIKELIEST if priority < Priority.ALIKE else priority)
        if place.lowest:
            yield full_disk(place.lowest[-1], Priority.DEPTH)
        if len(place.highest) > 1:
            yield full_disk(place.highest[-2], Priority.DEPTH)


def _is_illustration(file: File, patterns_read: set[str]) -> bool:
    """Return whether a file, such as a plot, has no tensors, is never read, and comes from another thread."""
    is_binary = file.content is not None and file.content.format == "binary"
    return is_binary and file.is_from_background and pattern_of(file.path) not in patterns_read


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    launch = symptoms.faulty_launch(run)
    hint = _READ_RESULT if _is_in_background(launch) else _LET_IT_FAIL
    hidden = list(evidence.false_success(profile, run, hint))
    # If the rank stopped at once, this is the bug that `crash` finds, where any error gives status 0.
    if _went_on(launch):
        hidden = [replace(symptom, signature="save error ignored") for symptom in hidden]
    yield from symptoms.broken_handlers(run)
    yield from symptoms.never_ending(run)
    yield from hidden or symptoms.bad_resume(profile, run)
    for finding in run.judgement.warnings:
        if finding.check == "completion":
            yield Symptom.of(finding, severity="warning")


def _is_in_background(launch: Launch) -> bool:
    firing = launch.firings[0]
    return firing.call is not None and firing.call.thread != firing.process.pid


def _went_on(launch: Launch) -> bool:
    """Return whether the rank carried on with its work after the error, or never heard of it."""
    firing = launch.firings[0]
    later = (call for call in firing.process.calls if call.t > firing.t and not call.parent)
    return _is_in_background(launch) or any(call.op not in (*LIFE_CYCLE, "exit") for call in later)
