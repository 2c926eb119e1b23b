"""The question `preempt`: when it is warned by a signal, does the job save, exit in time, and resume?

Most experiments signal the ranks themselves, at chosen points. Others signal the job as a scheduler does, and
`delivery` then says whether the ranks have heard of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from faultlab.audit import alike, delivery, evidence, symptoms
from faultlab.audit.profile import Place, Profile, Visit, late, middle
from faultlab.checks.analysis.endings import chain
from faultlab.checks.analysis.stray_calls import line_in_handler
from faultlab.checks.hints import ONLY_SET_A_FLAG
from faultlab.findings import Finding, Untested
from faultlab.history.model import Call, Launch, Process
from faultlab.protocol.events import Error, Site
from faultlab.protocol.points import OPERATIONS
from faultlab.runner.result import Run
from faultlab.scenario import Fault
from faultlab.search.experiments import ExpectKeys, Experiment, Priority, Symptom
from faultlab.training.files import File
from faultlab.training.model import Training, has_succeeded
from faultlab.wording import AGREE_ON_FLAG, at, call_at, counted, describe_ranks, error_text, limit

_SAVE_SOON = "Save at the next step after the signal, and then exit."
_EXIT_143 = "Exit with 143, or whichever status makes your scheduler requeue the job."
_WORKERS = "torchrun signals the DataLoader's workers too: ignore SIGTERM in a `worker_init_fn`."
_AHEAD_S = 60  # This is the default lead of `sbatch --signal`.


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    assert profile.main_loop
    expect = {"complete_on_success": True, **(profile.resuming() if profile.handles_sigterm else {})}

    def preempt(visit: Visit, priority: Priority, **keys: Any) -> Experiment:
        return visit.experiment(priority, expect, do="preempt", **profile.to_ranks | keys)

    loop = profile.main_loop
    yield from _other_signals(profile)
    if not profile.handles_sigterm:
        # A batch script or a launcher of the user's may have a handler, and may have the job save.
        parents = (
            each for each in profile.launch.commands if not any(r.is_elastic for r in profile.launch.ranks)
        )
        if profile.run.scenario.scheduled_by or any(each.ever_handles("SIGTERM") for each in parents):
            yield _by_scheduler(profile, "SIGTERM")
        else:
            yield preempt(late(loop.highest), Priority.EVERY_POINT, rank="all")
        return
    if profile.run.scenario.command:  # Otherwise the ranks are the top processes.
        yield _by_scheduler(profile, "SIGTERM")
    for visits in loop.ranks:
        yield preempt(profile.between_saves(visits), Priority.EVERY_POINT)
    # A handler that saves by itself finds the weights one step ahead of the counter here.
    yield preempt(profile.between_saves(loop.highest), Priority.EVERY_POINT, rank="all", when="after")
    vote = evidence.flag_reduction(profile)

    def kind_of(place: Place) -> alike.Kind | None:
        """A signal that comes during the vote on a flag, or during a save, is acted on at another moment."""
        call = place.highest[0].call
        is_vote = vote is not None and (call.site, call.callers) == (vote.site, vote.callers)
        is_repeated = len(place.highest) > 1 and alike.phase_of(profile, place) != "set-up"
        return alike.kind_at(profile, call, alike.phase_of(profile, place), is_vote) if is_repeated else None

    places = profile.places(lambda visit: _is_handled(visit) and not visit.is_file)
    for place, priority in alike.one_of_each(places, kind_of, list(filter(None, [kind_of(loop)]))):
        yield preempt(profile.between_saves(place.highest), priority, rank="all" if place.lowest else None)
    for place in profile.places(lambda visit: _is_handled(visit) and visit.call in profile.checkpoint_writes):
        yield preempt(middle(place.highest), Priority.DEPTH)
    for visit in loop.highest[:1] + loop.highest[-1:]:
        yield preempt(visit, Priority.DEPTH, rank="all")


def _by_scheduler(profile: Profile, signal: str) -> Experiment:
    assert profile.main_loop
    expect = profile.finishing()
    keys: dict[str, Any] = {} if signal == "SIGTERM" else {"signal": signal, "grace": _AHEAD_S}
    step = profile.between_saves(profile.main_loop.highest)
    experiment = step.experiment(Priority.EVERY_POINT, expect, do="preempt", target="job", **keys)
    return experiment.with_keys(f"{signal} to the top process")


def _other_signals(profile: Profile) -> Iterator[Experiment]:
    """Send each other signal to the ranks. Under Slurm, a warning ahead takes its real way instead."""
    assert profile.main_loop
    expect = profile.finishing()
    for signal in delivery.signals_of(profile):
        if signal in delivery.AHEAD and profile.run.scenario.scheduled_by == "slurm":
            yield _by_scheduler(profile, signal)
        elif signal != "SIGTERM":
            keys: dict[str, Any] = profile.to_ranks | {
                "rank": "all",
                "signal": signal,
                "grace": _AHEAD_S,
                "children": False,
            }
            step = profile.between_saves(profile.main_loop.highest)
            yield step.experiment(Priority.EVERY_POINT, expect, do="preempt", **keys).with_keys(signal)


def follow_ups(profile: Profile, experiment: Experiment, run: Run) -> Iterator[Experiment]:
    """If a job leaves on a signal that Slurm sends ahead, see whether Slurm's way would reach it."""
    scenario, (fault, *_) = profile.run.scenario, experiment.faults
    if (
        fault.signal in delivery.AHEAD
        and scenario.command
        and not scenario.scheduled_by
        and fault.target != "job"
    ):
        launches = run.history.launches[:1]
        if launches and launches[0].firings and not _has_trained_on(profile, launches[0]):
            yield _by_scheduler(profile, fault.signal)


