"""Runs the job under audit. Its first runs show what it does, and how it has to be run.

1. One run has no fault. If the job needs GPUs, it is run again with simulated ones.
2. If that run fails, it is retried, to tell a broken job from a race and from trouble with warm starts.
3. If the job resumes from one of the user's earlier checkpoints, later copies of its folder leave that out.
4. The time limits of all later runs are derived from the run that is left, which becomes the profile.
5. A SIGTERM shows whether the job means to save when it is pre-empted.
6. A second launch, after the job's end and after a kill, shows whether it resumes.
7. A run from a cold start shows whether the job works when each rank has a hash seed of its own.

To save time in later runs, the job is launched again only once from each distinct state of its files.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from faultlab.audit import adapting, resuming, shortening, stopping, symptoms
from faultlab.audit.profile import FAULT_FREE, Profile
from faultlab.audit.shortening import is_too_long
from faultlab.checks.analysis import endings
from faultlab.checks.analysis.gpus import SIMULATED
from faultlab.checks.final_state import NOTHING_TO_RESUME, RELAUNCH_SKIPPED
from faultlab.checks.weights import NO_REPLICAS, NO_WEIGHTS
from faultlab.findings import Untested
from faultlab.history.model import History, Launch
from faultlab.history.reader import BASELINE_FOLDER
from faultlab.runner import machine
from faultlab.runner.case import Case, drop_workdir, judged
from faultlab.runner.programs import Function
from faultlab.runner.redaction import trim_output
from faultlab.runner.result import Run
from faultlab.runner.specs import JobFile, JobFiles
from faultlab.scenario import Fault, Scenario, protected
from faultlab.scenario.limits import DURATION_S
from faultlab.scenario.placeholders import escape
from faultlab.search.experiments import Experiment, LaunchPlan, Priority
from faultlab.search.job import Job, can_run_out
from faultlab.system.linux import data_ranges
from faultlab.training.commits import begun_saves
from faultlab.training.model import Training
from faultlab.training.saves import pattern_of
from faultlab.wording import listed

# After a failure any way out is acceptable, and torch's own abort is not the program's to fix.
_ALWAYS_IGNORED = ("abort", "cleanup")
# The audit asks for these checks whether or not they apply to the job, so they leave nothing untested.
_DO_NOT_APPLY = {reason.code for reason in (RELAUNCH_SKIPPED, NOTHING_TO_RESUME, NO_REPLICAS, NO_WEIGHTS)}
_UNUSED_KEYS = ("faults", "expect", "known_bug", "then", "repeat", "description")
_FIRST_RUN_S = 24 * 3600.0  # This is the program's time, which the virtual clock skips.
_SPARE_S = 15.0
_STALL_S = 900.0  # This comes on top of the timeouts, for a launcher's grace period and for a watchdog.
# A loop that polls makes the virtual clock slow. The first run that seems endless gets this much real time.
_PATIENCE_S = 90.0
_MOST_COLD_STARTS_NAMED = 2  # They cost only time.
_CHUNK_BYTES = 1 << 20
_ON_REAL_TIME = "runs are on real time, so a long wait is judged by its timeout alone: "


class AuditedJob(Job):
    """The program of a scenario, without its faults and expectations.

    The scenario's `time_limit` bounds the first run, in real time. `resume_args` make the job resume.
    """

    def __init__(
        self,
        scenario: Scenario,
        *,
        out: Path,
        seed: int,
        function: Function | None = None,
        resume_args: str | None = None,
        saves: int | None = None,
        scratch: Sequence[Path] = (),
    ) -> None:
        keys: dict[str, Any] = dict.fromkeys(_UNUSED_KEYS)
        scenario = protected(scenario)
        if scenario.cwd and "${workdir}" not in scenario.cwd:
            keys["copy_cwd"] = True
        scenario = machine.on_fastest_clock(scenario.replace(**keys))
        super().__init__(Case(scenario, out=out, function=function, scratch=scratch), seed)
        self.out, self._saves = out, saves
        self.learned: Profile | None = None  # This stays None if the job cannot be run to its end.
        # If an experiment leaves the same files as an earlier one, the earlier relaunch stands for both.
        self.relaunched_by: dict[Experiment, Experiment] = {}
        resumes = scenario.replace(expect={"resumes": {"args": resume_args or None}}).expect.resumes
        self._resume_args = resumes.args if resumes else ()
        self._states = FolderStates(self._matters_to_a_relaunch)
        self._usual_real_limit_s, self._patience_s, self._cold_start_s = scenario.time_limit, 0.0, 0.0
        time_limit_s = _FIRST_RUN_S if self.skips_waits else scenario.time_limit
        self.scenario = scenario.replace(
            expect={"ignore": _ALWAYS_IGNORED},
            time_limit=time_limit_s,
            fixed_entropy=True,
            **stopping.keys_of_first_runs(saves),
        )

    def begin_audit(self, folder: Path) -> None:
        """Forget the relaunches of earlier audits. The first audit's folder holds the runs of all of them."""
        self._states = FolderStates(self._matters_to_a_relaunch)
        if not self.runs:
            self.case = self.case.anew(folder)

    def profile(self, jobs: int) -> None:
        if self.learned or self.blocker:
            return
        run, intermittent = self._with_gpus_if_needed(self.run_without_faults()), None
        if symptoms.is_fatal(run) and not is_too_long(run):
            run, intermittent = self._retry_failed_run(run, self.run_without_faults, symptoms.is_fatal)
        short = run if run.refusal else shortening.shortened(self, run)
        if isinstance(short, Untested):
            self.blocker = short
            return
        run = self._without_earlier_checkpoints(short)
        self.blocker = _why_no_profile(run)
        if self.blocker:
            return
        run = stopping.settled(self, run, self._saves)
        self.profiling_runs[FAULT_FREE] = run
        self.learned = profile = Profile(self.profiling_runs, self._resume_args, intermittent=intermittent)
        if symptoms.is_fatal(run):
            self.blocker = Untested("fails", "the job fails with no fault")
        elif not profile.main_loop:
            self.blocker = _why_no_steps(profile)
        else:
            self._choose_limits_and_checks(profile)
            self._try_preemption(profile)
            if profile.training.saves:
                resuming.find_resume(self, profile)
            self._launch_after_end(profile)
            drop_workdir(run)
            self._check_second_launch(profile)
            if not self.blocker:
                self._add_cold_run(self._scenario_for(FAULT_FREE))
        for made in self.profiling_runs.values():
            if not made.findings:
                trim_output(made.scenario, made.history)

    def runs_at_once(self, jobs: int) -> int:
        """Allow only one run at a time if the job saves in a folder that all runs share."""
        return 1 if self.learned and self.learned.saved_outside else jobs

    def run(self, experiment: Experiment) -> Run:
        """Run an experiment. If an earlier one on the map left the same files, skip the relaunch."""

        def is_new_state(files: JobFiles, launch: Launch) -> bool:
            assert self.learned
            saves = begun_saves(Training([launch], self.learned.training))
            saves_to_lose = sum(save.is_whole for save in saves)
            first = self._states.first_to_leave(files, saves_to_lose, experiment)
            if first is not experiment:
                self.relaunched_by[experiment] = first
            return first is experiment

        may_share = experiment.target and len(experiment.launches) == 1
        before_relaunch = is_new_state if may_share else None
        return self._start(self._scenario_for(experiment), before_relaunch=before_relaunch)

    def gaps_in(self, run: Run) -> list[Untested]:
        return [reason for reason in run.untested if reason.code not in _DO_NOT_APPLY]

    def notes(self) -> list[str]:
        notes = super().notes()
        if reason := machine.no_virtual_clock():
            notes.append(_ON_REAL_TIME + reason)
        if self.scenario.gpus:
            notes.append(SIMULATED)
        notes += list(self.cold_starts)[:_MOST_COLD_STARTS_NAMED]
        return notes

    def _matters_to_a_relaunch(self, path: str) -> bool:
        return not self.learned or pattern_of(path) not in self.learned.logs

    def _scenario_for(self, experiment: Experiment) -> Scenario:
        ignored = self.scenario.expect.ignore
        expect = experiment.expect or {}
        asked = {key: value for key, value in expect.items() if symptoms.CHECK_OF.get(key) not in ignored}
        return replace(experiment, expect=asked).applied_to(self.scenario)

    def _real_limit_s(self, scenario: Scenario) -> float | None:
        if not self.skips_waits:
            return None
        limit_s = self._usual_real_limit_s + self._patience_s
        is_only_this_run_cold = scenario.start_method != self.scenario.start_method
        return limit_s + self._cold_start_s if is_only_this_run_cold else limit_s

    def _start(self, scenario: Scenario, seed: int | None = None, **options: Any) -> Run:
        run = super()._start(scenario, seed, **options)
        seems_endless = any(launch.stuck and not launch.stuck.early for launch in run.history.launches)
        if seems_endless and self._patience_s:
            self._patience_s = 0
            self._usual_real_limit_s /= 3
        if scenario.start_method == self.scenario.start_method:
            self._note_failure_without_fault(run)
        return run

    def _note_failure_without_fault(self, run: Run) -> None:
        """Keep a run whose first launch failed although no fault fired in it. No question would judge it."""
        profile, first = self.learned, next(iter(run.history.launches), None)
        if not (profile and first and run.dir) or first.firings or run.refusal or profile.saved_outside:
            return
        if not profile.intermittent and any(finding.launch == 1 for finding in run.findings):
            profile.intermittent = self._failed_without_fault(History([first]), run.dir)
            if profile.intermittent:
                self.keep(run)

    def _failed_without_fault(self, history: History, folder: Path) -> Run | None:
        """Judge a launch like the profile's run. Return it if a check fails which did not fail there."""
        run = judged(self._scenario_for(FAULT_FREE), history, folder, self.seed, 0)
        return run if run.findings else None

    def run_without_faults(self, **keys: Any) -> Run:
        return self._start(self._scenario_for(FAULT_FREE).replace(**keys), survey=True)

    def run_trial(self, experiment: Experiment, **keys: Any) -> Run:
        return self._start(self._scenario_for(experiment).replace(**keys))

    def _with_gpus_if_needed(self, run: Run) -> Run:
        if not adapting.are_gpus_worth_trying(run) or (is_too_long(run) and run.history.launches[0].groups):
            return run
        simulated = self.run_without_faults(gpus="simulated")
        reason = adapting.why_gpus_are_needed(run, simulated)
        if not reason:
            self.discard(simulated)
            return run
        self.discard(run)
        note = f"the audit turned on `gpus: simulated`, as {reason}; pass `--gpus simulated` to save a run"
        self.adopt(note, gpus="simulated")
        return simulated

    def _without_earlier_checkpoints(self, first: Run) -> Run:
        is_protected = self.scenario.has_private_copy or self.scenario.confinement
        if not (first.history.launches and is_protected) or is_too_long(first):
            return first
        with_them = Training(first.history.launches)
        for globs in adapting.guess_checkpoints(with_them) if with_them.succeeded else ():
            excluded = (*self.scenario.copy_exclude, *map(escape, globs))
            run = self.run_without_faults(copy_exclude=excluded)
            launches = run.history.launches
            if launches and adapting.is_confirmed(globs, Training(launches), with_them):
                note = f"the copies leave out {listed(globs)}, from which the job would resume"
                self.adopt(note, copy_exclude=excluded)
                self.discard(first)
                return run
            self.discard(run)
        return first

    def _choose_limits_and_checks(self, profile: Profile) -> None:
        """Give later runs time for two timeouts, and turn off the checks that fail even with no fault."""
        nccl_waits = list(filter(endings.is_nccl_wait, profile.launch.waits))
        if nccl_waits:
            self.adopt(_ON_REAL_TIME + "the job uses a GPU", clock="real")
        limit_s = 3 * profile.launch.end + _SPARE_S
        if any((wait.timeout_s or 0) < limit_s for wait in nccl_waits):
            limit_s += endings.WATCHDOG_DUMP_S  # The timeout is within reach, so wait for its effect too.
        if self.skips_waits:
            timeouts = (
                member.timeout_s for group in profile.launch.groups for member in group.members.values()
            )
            limit_s += 2 * max(filter(can_run_out, timeouts), default=0) + _STALL_S
            limit_s = math.ceil(min(limit_s, DURATION_S) / 60) * 60
        ignored = dict.fromkeys([*_ALWAYS_IGNORED, *(finding.check for finding in profile.run.findings)])
        self.scenario = self.scenario.replace(expect={"ignore": list(ignored)}, time_limit=math.ceil(limit_s))
        self._usual_real_limit_s = 3 * profile.run.seconds + _SPARE_S
        self._patience_s, self._cold_start_s = _PATIENCE_S, 4 * profile.run.seconds

    def _try_preemption(self, profile: Profile) -> None:
        """If the job saves on SIGTERM, note the exit statuses with which it then means to leave."""
        if not (profile.handles_sigterm and profile.main_loop):
            return
        fault = profile.between_saves(profile.main_loop.highest).fault(do="preempt", rank="all")
        run = self._start(self._scenario_for(Experiment.of(fault, expect=FAULT_FREE.expect)), survey=True)
        for launch in run.history.launches:
            if launch.firings and symptoms.saved_after_fault(launch, Training([launch], profile.training)):
                exits = (process.exit for process in launch.ranks if process.exit)
                profile.exits_after_saving = list(dict.fromkeys(end.signal or end.code or 0 for end in exits))
        self.discard(run)

    def _launch_after_end(self, profile: Profile) -> None:
        """Launch the job again after its end, as a scheduler may."""
        if profile.resume_args:  # Only a relaunch gets the arguments, and only a failed job is relaunched.
            kill = Fault(do="kill", rank=0, at="exit")
            after_end = Experiment.of(kill, expect=profile.resuming(), priority=Priority.KNOWN)
        else:
            after_end = Experiment(
                (LaunchPlan(), LaunchPlan()), {"complete_on_success": True}, Priority.KNOWN
            )
        run = self.run_trial(after_end)
        if run.history.launches:
            self.profiling_runs[after_end] = run
            profile.resumes |= Training(run.history.launches, profile.training).loads
        drop_workdir(run)
        profile.after_end = after_end

    def _check_second_launch(self, profile: Profile) -> None:
        again = profile.again
        if again and again.refusal:
            self.learned, self.blocker = None, Untested("refusal", again.refusal)
        elif profile.saved_outside:
            if profile.resumes and (reason := profile.why_no_file_faults()):
                message = f"one run would resume from another's checkpoint, as {reason.message}"
                self.blocker = Untested(reason.code, message)
        elif again and not profile.intermittent:
            failed = itertools.starmap(self._failed_without_fault, _fault_free_launches(again))
            profile.intermittent = next(filter(None, failed), None)


