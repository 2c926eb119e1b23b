"""crash: when a rank is killed or raises, does the job end promptly, and say that it failed?"""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.audit import symptoms as aftermath
from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.audit.profile import Profile, middle
from faultlab.runner.result import Run
from faultlab.wording import call_at, limit

_EXPECT = {"complete_on_success": True}


def why_not(profile: Profile) -> str | None:
    return None if profile.main_loop else "the job reaches no collective and no optimizer step"


def probes(profile: Profile) -> Iterator[Probe]:
    """A kill on one rank and an exception on another run the handlers of both."""
    for place in profile.places(lambda visit: not visit.is_file):
        killed, raising = place.highest, place.lowest or place.highest
        yield middle(killed).probe("crash", Stage.EVERY_POINT, _EXPECT, do="kill")
        yield middle(raising).probe("crash", Stage.EVERY_POINT, _EXPECT, do="raise")
        if len(killed) > 1 or place.lowest:  # a handler may use what only the first iteration sets
            yield raising[0].probe("crash", Stage.DEPTH, _EXPECT, do="kill")
            yield killed[0].probe("crash", Stage.DEPTH, _EXPECT, do="raise")
    for place in profile.places(lambda visit: visit.is_file and visit in profile.signals_to_peers):
        for visits, stage in zip(place.ranks, (Stage.EVERY_POINT, Stage.DEPTH), strict=False):
            yield middle(visits).probe("crash", stage, _EXPECT, do="kill")
    for init in sorted(profile.inits, key=lambda visit: visit.arrival.rank_key)[-1:]:
        yield init.probe("crash", Stage.DEPTH, _EXPECT, do="kill")
    if loop := profile.main_loop:
        yield loop.highest[-1].probe("crash", Stage.DEPTH, _EXPECT, do="kill")


def symptoms(profile: Profile, run: Run) -> Iterator[Symptom]:
    remedy = "Exit with a status other than 0 when an error ends the training, as by raising it again."
    failures = [
        *aftermath.broken_handlers(run),
        *aftermath.false_success(profile, run, remedy),
        *aftermath.never_ending(run),
        *aftermath.leaks(run),
    ]
    yield from failures
    if not failures and (waits := aftermath.timed_out(aftermath.first_launch(run))):
        wait, timeout_s = waits[0], waits[0].timeout_s or 0
        yield Symptom(
            "warning",
            "crash noticed by a timeout",
            f"{wait.process.name} learns of a failed peer only when {call_at(wait.call)} times out, "
            f"after {limit(timeout_s)}",
            "A rank that fails should destroy its group or exit, and leave no child that holds its sockets.",
            expect={"unblocked_within": timeout_s / 2},
        )
