"""What several questions ask of a run after a harmful fault. Failing loudly is correct there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit.probes import Symptom
from faultlab.audit.profile import Profile
from faultlab.c10d.errors import is_timeout
from faultlab.checks.analysis import endings
from faultlab.checks.analysis.endings import is_programming_error
from faultlab.findings import Finding
from faultlab.history.model import Launch, Wait
from faultlab.protocol.points import OPERATIONS
from faultlab.runner.result import Run
from faultlab.search.job import can_run_out
from faultlab.training.model import Training
from faultlab.training.saves import pattern_of
from faultlab.wording import limit

_STILL_RUNNING = "still running"
_LONGEST_DEADLINE_S = 360.0  # that a loop which polls many times a second is taken to have


def first_launch(run: Run) -> Launch:
    return run.history.launches[0]


def findings(run: Run, *checks: str) -> list[Finding]:
    """Of the launch that had the fault."""
    return [finding for finding in run.findings if finding.check in checks and finding.launch == 1]


def broken_handlers(run: Run) -> Iterator[Symptom]:
    """A programming error that the program did not raise on purpose. A later attempt's is a bad resume."""
    for finding in findings(run, "outcome"):
        errors = [
            error
            for process in finding.processes
            if process.attempt == 1
            for error in (process.error, *(error for _, error in process.thread_errors.values()))
            if error and is_programming_error(error) and not error.on_purpose
        ]
        if errors:
            signature = f"handler|{errors[0].site}|{errors[0].library}"
            remedy = "This code runs only after a failure, so an ordinary run never shows its mistake."
            yield Symptom("failure", signature, finding.message, remedy, (finding,))


def never_ending(run: Run) -> Iterator[Symptom]:
    """Jobs that keep running share a signature, as only the first of them is followed for long."""
    launch = first_launch(run)
    if not launch.stuck or timeouts_ahead(launch):
        return
    remedy = "Give every wait, and every loop that polls, a deadline. Exit when it runs out."
    for finding in findings(run, "hang"):
        symptom = Symptom.of(finding, remedy=remedy)
        yield symptom if launch.stuck.early else replace(symptom, signature=_STILL_RUNNING)
    if launch.clock.cut_short:
        lasted_s, ranks = launch.stuck.t - launch.firings[0].t, tuple(launch.stuck.running)
        is_stuck = lasted_s > _LONGEST_DEADLINE_S and not any(wait.end is None for wait in launch.waits)
        message = f"the job was still running {limit(round(lasted_s))} after the fault, and was stopped"
        yield Symptom("failure" if is_stuck else "warning", _STILL_RUNNING, message, remedy, culprits=ranks)


def timeouts_ahead(launch: Launch) -> list[Wait]:
    """Waits that their own timeouts would have ended, had the launch not been on real time."""
    if not launch.stuck or launch.clock.skipped_s > launch.stuck.t / 2:
        return []
    pending = (wait for wait in launch.waits if wait.end is None and wait.process in launch.stuck.running)
    ends = {wait: wait.start + wait.timeout_s for wait in pending if can_run_out(wait.timeout_s)}
    return [
        wait
        for wait, end in ends.items()
        if end + (endings.WATCHDOG_DUMP_S if endings.is_nccl_wait(wait) else 0) > launch.stuck.t
    ]


def timed_out(launch: Launch) -> list[Wait]:
    """The operations that only their timeout ended, or would have ended."""
    waits = [wait for wait in launch.waits if wait.ended == "raised" and is_timeout(wait.error or "")]
    # Under `run` nothing ends the survivors as a launcher would, and NCCL cannot tell them any sooner.
    fatal = (endings.watchdog_call(process) for process in launch.ranks if process.launcher is not None)
    waits += [wait for call in fatal if call for wait in call.waits[-1:]]
    return [wait for wait in waits + timeouts_ahead(launch) if wait.op in OPERATIONS and wait.timeout_s]


def leaks(run: Run) -> Iterator[Symptom]:
    return map(Symptom.of, findings(run, "leak"))


def false_success(profile: Profile, run: Run, remedy: str) -> Iterator[Symptom]:
    """What a launcher's restart gets wrong is a matter for `resume`."""
    if not (profile.resumes and any(process.attempt > 1 for process in first_launch(run).ranks)):
        for finding in findings(run, "completion"):  # what is left undone depends on where the fault was
            yield replace(Symptom.of(finding, remedy=remedy), signature="false success")


def bad_resume(profile: Profile, run: Run) -> Iterator[Symptom]:
    """A job that never loads a checkpoint has not claimed that it can be launched again."""
    failed = [finding for finding in run.findings if finding.check == "resume"]
    if failed and profile.resume_args and not _began_a_save(profile, first_launch(run)):
        return  # nobody asks a job to resume while there is no checkpoint
    if failed and (profile.resumes or Training(run.history.launches, profile.job).loads):
        symptom = Symptom.of(failed[0])
        yield replace(symptom, signature=_lost_state(profile)) if failed[0].is_lost_state else symptom


def _lost_state(profile: Profile) -> str:
    """One signature, as what changes first depends on the step at which the job resumed.

    Replicas that differ with no fault cannot all be restored from one rank's weights, so that is the bug.
    """
    diverged = (finding.signature for finding in findings(profile.run, "divergence"))
    return next(diverged, "state not restored")


def _began_a_save(profile: Profile, launch: Launch) -> bool:
    checkpoints = {pattern_of(file.path) for save in profile.job.saves for file in save.files}
    job = Training([launch], profile.job)
    return bool(job.saves) or any(pattern_of(file.path) in checkpoints for file in job.folder.written)


def cut_off(launch: Launch) -> list[Wait]:
    """The waits that a lost peer failed. On NCCL those last until their process is ended."""
    return [
        wait
        for wait in launch.waits
        if wait.ended == "raised"
        or (wait.end is None and wait.process.simulates_nccl and wait.op in OPERATIONS)
        or (wait.ended != "completed" and endings.is_nccl_wait(wait))
    ]


def saved_after_fault(launch: Launch, job: Training) -> bool:
    """Whether a checkpoint was begun after it, or the last one holds every step that was done."""
    last = job.saves[-1] if job.saves else None
    return bool(last and (last.step >= job.steps or any(f.write.t > launch.firings[0].t for f in last.files)))
