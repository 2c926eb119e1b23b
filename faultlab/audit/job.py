"""Runs the job under audit. Its first runs show what it does, and how it has to be run.

1. One run has no fault. If the job needs GPUs, it gets simulated ones. If it is too slow, it is shortened.
2. If that run fails, it is retried, to tell a broken job from a race and from trouble with warm starts.
3. If the job resumes from one of the user's earlier checkpoints, later copies of its folder leave that out.
4. The time limits of all later runs are derived from the run that is left, which becomes the profile.
5. A second launch after a kill shows whether it resumes. Meanwhile, a baseline is made.

That is all that the first answers need. Two runs are left to be made among the experiments: a second launch
after the job's end, and a run from a cold start, in which each rank has a hash seed of its own.

To save time in later runs, the job is launched again only once from each distinct state of its files.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from faultlab.audit import accepting, adapting, blockers, limits, resuming, shortening, stopping, symptoms
from faultlab.audit.folder_states import FolderStates
from faultlab.audit.pace import is_too_long
from faultlab.audit.profile import FAULT_FREE, Profile
from faultlab.checks.analysis import nccl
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
from faultlab.runner.specs import JobFiles, Until
from faultlab.scenario import Acceptance, Fault, Scenario, protected
from faultlab.scenario.placeholders import escape
from faultlab.search.engine import as_finished
from faultlab.search.experiments import COLD_RUN, Experiment, LaunchPlan, Priority, Symptom
from faultlab.search.job import Job
from faultlab.training.commits import begun_saves
from faultlab.training.model import Training, has_succeeded
from faultlab.training.saves import pattern_of
from faultlab.wording import listed

# After a failure any way out is acceptable, and torch's own abort is not the program's to fix.
_ALWAYS_IGNORED = ("abort", "cleanup")
# The audit asks for these checks whether or not they apply to the job, so they leave nothing untested.
_DO_NOT_APPLY = {reason.code for reason in (RELAUNCH_SKIPPED, NOTHING_TO_RESUME, NO_REPLICAS, NO_WEIGHTS)}
_UNUSED_KEYS = ("faults", "expect", "known_bug", "then", "repeat", "description", "audit")
_MOST_COLD_STARTS_NAMED = 2  # They cost only time.
_WITHOUT_RELAUNCHES = {"stall", "race", "nan"}  # These questions do not depend on whether the job resumes.
_COMPLETE = {"complete_on_success": True}
_LATER_COLD_RUN = replace(COLD_RUN, priority=Priority.EVERY_POINT)
_ON_REAL_TIME = "runs are on real time, so a long wait is judged by its timeout alone: "


class AuditedJob(Job):
    """The program of a scenario, without its faults and expectations.

    The scenario's `time_limit` bounds the first run, in real time. `resume_args` make the job resume. They
    and `saves` replace those of the scenario's `audit` key.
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
        self.as_written, settings = scenario, scenario.audit
        saves = saves or settings.saves
        cluster: dict[str, Any] = {"storage": settings.storage, "scheduler": settings.scheduler}
        scenario = protected(scenario.replace(**{key: value for key, value in cluster.items() if value}))
        if scenario.cwd and "${workdir}" not in scenario.cwd:
            keys["copy_cwd"] = True
        # The question `nodes` puts the job on this storage, unless the job has its own nodes.
        self.storage = scenario.storage if "storage" in scenario.model_fields_set else None
        if not scenario.nodes:
            keys["storage"] = None
        scenario = machine.on_fastest_clock(scenario.replace(**keys))
        super().__init__(Case(scenario, out=out, function=function, scratch=scratch), seed)
        self.out, self._saves, self.time_limit_s = out, saves, scenario.time_limit
        self.learned: Profile | None = None  # This stays None if the job cannot be run to its end.
        # If an experiment leaves the same files as an earlier one, the earlier relaunch stands for both.
        self.relaunched_by: dict[Experiment, Experiment] = {}
        args = resume_args or settings.resume or None
        resumes = scenario.replace(expect={"resumes": {"args": args}}).expect.resumes
        self._resume_args = resumes.args if resumes else ()
        self._states = FolderStates(self._matters_to_a_relaunch)
        self._real_limit = limits.RealLimit(scenario.time_limit)
        self._asks_about_relaunches, self._has_relaunched = True, False
        self._needs_cold_run = self._has_tried_preemption = False
        self._preemption_lock = threading.Lock()
        time_limit_s = limits.FIRST_RUN_S if self.skips_waits else scenario.time_limit
        self.scenario = scenario.replace(
            expect={"ignore": _ALWAYS_IGNORED},
            time_limit=time_limit_s,
            fixed_entropy=True,
            **stopping.keys_of_first_runs(saves),
        )

    def entry_accepting(self, symptom: Symptom) -> Acceptance | None:
        """Return the first entry of the scenario's `audit.accept` that covers a symptom."""
        return next((e for e in self.as_written.audit.accept if accepting.accepts(e, symptom)), None)

    def begin_audit(self, folder: Path, questions: Collection[str]) -> None:
        """Forget the relaunches of earlier audits. The first audit's folder holds the runs of all of them."""
        self._states = FolderStates(self._matters_to_a_relaunch)
        self._asks_about_relaunches = not _WITHOUT_RELAUNCHES.issuperset(questions)
        if not self.runs:
            self.case = self.case.anew(folder)

    def profile(self, jobs: int) -> None:
        self.make_profile()
        profile = self.learned
        is_needed = profile and (self._asks_about_relaunches or profile.saved_outside)
        if profile and is_needed and not (self.blocker or self._has_relaunched):
            self._relaunch(profile, self.runs_at_once(jobs))
        for made in self.profiling_runs.values():
            _trim_if_passed(made)

    @property
    def cold_run_left(self) -> Experiment | None:
        """The run from a cold start, as long as the job needs one and has not had it."""
        is_left = self._needs_cold_run and not self.blocker and COLD_RUN not in self.profiling_runs
        return _LATER_COLD_RUN if is_left else None

    def runs_left(self) -> list[Experiment]:
        """Return the runs of profiling that have been put off. `learn` must be told of each."""
        after_end = self.learned.after_end if self.learned and not self.blocker else None
        return [left for left in (after_end, self.cold_run_left) if left and left not in self.profiling_runs]

    def learn(self, experiment: Experiment, run: Run) -> None:
        """Add one of `runs_left` to the runs of profiling."""
        if experiment.own_hash_seeds:
            self.profiling_runs[COLD_RUN] = run
        elif run.history.launches:
            self.profiling_runs[experiment] = run
            self._note_failure_in_baselines(run)
        if not (experiment.own_hash_seeds and run.findings):
            drop_workdir(run)
        _trim_if_passed(run)

    def make_profile(self) -> None:
        """Take steps 1 to 4, unless an earlier audit has."""
        if self.learned or self.blocker:
            return
        run, intermittent = adapting.first_run(self), None
        if symptoms.is_fatal(run) and not is_too_long(run):
            run, intermittent = self._retry_failed_run(run, self.run_without_faults, symptoms.is_fatal)
        short = run if run.refusal else shortening.shortened(self, run)
        if isinstance(short, Untested):
            self.blocker = short
            return
        run = self._without_earlier_checkpoints(short)
        self.blocker = blockers.why_no_profile(run)
        if self.blocker:
            return
        run = stopping.settled(self, run, self._saves)
        self.profiling_runs[FAULT_FREE] = run
        profile = Profile(
            self.profiling_runs, self._resume_args, intermittent=intermittent, storage=self.storage
        )
        self.learned = profile
        if symptoms.is_fatal(run):
            self.blocker = Untested("fails", "the job fails with no fault")
        elif not profile.main_loop:
            self.blocker = blockers.why_no_steps(profile)
        else:
            self._choose_limits_and_checks(profile)
            drop_workdir(run)
            self.case.offer_as_baseline(run)
            self._needs_cold_run = self._wants_cold_run(self.scenario_for(FAULT_FREE))

    def runs_at_once(self, jobs: int) -> int:
        """Allow only one run at a time if the job saves in a folder that all runs share."""
        if not self.learned:
            return jobs
        if self.learned.saved_outside:
            return 1
        return machine.runs_that_fit(jobs, self.learned.launch.peak_memory)

    def run(self, experiment: Experiment) -> Run:
        """Run an experiment. If an earlier one on the map left the same files, skip the relaunch."""
        if experiment.own_hash_seeds:
            return self._run_with_own_hash_seeds(self.scenario_for(FAULT_FREE))

        def is_new_state(files: JobFiles, launch: Launch) -> bool:
            assert self.learned
            saves = begun_saves(Training([launch], self.learned.training))
            saves_to_lose = sum(save.is_whole for save in saves)
            first = self._states.first_to_leave(files, saves_to_lose, experiment)
            if first is not experiment:
                self.relaunched_by[experiment] = first
            return first is experiment

        scenario = self.scenario_for(experiment)
        if experiment.is_like_profile:
            self.case.share_baselines(scenario, self.scenario_for(replace(experiment, keys={})))
        before_relaunch = is_new_state if experiment.may_share_relaunch else None
        run = self._start(scenario, before_relaunch=before_relaunch, survey=experiment.survey)
        if experiment.control and self.learned and run.history.launches[1:]:
            self._run_control(self.learned, experiment.control, run)
        if run.history.launches and any(fault.do == "preempt" for fault in experiment.faults):
            launch = symptoms.faulty_launch(run)
            if symptoms.cut_off(launch) or symptoms.killed_by_scheduler(launch):
                self._try_preemption()
        return run

    def _run_control(self, profile: Profile, control: Experiment, run: Run) -> None:
        """If a relaunch at another world size has failed, note whether the job can start at that size."""
        size = run.scenario.launches()[-1].ranks
        if not (has_succeeded(run.history.launches[-1]) or size in profile.starts_with):
            fresh = self._start(self.scenario_for(control))
            profile.starts_with[size] = any(map(has_succeeded, fresh.history.launches[1:]))
            self.discard(fresh)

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

    def scenario_for(self, experiment: Experiment) -> Scenario:
        ignored = self.scenario.expect.ignore
        expect = experiment.expect or {}
        asked = {key: value for key, value in expect.items() if symptoms.CHECK_OF.get(key) not in ignored}
        return replace(experiment, expect=asked).applied_to(self.scenario)

    def _real_limit_s(self, scenario: Scenario) -> float | None:
        is_unusually_cold = scenario.start_method != self.scenario.start_method
        # A warm run does not show how long a cold one takes to start. With no fault, none should be endless.
        extra_s = self.time_limit_s if is_unusually_cold and not scenario.faults else 0
        seconds = self._real_limit.seconds(is_unusually_cold=is_unusually_cold) + extra_s
        return seconds if self.skips_waits else None

    def _start(self, scenario: Scenario, seed: int | None = None, **options: Any) -> Run:
        run = super()._start(scenario, seed, **options)
        self._real_limit.learn(run)
        is_usual = (scenario.nodes, scenario.storage) == (self.scenario.nodes, self.scenario.storage)
        if scenario.start_method == self.scenario.start_method and is_usual:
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
        run = judged(self.scenario_for(FAULT_FREE), history, folder, self.seed, 0)
        return run if run.findings else None

    def run_without_faults(self, *, until: Until | None = None, **keys: Any) -> Run:
        scenario = self.scenario_for(FAULT_FREE).replace(**keys)
        return self._start(scenario, survey=True, as_baseline=True, until=until)

    def run_trial(self, experiment: Experiment, **keys: Any) -> Run:
        return self._start(self.scenario_for(experiment).replace(**keys))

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
        """Give later runs their time limits, and turn off the checks that fail even with no fault."""
        if any(map(nccl.is_real, profile.launch.waits)):
            self.adopt(_ON_REAL_TIME + "the job uses a GPU", clock="real")
        limit_s = limits.program_limit_s(profile.launch, skips_waits=self.skips_waits)
        ignored = dict.fromkeys([*_ALWAYS_IGNORED, *(finding.check for finding in profile.run.findings)])
        self.scenario = self.scenario.replace(expect={"ignore": list(ignored)}, time_limit=limit_s)
        self._real_limit = limits.RealLimit.after(profile.run)

    def _try_preemption(self) -> None:
        """If the job saves on SIGTERM, note the exit statuses with which it then means to leave.

        That is needed only to judge a run in which a rank lost its peer, or was killed, after the signal.
        """
        profile = self.learned
        if not (profile and profile.handles_sigterm and profile.main_loop):
            return
        fault = profile.between_saves(profile.main_loop.highest).fault(
            do="preempt", rank="all", **profile.to_ranks
        )
        with self._preemption_lock:
            if self._has_tried_preemption:
                return
            run = self._start(self.scenario_for(Experiment.of(fault, expect=FAULT_FREE.expect)), survey=True)
            self._has_tried_preemption = True
            for launch in run.history.launches:
                training = Training([launch], profile.training)
                if launch.firings and symptoms.saved_after_fault(launch, training):
                    ends = (process.exit for process in launch.ranks if process.exit)
                    profile.exits_after_saving = list(dict.fromkeys(e.signal or e.code or 0 for e in ends))
        self.discard(run)

    def _relaunch(self, profile: Profile, jobs: int) -> None:
        """Find out whether the job resumes. If a kill does not show that, launch it after its end now."""
        if profile.training.saves:
            tasks: list[Callable[[], None]] = [functools.partial(resuming.find_resume, self, profile)]
            if jobs > 1 and self.ports.may_overlap:
                tasks.append(self._make_baselines)
            list(as_finished(tasks, len(tasks)))
            if profile.after_kill in self.profiling_runs:
                self._note_failure_in_baselines(self.profiling_runs[profile.after_kill])
        profile.after_end = after_end = self._after_end(profile)
        self._has_relaunched = True
        if profile.resumes and not profile.saved_outside:
            return
        self.learn(after_end, run := self.run_trial(after_end))
        if run.history.launches:
            profile.resumes |= Training(run.history.launches, profile.training).loads
        if run.refusal:
            self.learned, self.blocker = None, Untested("refusal", run.refusal)
        elif profile.saved_outside and profile.resumes and (reason := profile.why_no_file_faults()):
            message = f"one run would resume from another's checkpoint, as {reason.message}"
            self.blocker = Untested(reason.code, message)

    def _make_baselines(self) -> None:
        self.case.make_baselines(self.scenario_for(Experiment(expect=_COMPLETE)), self.seed)

    def _after_end(self, profile: Profile) -> Experiment:
        """Launch the job again after its end, as a scheduler may. A job that is stopped has no end."""
        if profile.training.is_stopped:  # This run only shows whether the job is repeatable.
            return Experiment(expect=_COMPLETE)
        if profile.resume_args:  # Only a relaunch gets the arguments, and only a failed job is relaunched.
            return Experiment.of(Fault(do="kill", rank=0, at="exit"), expect=profile.resuming())
        return Experiment((LaunchPlan(), LaunchPlan()), _COMPLETE)

    def _note_failure_in_baselines(self, run: Run) -> None:
        profile = self.learned
        if profile and not (profile.intermittent or profile.saved_outside or run.refusal):
            failed = itertools.starmap(self._failed_without_fault, _fault_free_launches(run))
            profile.intermittent = next(filter(None, failed), None)


def _trim_if_passed(run: Run) -> None:
    if not run.findings:
        trim_output(run.scenario, run.history)


def _fault_free_launches(again: Run) -> Iterator[tuple[History, Path]]:
    """Yield the history and the folder of each launch of this run that was like the profile's."""
    assert again.dir
    if not again.scenario.faults:
        yield History(again.history.launches[:1]), again.dir
    for number, baseline in enumerate(again.history.baselines, 1):
        yield baseline, again.dir / BASELINE_FOLDER.format(number)
