"""What several questions look for in a run, and how a symptom is traced to a line and reproduced.

After a harmful fault, it is correct for a job to fail loudly. So most findings of the checks are no symptoms.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from faultlab.audit.profile import Profile
from faultlab.checks.analysis import nccl
from faultlab.checks.analysis.deadlines import has_run_out
from faultlab.checks.analysis.endings import is_programming_error
from faultlab.checks.file_blame import TORN_CHECKPOINT
from faultlab.checks.lost_checkpoints import is_ignored_save
from faultlab.checks.nccl_hints import TIME_THE_CONNECTION
from faultlab.findings import Finding, Severity
from faultlab.history.model import Launch, Process, Wait
from faultlab.protocol.points import OPERATIONS
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.check_table import TABLE
from faultlab.scenario.expect import DEFAULT_CHECKS
from faultlab.search.experiments import Symptom
from faultlab.search.job import can_run_out
from faultlab.training.commits import BegunSave, begun_saves, saves_before, unfinished_save
from faultlab.training.lost_saves import kinds_loaded
from faultlab.training.model import Training, has_succeeded
from faultlab.training.saves import pattern_of
from faultlab.wording import call_at, limit

CHECK_OF = {key: check.name for check in TABLE for key in check.keys}  # This maps each key of `expect`.
FATAL_CHECKS = ("outcome", "hang", "mismatch")

_OF_DIVERGED_REPLICAS = (
    "resume|||state-not-restored: weights",
    "resume|||state-of-another-rank: weights",
    "resume|||state-of-another-rank: optimizer state",
)
_STILL_RUNNING = "still running"
_LONGEST_DEADLINE_S = 360.0  # A loop that polls many times a second is assumed to have no longer deadline.


def is_fatal(run: Run) -> bool:
    """Return whether a fault-free run failed so badly that no run with a fault would mean anything."""
    return any(finding.check in FATAL_CHECKS for finding in run.findings)


def faulty_launch(run: Run) -> Launch:
    """Return the last launch in which a fault fired, or else the first launch."""
    launches = run.history.launches
    return next((launch for launch in reversed(launches) if launch.firings), launches[0])


def findings(run: Run, *checks: str) -> list[Finding]:
    """Return the findings of these checks in the faulty launch."""
    number = faulty_launch(run).number
    return [finding for finding in run.findings if finding.check in checks and finding.launch == number]


def broken_handlers(run: Run) -> Iterator[Symptom]:
    """Find programming errors such as a NameError, and errors of a handler that hide the first error.

    After a restart, they count as a bad resume instead.
    """
    for finding in findings(run, "outcome"):
        errors = [
            error
            for process in finding.processes
            if process.attempt == 1
            for error in (process.error, *(error for _, error in process.thread_errors.values()))
            if error and (is_programming_error(error) or error.hides) and not error.on_purpose
        ]
        if errors:
            first, message = errors[0], finding.message
            if first.hides and not is_programming_error(first):
                message += f", which hides the {first.hides} that it was handling"
            hint = "This code runs only after a failure, so an ordinary run never shows its mistake."
            blamed = replace(finding, site=first.site, library=first.library)
            signature = f"handler|{first.site}|{first.library}"
            yield Symptom("failure", signature, message, hint, (blamed,), code="broken-handler")


def never_ending(run: Run) -> Iterator[Symptom]:
    """Find a job that hangs or keeps running.

    All jobs that keep running get one signature, since only the first of them is followed for long.
    """
    launch = faulty_launch(run)
    if not launch.stuck or timeouts_ahead(launch):
        return
    if connecting := next((w for w in launch.waits if w.end is None and nccl.is_connecting(w)), None):
        yield _never_connected(connecting)
        return
    hint = "Give every wait, and every loop that polls, a deadline. Exit when it runs out."
    for finding in findings(run, "hang"):
        symptom = Symptom.of(finding, hint=hint)
        yield symptom if launch.stuck.early else replace(symptom, signature=_STILL_RUNNING, code="never-ends")
    if launch.clock.cut_short:
        lasted_s, ranks = launch.stuck.t - launch.firings[0].t, tuple(launch.stuck.running)
        is_stuck = lasted_s > _LONGEST_DEADLINE_S and not any(wait.end is None for wait in launch.waits)
        message = (
            f"the job was still running {limit(round(lasted_s))} after the fault, and faultlab stopped it"
        )
        severity: Severity = "failure" if is_stuck else "warning"
        yield Symptom(severity, _STILL_RUNNING, message, hint, culprits=ranks, code="never-ends")


def _never_connected(wait: Wait) -> Symptom:
    """Return the symptom of a wait that has no timeout because NCCL connects in it.

    This is only a warning, as it takes a failure in the moments before a group's first operation.
    """
    init = next((call for call in wait.process.calls if call.op == "init"), None)
    return Symptom(
        "warning",
        "never connected",
        f"if a rank fails before {call_at(wait.call)}, {wait.process.name} waits there with no timeout",
        TIME_THE_CONNECTION,
        site=init.site if init else None,
        library=init.library if init else None,
        code="no-timeout-while-connecting",
    )


def timeouts_ahead(launch: Launch) -> list[Wait]:
    """Return the waits that their timeouts would have ended, if the launch had not been on real time."""
    if not launch.stuck or launch.clock.skipped > launch.stuck.t / 2:
        return []
    pending = (wait for wait in launch.waits if wait.end is None and wait.process in launch.stuck.running)
    ends = {wait: wait.start + wait.timeout_s for wait in pending if can_run_out(wait.timeout_s)}
    return [wait for wait, end in ends.items() if end + nccl.reaction_s(wait) > launch.stuck.t]


def timed_out(launch: Launch) -> list[Wait]:
    """Return the operations that only their timeout ended, or would have ended."""
    waits = [wait for wait in launch.waits if has_run_out(wait)]
    # Under `run` nothing ends the survivors as a launcher would, and NCCL cannot tell them any sooner.
    fatal = (nccl.watchdog_call(process) for process in launch.ranks if process.launcher is not None)
    waits += [wait for call in fatal if call for wait in call.waits[-1:]]
    return [wait for wait in waits + timeouts_ahead(launch) if wait.op in OPERATIONS and wait.timeout_s]


def leaks(run: Run) -> Iterator[Symptom]:
    return map(Symptom.of, findings(run, "leak"))


def false_success(profile: Profile, run: Run, hint: str) -> Iterator[Symptom]:
    """Find a job that exits 0 with work undone. After a launcher's restart, that is left to `resume`."""
    if not (profile.resumes and any(process.attempt > 1 for process in faulty_launch(run).ranks)):
        for finding in findings(run, "completion"):
            # These share a signature, since the work that is left undone depends on where the fault was.
            yield replace(Symptom.of(finding, hint=hint), signature="false success", code="false-success")