def _fault_free_launches(again: Run) -> Iterator[tuple[History, Path]]:
    """Yield the history and the folder of each launch of this run that was like the profile's."""
    assert again.dir
    if not again.scenario.faults:
        yield History(again.history.launches[:1]), again.dir
    for number, baseline in enumerate(again.history.baselines, 1):
        yield baseline, again.dir / BASELINE_FOLDER.format(number)


def _why_no_profile(run: Run) -> Untested | None:
    if run.refusal:
        return Untested("refusal", run.refusal)
    if run.verdict in ("error", "skip") or not (run.findings or _has_formed_a_group(run)):
        # The last reason may be the hint for a script that was written for another launcher.
        reasons = dict.fromkeys(run.reasons[:1] + run.reasons[-1:])
        return Untested(run.verdict, ". ".join(reasons) or "the job made no process group")
    return None


def _why_no_steps(profile: Profile) -> Untested:
    loaded = [read.path for read in profile.training.reads if not read.call.failure]
    if loaded:
        return Untested(
            "no-steps",
            f"the job took no step, and may have resumed at its end from {loaded[0]}: give it an empty "
            "folder for its checkpoints, such as '${workdir}/out'",
        )
    return Untested("no-steps", "the job reaches no collective and no optimizer step")


def _has_formed_a_group(run: Run) -> bool:
    """Return whether the ranks met in a group. A group of one counts if the job has only one rank."""
    sizes = [group.size for launch in run.history.launches for group in launch.groups]
    return bool(sizes) and (max(sizes) > 1 or len(run.history.launches[0].ranks) == 1)


