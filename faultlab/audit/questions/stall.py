"""The question `stall`: when a rank hangs, does the job end, and as soon as the program asked?"""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.audit import alike, evidence, symptoms
from faultlab.audit.profile import Place, Profile, middle
from faultlab.findings import Untested
from faultlab.history.model import Call, Launch, Wait
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.wording import at, call_at, cap_note, limit, roughly

_LONG_S = 600.0  # A stall of this length gets a warning.


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if not profile.places(lambda visit: visit.is_operation):
        yield Untested("no-collective", "the job reaches no collective")
        return
    signals = profile.places(lambda visit: visit in profile.signals_to_peers)
    operations = profile.places(lambda visit: visit.is_operation)

    def kind_of_wait(place: Place) -> alike.Kind | None:
        return alike.kind_of_wait(profile, middle(place.highest))

    chosen = list(alike.one_of_each(signals, lambda place: alike.kind_of_signal(profile, place)))
    at_operations = list(alike.one_of_each(operations, kind_of_wait))
    if all(priority != Priority.EVERY_POINT for _, priority in (*chosen, *at_operations)):
        at_operations[0] = operations[0], Priority.EVERY_POINT  # Each group has a single rank.
    for place, priority in (*at_operations, *chosen):
        for visits, of_rank in zip(place.ranks, (priority, Priority.DEPTH), strict=False):
            yield middle(visits).experiment(of_rank, {}, do="hang")


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    launch = symptoms.faulty_launch(run)
    if failures := [*symptoms.broken_handlers(run), *evidence.never_ending(run)]:
        yield from failures
        return
    lasted = _durations(launch)
    wait = max(lasted, key=lasted.__getitem__, default=None)
    if wait is None:
        return
    asked_s, blocked = profile.init_timeout_s, roughly(lasted[wait])
    member = wait.call.member
    default_s = member.asked_s if member and member.has_default_timeout else None
    creation = member.call if member else None
    made, library = (creation.site, creation.library) if creation else (None, None)
    if default_s and default_s > asked_s and lasted[wait] > min(2 * asked_s, 0.9 * default_s):
        yield Symptom(
            "failure",
            f"ignored timeout|{made}",
            f"a hung rank blocks {wait.process.name} in {call_at(wait.call)} for {blocked}, although "
            f"init_process_group was given {limit(asked_s)}: the group made{at(made)} has torch's default"
            + cap_note(wait),
            "A new group does not inherit that timeout. Pass the same `timeout=` when the group is made, or "
            "for a DeviceMesh's groups call `set_timeout` on each.",
            expect={"unblocked_within": (asked_s + lasted[wait]) / 2},
            culprits=(wait.process,),
            site=made,
            library=library,
            code="timeout-not-inherited",
        )
    elif lasted[wait] >= 0.99 * _LONG_S:
        is_default = default_s is not None and wait.asked_s == default_s
        why = cap_note(wait) or (" (the default timeout)" if is_default else "")
        is_of_group = member is not None and member.asked_s == wait.asked_s
        yield Symptom(
            "warning",
            "long stall",
            f"a hung rank blocks the job for {blocked}{why}",
            _shorter_timeout(wait, creation if is_of_group else None, is_default),
            site=made if is_of_group else wait.call.site,
            library=library if is_of_group else wait.call.library,
            expect={"unblocked_within": 0.9 * _LONG_S},
            code="long-stall",
        )


def _shorter_timeout(wait: Wait, creation: Call | None, is_default: bool) -> str:
    """Return the remedy for a long wait. `creation` made the group whose timeout the wait has."""
    if creation is None:
        return f"Shorten the timeout of {call_at(wait.call)} to a few of your longest steps."
    maker = "init_process_group" if creation.op == "init" else creation.op
    if is_default:
        return f"Give {maker} a `timeout=` of a few of your longest steps."
    return f"{maker} was given {limit(wait.asked_s or 0)}. Lower that to a few of your longest steps."


def _durations(launch: Launch) -> dict[Wait, float]:
    """Return how long each wait that did not complete lasted, or would have lasted."""
    lasted = {
        wait: launch.seen_until(wait) - wait.start for wait in launch.waits if wait.ended != "completed"
    }
    return lasted | {wait: wait.timeout_s or 0 for wait in symptoms.timeouts_ahead(launch)}