def bad_resume(profile: Profile, run: Run) -> Iterator[Symptom]:
    """Find all that went wrong in a relaunch. A job that loads no checkpoint does not claim to resume."""
    found = [finding for finding in (*run.findings, *run.judgement.warnings) if finding.check == "resume"]
    if not found:
        return
    training = Training(run.history.launches, profile.training)
    if profile.resume_args and not (training.loads or _whole_saves(training)):
        return  # Nobody tells a job to resume while there is no checkpoint.
    if profile.resumes or training.loads:
        yield from (_of_resume(profile, f) for f in found if not _is_refuted(profile, training, f))


def after_kill(profile: Profile) -> list[Finding]:
    """Return what the check `resume` has found when the job was killed, and launched again as it was."""
    run = profile.killed
    return [f for f in (*run.findings, *run.judgement.warnings) if f.check == "resume"] if run else []


def fails_to_resume(profile: Profile) -> bool:
    run = profile.killed
    return bool(run and after_kill(profile) and not has_succeeded(run.history.launches[-1]))


def _whole_saves(training: Training) -> list[BegunSave]:
    """Return the whole saves that came before the last attempt, or before a launch that started no rank."""
    last = next((each for each in training.attempts[-1:] if each.launch is training.launches[-1]), None)
    saves = saves_before(training, last) if last else begun_saves(training)
    return [save for save in saves if save.is_whole and save.turn]


