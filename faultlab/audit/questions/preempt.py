"""The question `preempt`: when it gets SIGTERM, does the job save, exit in time, and resume?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from faultlab.audit import symptoms
from faultlab.audit.profile import Profile, Visit, late, middle
from faultlab.checks.analysis.endings import chain
from faultlab.findings import Untested
from faultlab.history.model import Launch
from faultlab.protocol.events import Error
from faultlab.runner.result import Run
from faultlab.search.experiments import ExpectKeys, Experiment, Priority, Symptom
from faultlab.training.model import Training, has_succeeded
from faultlab.wording import at, call_at, counted, describe_ranks, error_text, limit

_AGREE = (
    "Let the handler only set a flag. all_reduce that flag once a step, so that all save and leave together."
)
_WORKERS = "DataLoader workers get the signal too: ignore SIGTERM in a `worker_init_fn`."


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    assert profile.main_loop
    expect = {"complete_on_success": True, **(profile.resuming() if profile.handles_sigterm else {})}

    def preempt(visit: Visit, priority: Priority, **keys: Any) -> Experiment:
        return visit.experiment(priority, expect, do="preempt", **keys)

    loop = profile.main_loop
    if not profile.handles_sigterm:
        yield preempt(late(loop.highest), Priority.EVERY_POINT, rank="all")
        return
    for visits in loop.ranks:
        yield preempt(profile.between_saves(visits), Priority.EVERY_POINT)
    # A handler that saves by itself finds the weights one step ahead of the counter here.
    yield preempt(profile.between_saves(loop.highest), Priority.EVERY_POINT, rank="all", when="after")
    for place in profile.places(lambda visit: _is_handled(visit) and not visit.is_file):
        visits = place.highest
        priority = Priority.EVERY_POINT if len(visits) > 1 else Priority.DEPTH
        yield preempt(profile.between_saves(visits), priority, rank="all" if place.lowest else None)
    for place in profile.places(lambda visit: _is_handled(visit) and visit.call in profile.checkpoint_writes):
        yield preempt(middle(place.highest), Priority.DEPTH)
    for visit in loop.highest[:1] + loop.highest[-1:]:
        yield preempt(visit, Priority.DEPTH, rank="all")


def _is_handled(visit: Visit) -> bool:
    return bool(visit.call.process.handler_of("SIGTERM", visit.call.t))


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    launch = symptoms.faulty_launch(run)
    if not profile.handles_sigterm:
        yield from symptoms.false_success(profile, run, "Pass the status of the ranks on.")
        yield _no_handler(profile)
        return
    training = Training([launch], profile.training)
    failures = list(symptoms.broken_handlers(run)) or list(_bad_ending(profile, run, training))[:1]
    yield from failures
    if not failures:
        yield from symptoms.leaks(run)
        yield from _exit_status(profile, run, training)
    yield from symptoms.bad_resume(profile, run)


def _no_handler(profile: Profile) -> Symptom:
    lost = counted(profile.save_interval, "step")
    cost = f"up to {lost}" if profile.training.saves else f"all its work ({lost} here)"
    return Symptom(
        "warning",
        "no SIGTERM handler",
        f"the job has no SIGTERM handler, so a pre-emption loses {cost}",
        _AGREE,
        expect={"ranks": {"all": {"exit": [0, 143]}}},
        code="no-sigterm-handler",
    )


def _bad_ending(profile: Profile, run: Run, training: Training) -> Iterator[Symptom]:
    """Yield what went wrong as the job left, with the likeliest cause first.

    A lost connection is a bug only if it prevented a save that the job meant to make.
    """
    launch = symptoms.faulty_launch(run)
    firing, ranks = launch.firings[0], [process for process in launch.ranks if process.attempt == 1]
    told = f"after SIGTERM to {describe_ranks(firing.targets)}"
    handler = next(filter(None, (rank.handler_of("SIGTERM", firing.t) for rank in firing.targets)), None)

    def failure(signature: str, effect: str, hint: str, expect: ExpectKeys) -> Symptom:
        site, culprits = str((handler and handler.site) or ""), tuple(firing.targets)
        return Symptom("failure", signature, f"{told}, {effect}", hint, (), expect, culprits, site)

    for process in ranks:
        if (error := process.error) and _is_crash(error):
            is_of_workers = "DataLoader" in error.message
            message = f"{told}, {process.name} raised {error_text(error)}{at(error.site, error.library)}"
            signature = "preempt|workers" if is_of_workers else f"preempt|{error.site}|{error.type}"
            outcome = [
                finding for finding in symptoms.findings(run, "outcome") if process in finding.processes
            ]
            yield Symptom("failure", signature, message, _WORKERS if is_of_workers else None, tuple(outcome))
    disagree = "preempt|ranks disagree"
    for finding in symptoms.findings(run, "mismatch", "hang"):
        yield Symptom("failure", disagree, f"{told}, {finding.message}", _AGREE, (finding,))
    if timed_out := symptoms.timed_out(launch):
        wait = timed_out[0]
        effect = f"{wait.process.name} waited in {call_at(wait.call)} until its timeout"
        yield failure(disagree, effect, _AGREE, {"unblocked_within": (wait.timeout_s or 0) / 2})
    if killed := [process for process in firing.killed if process in ranks]:
        grace_s = run.scenario.launches()[launch.number - 1].faults[firing.index].grace
        effect = f"{describe_ranks(killed)} had not left after the grace of {limit(grace_s)}"
        in_time = {"ranks": {"victims": {"within": grace_s - 1}}}
        if blocked := next((w for w in launch.waits if w.end is None and w.process in killed), None):
            effect += f", and {blocked.process.name} was blocked in {call_at(blocked.call)}"
        yield failure(
            "preempt|grace", effect, "Save at the next step after the signal, and then exit.", in_time
        )
    cut_off = [wait for wait in symptoms.cut_off(launch) if wait.process in ranks]
    if cut_off and profile.exits_after_saving and not symptoms.saved_after_fault(launch, training):
        wait = cut_off[0]
        effect = f"a rank left while {wait.process.name} was in {call_at(wait.call)}, and nothing was saved"
        yield failure(disagree, effect, _AGREE, {"ranks": {"all": {"exit": profile.exits_after_saving}}})


def _is_crash(error: Error) -> bool:
    links = chain(error)
    is_signal = any(link.type in ("KeyboardInterrupt", "SignalException") for link in links)
    is_from_peer = any(link.origin == "communication" for link in links) or bool(error.members)
    return not (error.on_purpose or is_signal or is_from_peer)


def _exit_status(profile: Profile, run: Run, training: Training) -> Iterator[Symptom]:
    launch = symptoms.faulty_launch(run)
    undone = [symptom.findings[0] for symptom in symptoms.false_success(profile, run, "")]
    done = f"{training.steps} of {counted(profile.training.steps, 'step')}"
    if undone and symptoms.saved_after_fault(launch, training):
        yield Symptom(
            "warning",
            "exits 0 after saving",
            f"the job saves on SIGTERM and exits 0 after {done}, so a scheduler takes it for finished",
            "Exit with 143, or whichever status makes your scheduler requeue the job.",
            tuple(undone),
            code="exit-0-after-saving",
        )
    elif undone:
        yield Symptom(
            "failure",
            "exits 0 without saving",
            f"on SIGTERM the job exits 0 after {done}, and saves nothing",
            "Save before leaving, and exit with 143, so that a scheduler requeues the job.",
            tuple(undone),
            code="false-success",
        )
    elif has_succeeded(launch) and _steps_after_signal(launch) > max(2, profile.training.steps // 2):
        yield Symptom(
            "warning",
            "SIGTERM ignored",
            f"after SIGTERM to {describe_ranks(launch.firings[0].targets)} the job trained on to its end, "
            "so a longer one would be killed with nothing saved",
            _AGREE,
            expect={"ranks": {"all": {"exit": "nonzero"}}},
            code="sigterm-ignored",
        )


def _steps_after_signal(launch: Launch) -> int:
    """Count the steps that a rank took after SIGTERM. If a launcher restarted the job, none count."""
    if any(process.attempt > 1 for process in launch.ranks):
        return 0
    firing = launch.firings[0]
    return sum(call.op == "step" and call.t > firing.t for call in firing.process.calls)