def _has_trained_on(profile: Profile, launch: Launch) -> bool:
    is_done = Training([launch], profile.training).steps >= profile.training.steps
    return is_done or bool(launch.stopped) or any(firing.killed for firing in launch.firings)


def _fault_of(run: Run) -> Fault:
    launch = symptoms.faulty_launch(run)
    return run.scenario.launches()[launch.number - 1].faults[launch.firings[0].index]


def _is_handled(visit: Visit) -> bool:
    return bool(visit.call.process.handler_of("SIGTERM", visit.call.t))


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    launch = symptoms.faulty_launch(run)
    training, fault = Training([launch], profile.training), _fault_of(run)
    is_slurm = run.scenario.scheduled_by == "slurm"
    has_saved = fault.target == "job" and symptoms.saved_after_fault(launch, training)
    if fault.signal == "SIGTERM" and not (profile.handles_sigterm or has_saved):
        if not is_slurm:
            yield from symptoms.false_success(profile, run, evidence.dropped_status(launch) or _EXIT_143)
        if not (is_slurm and set(delivery.AHEAD) & set(delivery.signals_of(profile))):
            yield _no_handler(profile)
        return
    failures = list(symptoms.broken_handlers(run))
    if fault.target == "job" and not failures and launch.requeued is None:
        failures = list(delivery.lost_signal(profile, run, training, fault.signal))
    if launch.requeued is None:  # Otherwise Slurm has ended the ranks, whatever they were doing.
        failures = failures or list(_bad_ending(profile, run, training))[:1]
    yield from failures
    if not failures and launch.requeued is None and fault.signal in ("SIGTERM", *delivery.AHEAD):
        yield from symptoms.leaks(run)
        yield from _exit_status(profile, run, training)
    yield from _bad_resume(profile, run)


def _no_handler(profile: Profile) -> Symptom:
    lost = counted(profile.save_interval, "step")
    cost = f"up to {lost}" if profile.training.saves else f"all its work ({lost} here)"
    return Symptom(
        "warning",
        "no SIGTERM handler",
        f"the job has no SIGTERM handler, so a pre-emption loses {cost}",
        hint=f"Install a handler that only sets a flag. {AGREE_ON_FLAG}",
        expect={"ranks": {"all": {"exit": [0, 143]}}},
        code="no-sigterm-handler",
    )


