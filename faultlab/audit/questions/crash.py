"""The question `crash`: when a rank is killed or raises, does the job end promptly and report failure?"""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.audit import evidence, symptoms
from faultlab.audit.profile import Profile, middle
from faultlab.checks.analysis.blame import blame
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.hints import hint
from faultlab.findings import Untested
from faultlab.history.model import Launch, Wait
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.wording import call_at, limit

_EXPECT = {"complete_on_success": True}
_RAISE_AGAIN = "Exit with a status other than 0 when an error ends the training, as by raising it again."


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
    launch = symptoms.faulty_launch(run)
    failures = [
        *symptoms.broken_handlers(run),
        *evidence.false_success(profile, run, _RAISE_AGAIN),
        *evidence.never_ending(run),
        *symptoms.leaks(run),
    ]
    yield from failures
    if not failures and (waits := symptoms.timed_out(launch)):
        facts = LaunchFacts(run.scenario.launches()[launch.number - 1], launch)
        wait, timeout_s = waits[0], waits[0].timeout_s or 0
        yield Symptom(
            "warning",
            "crash noticed by a timeout",
            f"{wait.process.name} learns of a failed peer only when {call_at(wait.call)} times out, "
            f"after {limit(timeout_s)}",
            hint=_lingering_victim(launch, wait)
            or hint(facts, waits, blame(facts, [wait.call], facts.end_of(wait))),
            expect={"unblocked_within": timeout_s / 2},
            code="crash-noticed-late",
        )


def _lingering_victim(launch: Launch, wait: Wait) -> str | None:
    """Return the remedy for a rank that had raised, and was still alive halfway through its peer's wait."""
    victim, halfway = (
        launch.firings[0].targets[0],
        max(wait.start, launch.firings[0].t) + (wait.timeout_s or 0) / 2,
    )
    if victim.exit and victim.exit.t < halfway:
        return None
    blocked = (w for w in launch.waits if w.process is victim and w.start < halfway < (w.end or launch.end))
    if own := next(blocked, None):
        return f"After its error, {victim.name} waited in {call_at(own.call)}. Wait for no peer there."
    if any(call.op == "destroy" and call.t < halfway for call in victim.calls):
        return f"{victim.name} destroyed its group, but something still referred to it. Exit after the error."
    return f"{victim.name} lived on after its error, with its group open. Destroy the group, or exit."
