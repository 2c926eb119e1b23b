"""Runs an existing test in a pytest of its own, in a private copy of the project."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from faultlab.findings import Untested
from faultlab.history.folders import safe_name
from faultlab.protocol.existing_tests import REPORTS_FILE, REQUEST_FILE, TEST_VARIABLE, Request
from faultlab.protocol.plan import FOLDER_VARIABLE
from faultlab.runner.case import Case
from faultlab.runner.redaction import mask_data
from faultlab.runner.result import Run
from faultlab.sandbox import links
from faultlab.scenario import SandboxFlags, Scenario
from faultlab.scenario.masking import secrets_of
from faultlab.scenario.placeholders import escape
from faultlab.search import hash_seeds
from faultlab.search.experiments import Experiment, Rate
from faultlab.search.flakes.runs import PytestRun, Schedule
from faultlab.search.job import Job
from faultlab.system.sockets import LOOPBACK

_MODULE = "faultlab.rank.one_test"
_TIME_LIMIT_S = 7200.0  # This is the program's time. torch's longest default timeout ends far sooner.
_COLD_LIMIT_S = 180.0  # A run that has to do its imports gets this much more real time.
_LEAST_LIMIT_S, _SLOWNESS = 30.0, 5  # A run that takes this many times as long as the survey is hung.
_TRIES_TO_PASS = 3
_PASSES_AS_FORKS = (
    "it passed when its ranks were forks, which share one hash seed: look for a loop over a set of strings"
)
# These fields of pytest's reports may hold a secret.
_TEXT_FIELDS = {"text", "message", "collection_error", "longrepr", "sections", "user_properties"}


@dataclass(frozen=True)
class ExistingTest:
    name: str  # This is the name as the user would type it.
    request: Request
    processes: int | None = None  # If each rank is a pytest, torchrun starts this many.


@dataclass(frozen=True)
class Mode:
    """The ways in which a run differs from one under plain pytest."""

    warm: bool = True
    virtual_clock: bool = True
    code_from_copy: bool = False  # The test's code comes from the private copy, as its working folder does.
    observed: bool = True


# This is as near to plain pytest as the sandbox allows. There, the code and the working folder are one tree.
_PLAIN = Mode(warm=False, virtual_clock=False, code_from_copy=True, observed=False)


class Suite:
    """What the tests of one pytest session share: one case, and so the warm parents and their imports."""

    def __init__(self, out: Path, seed: int, sandbox: SandboxFlags | None = None) -> None:
        self.out, self.seed, self.sandbox = out, seed, sandbox or SandboxFlags()
        self.runs = 0
        # This holds a folder for each run, with the request, the reports and pytest's temporary files.
        self.scratch = tempfile.TemporaryDirectory(prefix="pytest-", ignore_cleanup_errors=True)
        self._case: Case | None = None

    def case_for(self, test: ExistingTest) -> Case:
        if not self._case:
            scenario = self.sandbox.apply(scenario_of(test, Mode(), (), self.scratch.name))
            self._case = Case(scenario, out=self.out, scratch=[Path(self.scratch.name)])
        return self._case

    def notes(self) -> list[str]:
        return self._case.notes() if self._case else []

    def warnings(self) -> list[str]:
        return self._case.warnings() if self._case else []

    def close(self) -> None:
        self.scratch.cleanup()


class PytestJob(Job):
    """One test. It also keeps count of how the test behaves in the runs in which no fault fires.

    If the test cannot be searched, the code of `blocker` is the heading under which the summary lists it.
    """

    def __init__(self, test: ExistingTest, suite: Suite) -> None:
        super().__init__(suite.case_for(test), suite.seed)
        self.test, self.suite = test, suite
        self.survey: PytestRun | None = None  # The outcome of this fault-free run is the test's own.
        self.limit_s = _COLD_LIMIT_S  # This bounds the real time of a warm run, without its pauses.
        self.refusals: list[str] = []  # After each of these, a run did not end well.
        self._stored: list[Run] = []  # The folders of these runs still exist.
        self._has_run_cold = False
        self._switch_to(Mode())

    def profile(self, jobs: int) -> None:
        self.survey, problem = self._find_mode()
        self.blocker = _why_not_searched(self.survey, problem)
        self.limit_s = max(_LEAST_LIMIT_S, _SLOWNESS * self.survey.seconds)
        self.keep_only(self.failure)

    @property
    def rests_on_forks(self) -> bool:
        """Whether the ranks of all runs so far had one hash seed, which they do not under plain pytest."""
        return self.mode.warm and not (self._has_run_cold or hash_seeds.is_fixed(self.scenario))

    def run(self, experiment: Experiment) -> PytestRun:
        if experiment.own_hash_seeds:
            return self._run_in_new_interpreters()
        run = self._run_in(self.mode, experiment.faults)
        self.has_recovered |= self._has_failed and run.outcome == "passed"
        self.has_passed |= run.outcome == "passed"
        self._has_failed |= run.outcome in ("failed", "unfinished")
        if not run.launch.firings:
            self._count_as_fault_free(run)
        return run

    def repeat(self, experiment: Experiment, earlier: Run, *, cold: bool = False) -> PytestRun:
        """Run an experiment again. A cold run is on the real clock too, unless the failure is a long wait."""
        if not cold:
            return self.run(experiment)
        assert isinstance(earlier, PytestRun)
        virtual_clock = self.mode.virtual_clock and earlier.has_waited_long
        return self._run_in(replace(self.mode, warm=False, virtual_clock=virtual_clock), experiment.faults)

    def measure_fault_free(self) -> None:
        """Make enough runs without faults to know how often the test fails by itself."""
        for _ in self.fault_free.further_runs():
            run = self.run(Experiment())
            self.discard(run)
            if run.outcome not in ("passed", "failed"):
                return

    def run_pytest(
        self, mode: Mode, schedule: Schedule = (), *, survey: bool = True, real_limit_s: float | None = None
    ) -> PytestRun:
        """Make one run, which counts towards nothing. Its folder stays until it is discarded."""
        request = replace(self.test.request, from_copy=mode.code_from_copy)
        with tempfile.TemporaryDirectory(dir=self.suite.scratch.name, ignore_cleanup_errors=True) as folder:
            scenario = self.suite.sandbox.apply(scenario_of(self.test, mode, schedule, folder))
            prepare = partial(_prepare, folder, request)
            run = self._start(scenario, survey=survey, real_limit_s=real_limit_s, before_attempt=prepare)
            processes = [_entries(path) for path in sorted(Path(folder).glob(REPORTS_FILE.format("*")))]
        self.suite.runs += 1
        fields = {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
        masked = mask_data(secrets_of(scenario), list(filter(None, processes)), _TEXT_FIELDS)
        self._stored.append(result := PytestRun(**fields, processes=masked))
        return result

    def discard(self, run: Run) -> None:
        if run is not self.failure:
            self._delete(run)

    def keep_only(self, kept: Run | None) -> None:
        for run in list(self._stored):
            if run is not kept:
                self._delete(run)

    def _delete(self, run: Run) -> None:
        if run in self._stored and run.dir:
            self._stored.remove(run)
            super().discard(run)
            with contextlib.suppress(OSError):  # The test's folder stays if it holds another run.
                run.dir.parent.rmdir()

    def _switch_to(self, mode: Mode) -> None:
        """Make all later runs in this mode. What the test did in another mode no longer counts."""
        self.mode = mode
        self.fault_free = Rate()
        self.failure: PytestRun | None = None  # This is the first run that failed with no fault.
        self.has_passed = self._has_failed = False
        # Until the test has passed after a failure, it may just be unable to run a second time.
        self.has_recovered = False

    def _run_in(self, mode: Mode, schedule: Schedule = ()) -> PytestRun:
        limit_s = (
            self.limit_s + sum(fault.duration for fault in schedule) + (0 if mode.warm else _COLD_LIMIT_S)
        )
        run = self.run_pytest(mode, schedule, real_limit_s=limit_s)
        if run.outcome == "refused" and self.has_passed:
            self.refusals.append(run.exception)
        return run

    def _run_in_new_interpreters(self) -> PytestRun:
        """Make the cold run. If it fails, the warm runs have proved nothing, and all later runs are cold."""
        mode = replace(self.mode, warm=False)
        run = self._run_in(mode)
        self._has_run_cold = run.outcome in ("passed", "failed", "skipped")
        if run.outcome == "failed":
            self.why_only_cold = _PASSES_AS_FORKS
            self._switch_to(mode)
            self._has_failed = True
            self._count_as_fault_free(run)
        return run

    def _count_as_fault_free(self, run: PytestRun) -> None:
        if run.outcome in ("passed", "failed"):
            self.fault_free.add(run.outcome == "failed")
        if run.outcome == "failed":
            self.failure = self.failure or run

    def _find_mode(self) -> tuple[PytestRun, str]:
        """Switch to the quickest mode in which the test behaves as it does under plain pytest.

        Return the run whose outcome is the test's own and, if it fails only under faultlab, the reason.
        """
        no_faults = Experiment()
        run = self.run(no_faults)
        if run.outcome == "refused":  # The test may write beside its own file.
            self._switch_to(replace(self.mode, code_from_copy=True))
            refused, run = run, self.run(no_faults)
            if run.outcome == "not run" and run.verdict != "error":
                return refused, ""
        while run.outcome == "failed" and run.launch.ranks and self.fault_free.runs < _TRIES_TO_PASS:
            run = self.run(no_faults)
        if run.outcome not in ("failed", "not run") or run.verdict == "error":
            return run, ""
        # It may object to a fork, to the virtual clock, to being observed, or to working apart from its code.
        plain_mode = replace(_PLAIN, virtual_clock=run.has_waited_long)
        plain = self._run_in(plain_mode)
        if plain.outcome == "not run" and run.outcome == "failed":  # It cannot be collected from the copy.
            plain = self._run_in(replace(plain_mode, code_from_copy=False))
        if plain.outcome == "failed":
            self._count_as_fault_free(plain)
            return (run, "") if run.outcome == "failed" else (plain, run.exception)
        if plain.outcome != "passed":
            return plain, ""
        for mode in _slower_modes(self.mode) if run.outcome == "failed" else ():
            if mode != self.mode:
                self._switch_to(mode)
            again = self.run(no_faults)
            if again.outcome == "passed":
                return again, ""
        return plain, f"it passes under plain pytest, but not while it is observed: {run.exception}"


def scenario_of(test: ExistingTest, mode: Mode, schedule: Schedule, folder: str) -> Scenario:
    """Return the scenario that runs one test. `folder` holds the request, and receives the reports."""
    # Without these variables, faultlab's start-up does nothing in a new Python.
    unset = [] if mode.observed else ["env", "-u", FOLDER_VARIABLE, "-u", TEST_VARIABLE]
    launcher = []
    if test.processes:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={test.processes}"]
        launcher += ["--standalone", f"--local-addr={LOOPBACK}"]
    argument = quote(folder, safe="", errors="surrogateescape")  # A private copy might redirect a plain path.
    return Scenario(
        name=safe_name(f"test-{test.request.names[-1]}"),
        command=[[*unset, escape(sys.executable), *launcher, "-m", _MODULE, argument]],
        cwd=escape(test.request.root),
        copy_cwd=True,
        sandbox=True,
        env={TEST_VARIABLE: "1"},
        start_method="warm" if mode.warm else "cold",
        clock="virtual" if mode.virtual_clock else "real",
        time_limit=_TIME_LIMIT_S,
        faults=schedule,
        expect={"complete_on_success": False},  # Its fault-free runs would overwrite the test's reports.
    )


def _slower_modes(mode: Mode) -> list[Mode]:
    """List the modes to try. The first is the same one again, as the test may only have been unlucky."""
    real = replace(mode, virtual_clock=False)
    return list(dict.fromkeys([mode, real, replace(mode, code_from_copy=True), replace(real, warm=False)]))


def _why_not_searched(survey: PytestRun, problem: str) -> Untested | None:
    outcome = survey.outcome
    reason = problem or (survey.exception if outcome in ("not run", "unfinished", "refused") else "")
    if survey.verdict == "error":
        return Untested("broken", reason)
    if outcome == "refused":
        return Untested("refused", reason)
    if problem or outcome == "not run":
        return Untested("not searched", reason)
    if outcome == "unfinished":
        return Untested("no time", reason)
    if outcome == "skipped" or (outcome == "failed" and not survey.launch.ranks):
        return Untested("own", "")
    return None if survey.launch.ranks else Untested("no ranks", "")


def _prepare(folder: str, request: Request) -> None:
    """Leave only the request in a run's folder. If the run starts over, its earlier reports do not count."""
    for name in os.listdir(folder):
        links.remove(os.path.join(folder, name))
    Path(folder, REQUEST_FILE).write_text(json.dumps(vars(request), default=str))


def _entries(path: Path) -> list[dict[str, Any]]:
    """Read what one pytest has written. If it was killed, it may have left half a line."""
    return [json.loads(line) for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]
