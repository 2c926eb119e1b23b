"""The job under audit: profiled once, however many audits ask, and then run with each probe's fault."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from faultlab.audit.folder_states import FolderStates
from faultlab.audit.job_runner import CHECK_OF, JobRunner
from faultlab.audit.probes import Probe, Symptom
from faultlab.audit.profile import Profile
from faultlab.audit.profiling import Profiler
from faultlab.checks.divergence import NO_REPLICAS
from faultlab.checks.final_state import NOTHING_TO_RESUME, RELAUNCH_SKIPPED
from faultlab.checks.finite import NO_WEIGHTS
from faultlab.history.model import Launch
from faultlab.runner.case import Case, judged
from faultlab.runner.programs import Function
from faultlab.runner.redaction import trim_output
from faultlab.runner.result import Run
from faultlab.runner.specs import JobFiles
from faultlab.scenario import Scenario, protected
from faultlab.training.model import Training
from faultlab.training.saves import pattern_of

# The audit asks these checks of every job, whether or not they apply to it.
_HARMLESS_DOUBTS = (RELAUNCH_SKIPPED, NOTHING_TO_RESUME, NO_REPLICAS, NO_WEIGHTS)


class Subject:
    """Any thread may run a probe."""

    def __init__(
        self,
        scenario: Scenario,
        *,
        out: Path,
        seed: int,
        function: Function | None = None,
        resume_args: str | None = None,
        scratch: Sequence[Path] = (),
    ) -> None:
        self.out, self.seed = out, seed
        self.runner = JobRunner(protected(scenario), out=out, seed=seed, function=function, scratch=scratch)
        self.profiler = Profiler(self.runner, resume_args)
        self._states = FolderStates(
            lambda path: not self.learned or pattern_of(path) not in self.learned.logs
        )

    @property
    def learned(self) -> Profile | None:
        return self.profiler.profile

    @property
    def obstacle(self) -> str | None:
        return self.profiler.obstacle

    def notes(self) -> list[str]:
        left_out = self.learned.left_out if self.learned else ""
        own = [f"not compared, as it differs between runs with no fault: {left_out}"] if left_out else []
        return self.runner.notes() + own

    def warnings(self) -> list[str]:
        return self.runner.case.warnings()

    def profile(self, folder: Path, jobs: int) -> Profile | None:
        """None if the job could not be run to its end. The runs are stored in `folder`."""
        if self.learned is None and self.obstacle is None:
            self.runner.case = self.runner.case.anew(folder)
            self.profiler.learn(jobs)
            self._trim_profiling_runs()
        return self.learned

    def _trim_profiling_runs(self) -> None:
        if profile := self.learned:
            for run in (profile.run, profile.again, profile.first_resume and profile.first_resume[1]):
                if run and not run.findings:
                    trim_output(run.scenario, run.history)

    def run_probe(self, probe: Probe) -> tuple[Run, Probe | None]:
        """With the probe whose relaunch stands for this one's, if there was none."""
        profile, first = self.learned, [probe]
        assert profile

        def is_new_state(files: JobFiles, launch: Launch) -> bool:
            to_lose = Training([launch], profile.job).steps // profile.save_interval
            first[0] = self._states.first_to_leave(files, to_lose, probe)
            return first[0] is probe

        variant = self.runner.variant(probe.expect, faults=probe.faults)
        run = self.runner.run(variant, before_relaunch=is_new_state)
        return run, None if first[0] is probe else first[0]


def why_unproved(run: Run) -> str | None:
    harmless = {one.code for one in _HARMLESS_DOUBTS}
    skipped = {one.message for one in run.judgement.untested if one.code in harmless}
    return next((why for why in run.reasons if why not in skipped), None)


def judged_as_sound(run: Run, case: Case) -> Run:
    """So that its page does not fault it for failing loudly, or for a relaunch that was not needed."""
    if run.verdict not in ("fail", "invalid") or why_unproved(run):
        return run
    ignored = list(dict.fromkeys([*run.scenario.expect.ignore, *(one.check for one in run.findings)]))
    dropped = [*ignored, *(("divergence", "finite") if run.reasons else ())]
    dropped += ["resume"] if len(run.history.launches) == 1 else []
    expect = {
        key: one for key, one in run.scenario.expect.given_keys().items() if CHECK_OF.get(key) not in dropped
    }
    assert run.dir
    return judged(
        run.scenario.replace(expect=expect | {"ignore": ignored}), run.history, run.dir, run.seed, 0
    )


def reproducer(run: Run, symptom: Symptom) -> Scenario:
    """It expects only what the symptom is about, so that it passes once that is fixed."""
    checks = {finding.check for finding in symptom.findings}
    is_optional = bool(run.scenario.faults or checks)
    needless = [key for key, check in CHECK_OF.items() if check not in checks and is_optional]
    expect = {key: value for key, value in run.scenario.expect.given_keys().items() if key not in needless}
    is_harmed = any(not fault.effect.harmless for fault in run.scenario.faults)
    if is_harmed and "outcome" not in checks and "ranks" not in symptom.expect:
        expect["ignore"] = list(dict.fromkeys([*run.scenario.expect.ignore, "outcome"]))
    return run.scenario.replace(expect=expect | dict(symptom.expect), seed=run.seed)._without("tags")
