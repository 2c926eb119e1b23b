"""The job under audit: runs it with no fault to profile it, and then with each probe's."""

from __future__ import annotations

import functools
import math
import threading
import time
from pathlib import Path
from typing import Any

from faultlab.audit import aftermath, earlier_checkpoints, gpus
from faultlab.audit.fixed_ports import FixedPorts
from faultlab.audit.folder_states import FolderStates
from faultlab.audit.probes import Expectations, Probe, Stage, Symptom
from faultlab.audit.profile import Profile
from faultlab.audit.questions import clean
from faultlab.checks.analysis import watchdog
from faultlab.checks.analysis.gpus import SIMULATED
from faultlab.checks.analysis.recovery import NOTHING_TO_RESUME, RELAUNCH_SKIPPED, Job
from faultlab.checks.analysis.recovery.saves import pattern_of
from faultlab.checks.divergence import NO_REPLICAS
from faultlab.checks.finite import NO_WEIGHTS
from faultlab.checks.words import counted, limit, listed
from faultlab.history.model import Launch
from faultlab.runner import machine
from faultlab.runner.case import Case, drop_workdir, judged_again
from faultlab.runner.programs import Function
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.check_table import TABLE
from faultlab.scenario.placeholders import escape
from faultlab.search.batch import as_finished

# After a failure, any way out is acceptable, and torch's own abort is not the program's to fix.
_NOT_ASKED = ("abort", "cleanup")
_CHECK_OF = {key: check.name for check in TABLE for key in check.keys}
_FIRST_RUN_S = 60.0  # of real time
_PATIENT_S = 90.0
_SPARE_S = 15.0
_STALL_S = 900.0  # on top of the timeouts, for a launcher's grace and a watchdog
_ON_REAL_TIME = "runs are on real time, so a long wait is judged by its timeout alone: "


