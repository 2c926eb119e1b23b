"""The question `crash`: when a rank is killed or raises, does the job end promptly and report failure?"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from faultlab.audit import alike, evidence, symptoms
from faultlab.audit.profile import Place, Profile, Visit, middle
from faultlab.checks import nccl_hints
from faultlab.checks.analysis import nccl
from faultlab.checks.analysis.blame import blame
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.hints import hint
from faultlab.findings import Untested
from faultlab.grouping import grouped
from faultlab.history.model import Launch, Wait
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.training.model import has_succeeded
from faultlab.wording import at, call_at, cap_note, limit, roughly

_EXPECT = {"complete_on_success": True}
_RAISE_AGAIN = "Exit with a status other than 0 when an error ends the training, as by raising it again."


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    """Kill one rank and raise in another, so that the error handlers of both get to run."""
    places = profile.places(lambda visit: not visit.is_file)
    yield from _errors(profile, places)
    yield from _kills(profile, places)
    for place in places:  # A handler may use a variable that the first iteration sets.
        if len(place.highest) > 1 or place.lowest:
            yield (place.lowest or place.highest)[0].experiment(Priority.DEPTH, _EXPECT, do="kill")
            yield place.highest[0].experiment(Priority.DEPTH, _EXPECT, do="raise")
    yield from _kills_before_signals(profile)
    if profile.inits:
        last_to_init = max(profile.inits, key=lambda visit: visit.arrival.rank_key)
        yield last_to_init.experiment(Priority.DEPTH, _EXPECT, do="kill")
    if loop := profile.main_loop:
        yield loop.highest[-1].experiment(Priority.DEPTH, _EXPECT, do="kill")


def _errors(profile: Profile, places: list[Place]) -> Iterator[Experiment]:
    """Raise once in each phase of the job, and once in each set of handlers.

    A handler finds the fewest variables when it is first reached, so each `try` also gets an error then.
    """
    kinds: dict[Visit, alike.Kind] = {}
    for place in places:
        visits, phase = place.lowest or place.highest, alike.phase_of(profile, place)
        chosen = visits[0] if phase == "set-up" else middle(visits)
        kinds[chosen] = kind = alike.kind_at(profile, chosen.call, phase)
        if any(handler.is_try for handler in kind.handlers):
            kinds.setdefault(visits[0], alike.kind_at(profile, visits[0].call, "set-up"))
    early = sorted((visit for visit in kinds if "set-up" in kinds[visit].key), key=lambda v: v.call.t)
    ordered = list(dict.fromkeys([*(visit for visit in kinds if visit not in early), *early]))
    for visit, priority in alike.one_of_each(ordered, kinds.get):
        yield visit.experiment(priority, _EXPECT, do="raise")
    yield from _errors_on_other_ranks(
        profile, {v: kind for v, kind in kinds.items() if "training" in kind.key}
    )


def _errors_on_other_ranks(profile: Profile, tried: dict[Visit, alike.Kind]) -> Iterator[Experiment]:
    """Raise during training on each kind of rank, since a handler may do on one what only another can do.

    Ranks are of one kind if they reach the same places, and if both or neither are the first of their nodes.
    """
    by_rank = grouped(profile.visits, lambda visit: visit.call.process)

    def role_of(visits: list[Visit]) -> Hashable:
        rank = visits[0].call.process
        is_first = rank.rank == min(
            other.rank or 0 for other in profile.launch.ranks if other.node == rank.node
        )
        return rank.rank == 0, is_first, frozenset(visit.arrival.place for visit in visits)

    wanted = [
        visit for visit, priority in alike.one_of_each(list(tried), tried.get) if priority < Priority.ALIKE
    ]
    for *_, visits in grouped(sorted(by_rank, key=lambda visits: visits[0].arrival.rank_key), role_of):
        for index, usual in enumerate(wanted):
            if own := [visit for visit in visits if visit.arrival.place == usual.arrival.place]:
                is_required = not index or any(handler.is_try for handler in tried[usual].handlers)
                yield middle(own).experiment(
                    Priority.EVERY_POINT if is_required else Priority.ALIKE, _EXPECT, do="raise"
                )


def _kills(profile: Profile, places: list[Place]) -> Iterator[Experiment]:
    """Kill at a step, and wherever else the survivors are left in another group or in other handlers."""
    assert profile.main_loop
    step, after_kill, run = profile.killed_step, profile.after_kill, profile.killed
    if step and after_kill and run and not (run.untested or has_succeeded(run.history.launches[0])):
        yield after_kill  # This run has been made for `resume`, and it has no success to verify.
    else:
        step = middle(profile.main_loop.highest)
        yield step.experiment(Priority.EVERY_POINT, _EXPECT, do="kill")

    def kind_of(place: Place) -> alike.Kind | None:
        visit = middle(place.highest)
        return alike.kind_of_wait(profile, visit) if visit.is_operation else None

    tried = list(filter(None, [alike.kind_of_wait(profile, step)]))
    for place, priority in alike.one_of_each(places, kind_of, tried):
        yield middle(place.highest).experiment(priority, _EXPECT, do="kill")


def _kills_before_signals(profile: Profile) -> Iterator[Experiment]:
    """A launcher ends a survivor that polls for a file or a key. Then it is left to `stall` to find that."""

    def kind_of(place: Place) -> alike.Kind | None:
        return None if profile.run.scenario.command else alike.kind_of_signal(profile, place)

    places = profile.places(lambda visit: visit in profile.signals_to_peers)
    for place, priority in alike.one_of_each(places, kind_of):
        for visits, of_rank in zip(place.ranks, (priority, Priority.DEPTH), strict=False):
            yield middle(visits).experiment(of_rank, _EXPECT, do="kill")


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    launch = symptoms.faulty_launch(run)
    failures = [
        *symptoms.broken_handlers(run),
        *evidence.false_success(profile, run, _RAISE_AGAIN),
        *evidence.never_ending(run),
        *symptoms.leaks(run),
    ]
    yield from failures
    if not failures and (destroying := _blocked_in_destroy(launch)):
        yield destroying
    elif not failures and (waits := symptoms.timed_out(launch)):
        facts = LaunchFacts(run.scenario.launches()[launch.number - 1], launch)
        wait, timeout_s = waits[0], waits[0].timeout_s or 0
        yield Symptom(
            "warning",
            "crash noticed by a timeout",
            f"{wait.process.name} learns of a failed peer only when {call_at(wait.call)} times out, "
            f"after {limit(timeout_s)}{cap_note(wait)}",
            hint=_lingering_victim(launch, wait)
            or hint(facts, waits, blame(facts, [wait.call], facts.end_of(wait))),
            expect={"unblocked_within": timeout_s / 2},
            code="crash-noticed-late",
        )


def _blocked_in_destroy(launch: Launch) -> Symptom | None:
    """Find a rank that answered its error with destroy_process_group(), which on NCCL waits for the peers."""
    victim = launch.firings[0].targets[0]
    for wait in launch.waits:
        destroy = nccl.destroy_that_blocks(launch, wait)
        if destroy and destroy.process is victim and wait.timeout_s:
            call, lasted_s = destroy.call, (destroy.end or launch.end) - destroy.start
            if lasted_s < wait.timeout_s / 2 and wait not in symptoms.timeouts_ahead(launch):
                continue
            where, cost = at(call.site, call.library), roughly(max(lasted_s, wait.timeout_s))
            return Symptom(
                "warning",
                f"destroy blocks|{call.site}|{call.library}",
                f"after an error, {victim.name} blocks in destroy_process_group(){where} until its peers "
                f"time out in {call_at(wait.call)}, so the job holds its GPUs for {cost} before it fails"
                + cap_note(wait),
                nccl_hints.instead_of(call),
                expect={"ranks": {"victims": {"within": wait.timeout_s / 2}}},
                culprits=(victim,),
                site=call.site,
                library=call.library,
                code="destroy-blocks-after-error",
            )
    return None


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
    return f"{victim.name} lived on after its error, with its group open. Exit after the error."