def kinds_resumed_from(profile: Profile) -> set[str]:
    """Return the kinds of files that the job loaded when it was launched again during profiling."""
    relaunched = (Training(run.history.launches, profile.training) for run in profile.runs.values())
    return {kind for training in relaunched for kind in kinds_loaded(training)}


def _is_refuted(profile: Profile, training: Training, finding: Finding) -> bool:
    """Return whether a finding is about files that the job never resumes from. One run cannot show that."""
    if is_ignored_save(finding):
        files = {save.kind_of(file) for save in _whole_saves(training) for file in save.files}
    elif finding.code == TORN_CHECKPOINT and training.succeeded and (save := unfinished_save(training)):
        # What the job lost is then no effect of this save, if it also resumes badly from a whole one.
        killed = profile.killed
        fails_anyway = killed is not None and any(other.check == "resume" for other in killed.findings)
        if save.is_missed or not (save.is_loaded and fails_anyway):
            return False
        files = set(map(pattern_of, save.lacking))
    else:
        return False
    wanted = kinds_resumed_from(profile)
    return bool(wanted) and wanted.isdisjoint(files)


def _of_resume(profile: Profile, finding: Finding) -> Symptom:
    """Return the symptom of one finding of `resume`.

    Replicas that differ with no fault cannot all be restored from one rank's weights, so that is the bug.
    """
    symptom = Symptom.of(finding, severity=finding.severity)
    diverged = next(iter(findings(profile.run, "divergence")), None)
    if not (diverged and finding.signature in _OF_DIVERGED_REPLICAS):
        return symptom
    message = f"with no fault, {diverged.message}; so {finding.message}"
    return replace(
        symptom, signature=diverged.signature, code=diverged.code, message=message, hint=diverged.hint
    )


def cut_off(launch: Launch) -> list[Wait]:
    """Return the waits that a lost peer made fail. On NCCL, they last until the process ends."""
    return [
        wait
        for wait in launch.waits
        if wait.ended == "raised" or (wait.ended in ("pending", "aborted") and nccl.is_watched(wait))
    ]


def killed_by_scheduler(launch: Launch) -> list[Process]:
    """Return the ranks that were killed because the process that the scheduler had started was gone."""
    return [rank for rank in launch.ranks if any(signal == "SIGKILL" for _, signal in rank.sent)]


def saved_after_fault(launch: Launch, training: Training) -> bool:
    """Return whether a checkpoint was begun after the fault, or the last one holds every finished step."""
    last = training.saves[-1] if training.saves else None
    return bool(
        last and (last.step >= training.steps or any(f.write.t > launch.firings[0].t for f in last.files))
    )


def culprits_of(symptom: Symptom) -> list[Process]:
    """Return the processes that caused a symptom, if they are known."""
    return list(symptom.findings[0].culprit_processes if symptom.findings else symptom.culprits)


def reproducer(run: Run, symptom: Symptom) -> Scenario:
    """Return a scenario that expects only what the symptom is about, so that it passes once that is fixed."""
    checks, scenario = {finding.check for finding in symptom.findings}, run.scenario
    launches = scenario.written_launches()
    expects = [launch.expect.given_keys() for launch in launches]
    faulty = min(faulty_launch(run).number, len(launches)) - 1
    if launches[faulty].faults or checks:
        needless = [key for key, check in CHECK_OF.items() if check not in checks]
        expects[faulty] = {key: value for key, value in expects[faulty].items() if key not in needless}
        expects[faulty] |= {key: False for key in needless if key in DEFAULT_CHECKS}
    for launch, expect in zip(launches, expects, strict=True):
        is_harmed = any(not fault.effect.harmless for fault in launch.faults)
        is_about_outcome = expect is expects[faulty] and ("outcome" in checks or "ranks" in symptom.expect)
        if is_harmed and not is_about_outcome:
            expect["ignore"] = list(dict.fromkeys([*launch.expect.ignore, "outcome"]))
    expects[faulty].update(symptom.expect)
    then = [
        entry.given_keys() | {"expect": expect}
        for entry, expect in zip(scenario.then, expects[1:], strict=True)
    ]
    keys: dict[str, Any] = {"expect": expects[0], "then": then or None}
    return scenario.replace(**keys)