class Subject:
    """It is profiled once, however many audits ask. Any thread may run a probe."""

    def __init__(
        self,
        scenario: Scenario,
        *,
        out: Path,
        seed: int,
        function: Function | None = None,
        resume_args: str | None = None,
    ) -> None:
        keys: dict[str, Any] = dict.fromkeys(
            ("faults", "expect", "known_bug", "then", "repeat", "description")
        )
        keys |= {"copy_cwd": True} if scenario.cwd and "${workdir}" not in scenario.cwd else {}
        self.scenario, self.out, self.seed = machine.on_fastest_clock(scenario.replace(**keys)), out, seed
        self.learned: Profile | None = None
        self.obstacle: str | None = None  # why no fault can be tried
        self.is_skipped = False  # it cannot run on this machine
        self.errors: list[str] = []
        self.runs = 0
        self._case = Case(self.scenario, out=out, function=function)
        if self._case.copies:
            self._case.copies.since_s = time.time()
        self._resume_args = resume_args
        self._is_virtual = self.scenario.clock == "virtual" and not machine.no_virtual_clock()
        self._time_limit_s = 6 * 3600.0 if self._is_virtual else _FIRST_RUN_S
        self._real_limit_s = max(_FIRST_RUN_S, scenario.time_limit)
        self._notes: dict[str, None] = {}
        self._patience = threading.Lock()  # held by the one run that was given more real time
        self._ports = FixedPorts()
        self._states = FolderStates(self._is_checkpoint)

    def notes(self) -> list[str]:
        copies = self._case.copies
        notes = copies.notes() if copies else []
        if self.learned and self.learned.left_out:
            notes.append(f"not compared, as it differs between runs with no fault: {self.learned.left_out}")
        if why := machine.no_virtual_clock():
            notes.append(_ON_REAL_TIME + why)
        return notes + ([SIMULATED] if self.scenario.gpus else []) + list(self._notes)

    def warnings(self) -> list[str]:
        written = [file.path for file in self.learned.job.folder.written] if self.learned else []
        return self._case.copies.warnings(written) if self._case.copies else []

    def profile(self, folder: Path, jobs: int) -> Profile | None:
        """None if the job could not be run to its end. The runs are stored in `folder`."""
        if self.learned is None and self.obstacle is None:
            self._case = self._case.anew(folder)
            self._learn(jobs)
        return self.learned

    def run_probe(self, probe: Probe) -> tuple[Run, Probe | None]:
        """With the probe whose relaunch stands for this one's, if there was none."""
        profile, first = self.learned, [probe]
        assert profile

        def is_new_state(workdir: Path, launch: Launch) -> bool:
            to_lose = Job([launch], profile.job).steps // profile.save_interval
            first[0] = self._states.first_to_leave(workdir, to_lose, probe)
            return first[0] is probe

        variant = self._variant(probe.expect, faults=probe.faults)
        run = self._run(variant, before_relaunch=is_new_state)
        launch = run._history.launches[0] if run._history.launches else None
        # A loop that polls makes time pass slowly. One such run is followed to the end of its time limit.
        if launch and launch.clock.cut_short and launch.clock.skipped_s and self._patience.acquire(False):
            self.discard(run)
            run = self._run(variant, real_limit_s=_PATIENT_S, before_relaunch=is_new_state)
        return run, None if first[0] is probe else first[0]

    def run_again(self, scenario: Scenario, *, cold: bool) -> Run:
        variant = scenario.replace(start_method="cold") if cold else scenario
        return self._run(variant, real_limit_s=self._real_limit_s + _PATIENT_S)

    def discard(self, run: Run) -> None:
        self._case.discard(run)

    def why_unproved(self, run: Run) -> str | None:
        harmless = (RELAUNCH_SKIPPED, NOTHING_TO_RESUME, NO_REPLICAS, NO_WEIGHTS)
        return next((reason for reason in run.reasons if not any(one in reason for one in harmless)), None)

    def judged_as_sound(self, run: Run) -> Run:
        """So that its page does not fault it for failing loudly, or for a relaunch that was not needed."""
        if run.verdict not in ("fail", "invalid") or self.why_unproved(run):
            return run
        ignored = list(dict.fromkeys([*run.scenario.expect.ignore, *(one.check for one in run.findings)]))
        dropped = [*ignored, *(("divergence", "finite") if run.reasons else ())]
        dropped += ["resume"] if len(run._history.launches) == 1 else []
        expect = {
            key: one for key, one in run.scenario.expect._given().items() if _CHECK_OF.get(key) not in dropped
        }
        return judged_again(run, run.scenario.replace(expect=expect | {"ignore": ignored}))

    def reproducer(self, run: Run, symptom: Symptom) -> Scenario:
        """It expects only what the symptom is about."""
        checks = {finding.check for finding in symptom.findings}
        needless = [key for key, check in _CHECK_OF.items() if check not in checks and run.scenario.faults]
        expect = {key: value for key, value in run.scenario.expect._given().items() if key not in needless}
        if run.scenario.faults and "outcome" not in checks and "ranks" not in symptom.expect:
            expect["ignore"] = list(
                dict.fromkeys([*run.scenario.expect.ignore, "outcome"])
            )  # failing loudly is fine
        return run.scenario.replace(expect=expect | dict(symptom.expect), seed=run.seed, tags=())

    def _first_run(self) -> Run:
        """With simulated GPUs from now on, if the job needs them."""
        run = self._run(self._variant(clean.EXPECT), survey=True)
        launches = run._history.launches
        if not gpus.are_worth_trying(run) or (launches and launches[0].groups and _is_too_long(launches[0])):
            return run
        simulated = self._run(self._variant(clean.EXPECT, gpus="simulated"), survey=True)
        if not (note := gpus.why_needed(run, simulated)):
            self.discard(simulated)
            return run
        self.discard(run)
        self.scenario, self._notes = self.scenario.replace(gpus="simulated"), {note: None}
        return simulated

    def _learn(self, jobs: int) -> None:
        run = self._without_earlier_checkpoints(self._first_run())
        launches = run._history.launches
        if launches and _is_too_long(launches[0]):
            steps = counted(Job(launches).steps, "step")
            self.obstacle = (
                f"the job was cut off after {limit(round(run.seconds))} and {steps}: an audit runs it about "
                "a hundred times, so lower its steps to about ten, with a save every few. If it is only slow "
                "to start, raise --time-limit"
            )
            return
        if run.verdict in ("error", "skip") or not (run.findings or (launches and launches[0].groups)):
            self.errors += run.reasons[:1] if run.verdict == "error" else ()
            self.obstacle, self.is_skipped = run.reasons[0], run.verdict == "skip"
            return
        profile = Profile(run, self._resume_args)
        if any(finding.check in clean.FATAL for finding in run.findings):
            self.learned, self.obstacle = profile, "the job fails with no fault"
            return
        profile.ignored += dict.fromkeys(finding.check for finding in run.findings)
        self.learned = profile
        self.obstacle = self.obstacle or _why_nothing_to_audit(profile)
        if not self.obstacle:
            if any(map(watchdog.is_watched, profile.launch.waits)):
                self.scenario, self._is_virtual = self.scenario.replace(clock="real"), False
                self._notes[_ON_REAL_TIME + "the job uses a GPU"] = None
            self._pick_limits(profile)
            self._launch_again(profile, profile.runs_at_once(jobs))

    def _without_earlier_checkpoints(self, first: Run) -> Run:
        """The run that stands for the job."""
        launches = first._history.launches
        if not (launches and self.scenario.copy_cwd) or _is_too_long(launches[0]):
            return first
        job = Job(launches)
        for globs in earlier_checkpoints.guesses(job) if job.succeeded else ():
            excluded = (*self.scenario.copy_exclude, *map(escape, globs))
            run = self._run(self._variant(clean.EXPECT, copy_exclude=excluded), survey=True)
            if run._history.launches and earlier_checkpoints.is_borne_out(
                globs, Job(run._history.launches), job
            ):
                self.scenario = self.scenario.replace(copy_exclude=excluded)
                self._notes[f"the copies leave out {listed(globs)}, from which the job would resume"] = None
                self.discard(first)
                return run
            self.discard(run)
        return first

    def _pick_limits(self, profile: Profile) -> None:
        took_s = 3 * profile.launch.end + _SPARE_S
        if any(watchdog.is_watched(wait) and (wait.timeout_s or 0) < took_s for wait in profile.launch.waits):
            took_s += watchdog.DUMP_S  # the timeout is within reach, so its effect is to be seen too
        waiting_s = 2 * profile.longest_timeout_s + _STALL_S if self._is_virtual else 0
        self._time_limit_s = float(
            math.ceil((took_s + waiting_s) / 60) * 60 if self._is_virtual else math.ceil(took_s)
        )
        self._real_limit_s = 3 * profile.run.seconds + _SPARE_S

    def _launch_again(self, profile: Profile, jobs: int) -> None:
        """Whether the job resumes shows when it is launched again: after its end, or after a kill."""
        relaunch = self._variant(profile.resuming()).launches()[-1]
        program = {"run": relaunch.run} if relaunch.run else {"command": relaunch.command}
        expect = {"complete_on_success": True, "ignore": [*_NOT_ASKED, *profile.ignored]}
        variants = [self._variant({}, then=[{"expect": expect} | (program if self._resume_args else {})])]
        if profile.job.saves and profile.main_loop:
            kill = profile.main_loop.highest[-1].probe("resume", Stage.SAVES, {}, do="kill")
            variants.append(self._variant(profile.resuming(), faults=kill.faults))
        if profile.handles_sigterm and profile.main_loop:
            step = profile.between_saves(profile.main_loop.highest)
            variants.append(
                self._variant(
                    {"complete_on_success": True},
                    faults=step.probe("preempt", Stage.SAVES, {}, do="preempt", rank="all").faults,
                )
            )
        for run in list(as_finished([functools.partial(self._run, one) for one in variants], jobs)):
            launches = run._history.launches
            profile.resumes |= bool(self._resume_args) or (
                bool(launches) and Job(launches, profile.job).loads
            )
            self.errors += run.reasons[:1] if run.verdict == "error" else ()
            if run.scenario.then and launches:
                profile.again = run
            elif launches and launches[0].firings and run.scenario.faults[0].effect.preempts:
                profile.exits_after_saving = _exits_after_saving(profile, launches[0])
            drop_workdir(run)
        drop_workdir(profile.run)
        if profile.saved_outside and profile.resumes:
            self.obstacle = (
                f"one run would resume from another's checkpoint, as {profile.why_no_file_faults()}"
            )

    def _variant(self, expect: Expectations, **keys: Any) -> Scenario:
        ignored = [*_NOT_ASKED, *(self.learned.ignored if self.learned else ())]
        asked = {key: value for key, value in expect.items() if _CHECK_OF.get(key) not in ignored}
        if "time_limit" not in self.scenario.model_fields_set:
            keys["time_limit"] = self._time_limit_s
        return self.scenario.replace(expect=asked | {"ignore": ignored}, **keys)

    def _run(self, variant: Scenario, **options: Any) -> Run:
        options = {"real_limit_s": self._real_limit_s if self._is_virtual else None} | options
        run = self._ports.in_turn(lambda: self._case.run(self.seed, variant=variant, **options))
        self.runs += 1
        self._notes |= dict.fromkeys([*run._cold_starts(), *self._ports.notes()])
        return run

    def _is_checkpoint(self, path: str) -> bool:
        """Anything but a log that the job keeps appending to."""
        assert self.learned
        return pattern_of(path) not in self.learned.logs


def _is_too_long(launch: Launch) -> bool:
    """Whether the job was still at work when its time ran out."""
    stuck = launch.stuck
    is_working = stuck and any(call.t > 0.9 * stuck.t for call in launch.calls[-1:])
    return bool(
        stuck
        and not stuck.early
        and (is_working or launch.clock.cut_short or launch.clock.skipped_s < stuck.t / 2)
    )


def _exits_after_saving(profile: Profile, launch: Launch) -> list[int | str]:
    if not aftermath.saved_after_fault(launch, Job([launch], profile.job)):
        return []
    ends = (process.exit for process in launch.ranks if process.exit)
    return list(dict.fromkeys(end.signal or end.code or 0 for end in ends))


def _why_nothing_to_audit(profile: Profile) -> str | None:
    if profile.main_loop:
        return None
    if read := next((read.path for read in profile.job.reads if not read.path.startswith("/")), None):
        return f"the job took no step, and may have resumed at its end from {read}: move that away"
    return "the job reaches no collective and no optimizer step"