class FolderStates:
    """The states that experiments have left. Any thread may use it.

    `matters` says whether a relaunch could depend on a file's content.
    """

    def __init__(self, matters: Callable[[str], bool]) -> None:
        self._matters = matters
        self._first: dict[Hashable, Experiment] = {}
        self._lock = threading.Lock()

    def first_to_leave(self, files: JobFiles, progress: Hashable, experiment: Experiment) -> Experiment:
        """Return the first experiment that left these files with the same `progress`. It may be this one."""
        contents = sorted((file.name, self._content(file)) for file in files)
        state = hashlib.sha256(repr(contents).encode()).digest()
        with self._lock:
            return self._first.setdefault((state, progress), experiment)

    def _content(self, file: JobFile) -> str:
        if os.path.islink(file.path):
            return os.path.realpath(file.path) if file.is_original else os.readlink(file.path)
        if not os.path.exists(file.path):
            return "removed"
        if file.is_original:
            status = os.stat(file.path)
            return f"the user's, {status.st_size} bytes from {status.st_mtime_ns}"
        return _digest(file.path) if os.path.isfile(file.path) and self._matters(file.name) else ""


def _digest(path: str) -> str:
    """Hash a file without its holes, as a memory-mapped file may have gigabytes of them."""
    digest = hashlib.sha256(b"%d" % os.path.getsize(path))
    with open(path, "rb") as file:
        for start, end in data_ranges(file.fileno()):
            digest.update(b" %d " % start)
            for offset in range(start, end, _CHUNK_BYTES):
                digest.update(os.pread(file.fileno(), min(_CHUNK_BYTES, end - offset), offset))
    return digest.hexdigest()