def _bad_ending(profile: Profile, run: Run, training: Training) -> Iterator[Symptom]:
    """Yield what went wrong as the job left, with the likeliest cause first.

    A lost connection is a bug only if it prevented a save that the job meant to make.
    """
    launch = symptoms.faulty_launch(run)
    firing, ranks = launch.firings[0], [process for process in launch.ranks if process.attempt == 1]
    fault = _fault_of(run)
    told = f"after {fault.signal} to {'the job' if fault.target == 'job' else describe_ranks(firing.targets)}"

    def disagreement(effect: str, expect: ExpectKeys, *findings: Finding) -> Symptom:
        symptom = Symptom(
            "failure",
            "preempt|ranks disagree",
            f"{told}, {effect}",
            _how_to_agree(profile),
            findings,
            expect,
            tuple(firing.targets),
            code="ranks-disagree-on-sigterm",
        )
        return _blaming_handler(profile, launch, symptom) or symptom

    for process in ranks:
        if (error := process.error) and _is_crash(error):
            crash = _crash(run, process, error, told)
            is_of_save = failed_in_handlers_save(process, error)
            yield (_blaming_handler(profile, launch, crash) if is_of_save else None) or crash
    for finding in symptoms.findings(run, "mismatch", "hang"):
        yield disagreement(finding.message, {}, finding)
    if timed_out := symptoms.timed_out(launch):
        wait = timed_out[0]
        effect = f"{wait.process.name} waited in {call_at(wait.call)} until its timeout"
        yield disagreement(effect, {"unblocked_within": (wait.timeout_s or 0) / 2})
    if killed := [process for process in firing.killed if process in ranks]:
        effect = f"{describe_ranks(killed)} had not left after the grace of {limit(fault.grace)}"
        in_time = {"ranks": {"victims": {"within": fault.grace - 1}}}
        if blocked := next((w for w in launch.waits if w.end is None and w.process in killed), None):
            effect += f", and {blocked.process.name} was blocked in {call_at(blocked.call)}"
        if blocked and (
            _is_inside(blocked.call) or _is_deadlocked(launch, ranks, firing.until or launch.end)
        ):
            yield disagreement(effect, in_time)
        elif fault.signal == "SIGTERM":  # A job may well train on after another signal.
            has_saved = any(file.write.t > firing.t for save in training.saves for file in save.files)
            hint = "The job saved after the signal. Exit then." if has_saved else _SAVE_SOON
            message, culprits = f"{told}, {effect}", tuple(killed)
            yield Symptom(
                "failure", "preempt|grace", message, hint, (), in_time, culprits, code="grace-exceeded"
            )
    cut_off = [wait for wait in symptoms.cut_off(launch) if wait.process in ranks]
    if cut_off and profile.exits_after_saving and not symptoms.saved_after_fault(launch, training):
        wait = cut_off[0]
        effect = f"a rank left while {wait.process.name} was in {call_at(wait.call)}, and nothing was saved"
        yield disagreement(effect, {"ranks": {"all": {"exit": profile.exits_after_saving}}})


def _is_deadlocked(launch: Launch, ranks: list[Process], t: float) -> bool:
    """Return whether every rank that was alive at time `t` was waiting for a peer, and none was saving."""
    waits = (wait for wait in launch.waits if wait.start < t <= (wait.end or launch.end))
    waiting = {wait.process for wait in waits if wait.op in OPERATIONS}
    return all(rank in waiting or (rank.exit and rank.exit.t < t) for rank in ranks)


def _crash(run: Run, process: Process, error: Error, told: str) -> Symptom:
    message = f"{told}, {process.name} raised {error_text(error)}{at(error.site, error.library)}"
    found = tuple(finding for finding in symptoms.findings(run, "outcome") if process in finding.processes)
    if "DataLoader" in error.message:  # torch raises this at whichever line the rank is.
        symptom = Symptom(
            "failure", "preempt|workers", message, _WORKERS, found, code="sigterm-kills-workers"
        )
        return evidence.blaming(symptom, None)
    signature = f"preempt|{error.site}|{error.type}"
    symptom = Symptom("failure", signature, message, None, found, code="crash-on-sigterm")
    return evidence.blaming(symptom, error.site, error.library)


def failed_in_handlers_save(process: Process, error: Error) -> bool:
    """Return whether the error is that of a file operation in a handler which also issues collectives."""
    inside = list(filter(_is_inside, process.calls))
    has_failed = any(call.failure and call.site == error.site for call in inside)
    return has_failed and any(call.op in OPERATIONS for call in inside)


def _how_to_agree(profile: Profile) -> str:
    if vote := evidence.flag_reduction(profile):
        return (
            f"The job reduces one value in each step{at(vote.site, vote.library)}. Let such a reduced "
            "value alone decide when to save and leave, and never a rank's own flag."
        )
    return f"Each rank learns of the signal at another moment, or not at all. {AGREE_ON_FLAG}"


def _blaming_handler(profile: Profile, launch: Launch, symptom: Symptom) -> Symptom | None:
    """Blame the handler, if it did more than set a flag: its collective, its save, or else its exit.

    All of these have one remedy, and so they are one bug.
    """
    calls = [call for call in launch.calls if call.process in launch.firings[0].targets]
    inside = list(filter(_is_inside, calls))
    acts = [call for call in inside if call.op in OPERATIONS]
    acts = acts or [call for call in inside if _is_write(call) or call.op == "destroy"]
    exits = list(filter(_follows_raise, calls))
    if acts:
        first = acts[0]
        process, (site, library) = first.process, line_in_handler(first, profile.launch.calls)
        code = "collective-in-handler" if first.op in OPERATIONS else "work-in-handler"
    elif exits:
        process, line, library = exits[0].process, exits[0].detail["handler_raised"][1], None
        code, site = "work-in-handler", Site(*line) if line else None
    else:
        return None
    findings = tuple(
        replace(finding, culprit_processes=(process,), culprits=(process.rank or 0,))
        for finding in symptom.findings
    )
    symptom = replace(symptom, findings=findings, culprits=(process,))
    return evidence.blaming(
        replace(symptom, signature="preempt|handler", code=code, hint=ONLY_SET_A_FLAG), site, library
    )


