"""The question `crash`: when a rank is killed or raises, does the job end promptly and report failure?"""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.audit import symptoms
from faultlab.audit.profile import Profile, middle
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.wording import call_at, limit

_EXPECT = {"complete_on_success": True}


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    """At each place, kill one rank and raise in another, so that the error handlers of both get to run."""
    for place in profile.places(lambda visit: not visit.is_file):
        killed, raising = place.highest, place.lowest or place.highest
        yield middle(killed).experiment(Priority.EVERY_POINT, _EXPECT, do="kill")
        yield middle(raising).experiment(Priority.EVERY_POINT, _EXPECT, do="raise")
        if len(killed) > 1 or place.lowest:  # A handler may use a variable that the first iteration sets.
            yield raising[0].experiment(Priority.DEPTH, _EXPECT, do="kill")
            yield killed[0].experiment(Priority.DEPTH, _EXPECT, do="raise")
    for place in profile.places(lambda visit: visit.is_file and visit in profile.signals_to_peers):
        for visits, priority in zip(place.ranks, (Priority.EVERY_POINT, Priority.DEPTH), strict=False):
            yield middle(visits).experiment(priority, _EXPECT, do="kill")
    if profile.inits:
        last_to_init = max(profile.inits, key=lambda visit: visit.arrival.rank_key)
        yield last_to_init.experiment(Priority.DEPTH, _EXPECT, do="kill")
    if loop := profile.main_loop:
        yield loop.highest[-1].experiment(Priority.DEPTH, _EXPECT, do="kill")


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    hint = "Exit with a status other than 0 when an error ends the training, as by raising it again."
    failures = [
        *symptoms.broken_handlers(run),
        *symptoms.false_success(profile, run, hint),
        *symptoms.never_ending(run),
        *symptoms.leaks(run),
    ]
    yield from failures
    if not failures and (waits := symptoms.timed_out(symptoms.faulty_launch(run))):
        wait, timeout_s = waits[0], waits[0].timeout_s or 0
        yield Symptom(
            "warning",
            "crash noticed by a timeout",
            f"{wait.process.name} learns of a failed peer only when {call_at(wait.call)} times out, "
            f"after {limit(timeout_s)}",
            "A rank that fails should destroy its group or exit, and leave no child that holds its sockets.",
            expect={"unblocked_within": timeout_s / 2},
            code="crash-noticed-late",
        )
