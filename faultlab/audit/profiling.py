"""The first runs of an audit, from which it learns what the job does and how it has to be run."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from faultlab.audit import adapting, symptoms
from faultlab.audit.job_runner import JobRunner
from faultlab.audit.probes import Stage
from faultlab.audit.profile import Profile, late
from faultlab.audit.questions import clean
from faultlab.history.model import History, Launch
from faultlab.history.reader import BASELINE_FOLDER
from faultlab.runner.case import drop_workdir, judged
from faultlab.runner.result import Run
from faultlab.scenario import Fault
from faultlab.scenario.placeholders import escape
from faultlab.search.engine import as_finished
from faultlab.training.model import Training
from faultlab.wording import counted, limit, listed


class Profiler:
    def __init__(self, runner: JobRunner, resume_args: str | None) -> None:
        self.profile: Profile | None = None  # None if the job could not be run to its end
        self.obstacle: str | None = None  # why no fault can be tried
        self.is_skipped = False  # the job cannot run on this machine
        self.errors: list[str] = []  # where faultlab itself broke
        self._runner, self._resume_args = runner, resume_args

    def learn(self, jobs: int) -> None:
        run, failed = self._one_that_ends_well(self._with_gpus_if_needed(self._fault_free()))
        run = self._without_earlier_checkpoints(run)
        self.obstacle = self._why_no_profile(run)
        if self.obstacle:
            return
        self.profile = profile = Profile(run, self._resume_args, failed=failed)
        if clean.is_fatal(run):
            self.obstacle = "the job fails with no fault"
        elif not profile.main_loop:
            self.obstacle = _why_no_steps(profile)
        else:
            self._runner.ignored += dict.fromkeys(finding.check for finding in run.findings)
            self._runner.pick_limits(profile)
            self._preempt(profile)
            self._launch_again(profile, profile.runs_at_once(jobs))
            drop_workdir(run)
            if profile.again and profile.again.refusal:  # Its second launch needs what the sandbox refuses.
                self.profile, self.obstacle = None, profile.again.refusal
            elif profile.saved_outside and profile.resumes:
                self.obstacle = (
                    f"one run would resume from another's checkpoint, as {profile.why_no_file_faults()}"
                )

    def _fault_free(self, **keys: object) -> Run:
        return self._runner.run(self._runner.variant(clean.EXPECT, **keys), survey=True)

    def _with_gpus_if_needed(self, run: Run) -> Run:
        if not adapting.are_worth_trying(run) or (_is_too_long(run) and symptoms.first_launch(run).groups):
            return run
        simulated = self._fault_free(gpus="simulated")
        note = adapting.why_needed(run, simulated)
        self._runner.case.discard(run if note else simulated)
        if note:
            self._runner.adopt(note, gpus="simulated")
        return simulated if note else run

    def _one_that_ends_well(self, first: Run) -> tuple[Run, Run | None]:
        """If there is one; and then the run that did not, unless only a warm start made that fail."""
        if not clean.is_fatal(first) or _is_too_long(first) or self._runner.scenario.start_method == "cold":
            return first, None
        if (cold := self._fault_free(start_method="cold")).findings or not cold.history.launches:
            self._runner.case.discard(cold)
            return first, None
        if not clean.is_fatal(warm := self._fault_free()):
            self._runner.case.discard(cold)
            return warm, first
        self._runner.adopt(
            f"all runs start cold, as the job fails when it starts warm ({warm.dir})", start_method="cold"
        )
        return cold, None

    def _without_earlier_checkpoints(self, first: Run) -> Run:
        runner, launches = self._runner, first.history.launches
        if not (
            launches and (runner.scenario.has_private_copy or runner.scenario.confinement)
        ) or _is_too_long(first):
            return first
        job = Training(launches)
        for globs in adapting.guesses(job) if job.succeeded else ():
            excluded = (*runner.scenario.copy_exclude, *map(escape, globs))
            launches = (run := self._fault_free(copy_exclude=excluded)).history.launches
            if launches and adapting.is_borne_out(globs, Training(launches), job):
                note = f"the copies leave out {listed(globs)}, from which the job would resume"
                runner.adopt(note, copy_exclude=excluded)
                runner.case.discard(first)
                return run
            runner.case.discard(run)
        return first

    def _why_no_profile(self, run: Run) -> str | None:
        launches = run.history.launches
        if run.refusal:
            return run.refusal
        if _is_too_long(run):
            steps = counted(Training(launches).steps, "step")
            return (
                f"the job was cut off after {limit(round(run.seconds))} and {steps}: an audit runs it about "
                "a hundred times, so lower its steps to about ten, with a save every few. If it is only slow "
                "to start, raise --time-limit"
            )
        if run.verdict in ("error", "skip") or not (run.findings or _has_met(run)):
            self._note_error(run)
            self.is_skipped = run.verdict == "skip"
            return ". ".join(run.reasons[:1] + run.reasons[1:][-1:]) or "the job made no process group"
        return None

    def _note_error(self, run: Run) -> None:
        self.errors += run.reasons[:1] if run.verdict == "error" else ()

    def _preempt(self, profile: Profile) -> None:
        """Shows whether the job means to save on SIGTERM."""
        if not (profile.handles_sigterm and profile.main_loop):
            return
        step = profile.between_saves(profile.main_loop.highest)
        faults = step.probe("preempt", Stage.SAVES, {}, do="preempt", rank="all").faults
        run = self._runner.run(self._runner.variant(clean.EXPECT, faults=faults), survey=True)
        self._note_error(run)
        for launch in run.history.launches:
            if launch.firings and symptoms.saved_after_fault(launch, Training([launch], profile.job)):
                ends = (process.exit for process in launch.ranks if process.exit)
                profile.exits_after_saving = list(dict.fromkeys(end.signal or end.code or 0 for end in ends))
        self._runner.case.discard(run)

    def _launch_again(self, profile: Profile, jobs: int) -> None:
        """Whether the job resumes shows when it is launched again: after its end, or after a kill."""
        runner = self._runner
        second = {"expect": {"complete_on_success": True, "ignore": runner.ignored}}
        again = runner.variant({}, then=[second])
        if self._resume_args:  # only a relaunch gets them, and only a job that failed is relaunched
            again = runner.variant(profile.resuming(), faults=[Fault(do="kill", rank=0, at="exit")])
        variants = [again]
        assert profile.main_loop
        kill = late(profile.main_loop.highest).probe("resume", Stage.SAVES, profile.resuming(), do="kill")
        if profile.job.saves:
            variants.append(runner.variant(kill.expect, faults=kill.faults))
        for run in list(as_finished([functools.partial(runner.run, one) for one in variants], jobs)):
            self._note_error(run)
            if launches := run.history.launches:
                profile.resumes |= bool(self._resume_args) or Training(launches, profile.job).loads
                if run.scenario.faults == again.faults:
                    profile.again = run
                else:
                    profile.first_resume = kill, run
            drop_workdir(run)
        if profile.again and not profile.saved_outside:
            profile.failed = profile.failed or next(
                filter(clean.is_fatal, _repeats(profile, profile.again)), None
            )


def _repeats(profile: Profile, again: Run) -> Iterator[Run]:
    """The other launches with no fault, each judged as the first was."""
    assert again.dir
    first = profile.run
    if not again.scenario.faults:
        yield judged(first.scenario, History(again.history.launches[:1]), again.dir, first.seed, 0)
    for number, baseline in enumerate(again.history.baselines, 1):
        yield judged(first.scenario, baseline, again.dir / BASELINE_FOLDER.format(number), first.seed, 0)


def _has_met(run: Run) -> bool:
    """One rank that was asked for is enough."""
    sizes = [group.size for launch in run.history.launches for group in launch.groups]
    return bool(sizes) and (max(sizes) > 1 or len(symptoms.first_launch(run).ranks) == 1)


def _is_too_long(run: Run) -> bool:
    return any(map(_was_still_at_work, run.history.launches[:1]))


def _was_still_at_work(launch: Launch) -> bool:
    if not launch.stuck or launch.stuck.early:
        return False
    has_just_called = any(call.t > 0.9 * launch.stuck.t for call in launch.calls[-1:])
    return has_just_called or launch.clock.cut_short or launch.clock.skipped_s < launch.stuck.t / 2


def _why_no_steps(profile: Profile) -> str:
    if read := next((read.path for read in profile.job.reads if not read.call.failure), None):
        return (
            f"the job took no step, and may have resumed at its end from {read}: give it an empty folder for "
            "its checkpoints, such as '${workdir}/out'"
        )
    return "the job reaches no collective and no optimizer step"