def _is_inside(call: Call) -> bool:
    return call.detail.get("handler") in delivery.WARNINGS


def _follows_raise(call: Call) -> bool:
    """Return whether the handler had raised before this call, as in a `finally` after its `sys.exit`."""
    signal, _ = call.detail.get("handler_raised", (None, None))
    return signal in delivery.WARNINGS


def _is_write(call: Call) -> bool:
    return call.op.startswith("write:") and call.detail.get("mode") != "append"


def _bad_resume(profile: Profile, run: Run) -> Iterator[Symptom]:
    """Find a bad relaunch. If only the moment of the handler's save can explain it, blame the handler."""
    found = list(symptoms.bad_resume(profile, run))
    ordinary = profile.killed
    if not (ordinary and _handler_saved_everything(run, ordinary)):
        yield from found
        return
    known = {finding.signature for finding in (*ordinary.findings, *ordinary.judgement.warnings)}
    new = [symptom for symptom in found if not any(map(symptom.shows, known))]
    yield from (symptom for symptom in found if symptom not in new)
    if worst := max(new, key=lambda symptom: symptom.severity == "failure", default=None):
        message = (
            f"the {_fault_of(run).signal} handler made the job save in the middle of a step; {worst.message}"
        )
        yield _blaming_handler(profile, symptoms.faulty_launch(run), replace(worst, message=message)) or worst


def _handler_saved_everything(run: Run, ordinary: Run) -> bool:
    """Return whether the relaunch loaded a save of the handler's that holds all that an ordinary one does."""
    needed = _entries(_loaded(ordinary))
    from_handler = [file for file in _loaded(run) if _is_inside(file.write) or _follows_raise(file.write)]
    return bool(needed) and needed <= _entries(from_handler)


def _loaded(run: Run) -> list[File]:
    return [read.file for read in Training(run.history.launches).reads if read.file]


def _entries(files: list[File]) -> set[str]:
    contents = [file.content for file in files if file.content]
    return {name for content in contents for name in (*content.tensors, *content.numbers)}


def _is_crash(error: Error) -> bool:
    links = chain(error)
    is_signal = any(link.type in ("KeyboardInterrupt", "SignalException") for link in links)
    is_from_peer = any(link.origin == "communication" for link in links) or bool(error.members)
    return not (error.on_purpose or is_signal or is_from_peer)


def _exit_status(profile: Profile, run: Run, training: Training) -> Iterator[Symptom]:
    launch = symptoms.faulty_launch(run)
    undone = [symptom.findings[0] for symptom in symptoms.false_success(profile, run, "")]
    dropped, signal = evidence.dropped_status(launch), _fault_of(run).signal
    # Slurm requeues a job that it has pre-empted, whatever its status. A warning ahead is no pre-emption yet.
    is_requeued = run.scenario.scheduled_by == "slurm" and signal == "SIGTERM"
    scheduler = "Slurm" if signal != "SIGTERM" else "Kubernetes"
    done = f"{training.steps} of {counted(profile.training.steps, 'step')}"
    if profile.training.is_stopped:
        done = counted(training.steps, "step")
    if undone and symptoms.saved_after_fault(launch, training):
        if is_requeued:
            return
        yield Symptom(
            "warning",
            "exits 0 after saving",
            f"the job saves on {signal} and exits 0 after {done}, so {scheduler} takes it for finished",
            dropped or _EXIT_143,
            tuple(undone),
            code="exit-0-after-saving",
        )
    elif undone:
        yield Symptom(
            "warning" if is_requeued else "failure",
            "exits 0 without saving",
            f"on {signal} the job exits 0 after {done}, and saves nothing",
            "Save before leaving." + ("" if is_requeued else f" {dropped or _EXIT_143}"),
            tuple(undone),
            code="false-success",
        )
    elif (
        signal == "SIGTERM"
        and has_succeeded(launch)
        and _steps_after_signal(launch) > max(2, profile.training.steps // 2)
    ):
        end = "where it was stopped" if launch.stopped else "its end"
        yield Symptom(
            "warning",
            "SIGTERM ignored",
            f"after SIGTERM to {describe_ranks(launch.firings[0].targets)} the job trained on to {end}, "
            "so a longer one would be killed with nothing saved",
            f"Check that the handler sets the flag that the loop reads. {_how_to_agree(profile)}",
            expect={"ranks": {"all": {"exit": "nonzero"}}},
            code="sigterm-ignored",
        )


def _steps_after_signal(launch: Launch) -> int:
    """Count the steps that a rank took after SIGTERM. If a launcher restarted the job, none count."""
    if any(process.attempt > 1 for process in launch.ranks):
        return 0
    firing = launch.firings[0]
    return sum(call.op == "step" and call.t > firing.t for call in firing.process.calls)
