"""Runs an existing test in a pytest of its own, in a private copy of the project."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from faultlab.findings import Untested
from faultlab.history.folders import safe_name
from faultlab.protocol.existing_tests import (
    BY_ORDER_VARIABLE,
    FUNCTIONS_VARIABLE,
    HASH_SEEDS_VARIABLE,
    NOTES_FILE,
    REPORTS_FILE,
    REQUEST_FILE,
    TAKE_PORT_VARIABLE,
    TEST_MODULE,
    TEST_VARIABLE,
    Request,
)
from faultlab.protocol.plan import FOLDER_VARIABLE
from faultlab.runner.redaction import mask_data
from faultlab.runner.result import Run
from faultlab.sandbox import links
from faultlab.scenario import Scenario
from faultlab.scenario.masking import secrets_of
from faultlab.scenario.placeholders import escape
from faultlab.search.experiments import Experiment, Rate
from faultlab.search.flakes.memory import Keys
from faultlab.search.flakes.ports import may_be_fixed
from faultlab.search.flakes.runs import USUAL, Conditions, PytestExperiment, PytestRun, Schedule, pytest_run
from faultlab.search.flakes.seeds import Seeds
from faultlab.search.flakes.suite import Ports, Suite
from faultlab.search.job import Job
from faultlab.system.sockets import LOOPBACK
from faultlab.warm.python_command import HASH_SEED_VARIABLE

_TIME_LIMIT_S = 7200.0  # This is the program's time. torch's longest default timeout ends far sooner.
_COLD_LIMIT_S = 180.0  # A run that has to do its imports gets this much more real time.
_LEAST_LIMIT_S, _SLOWNESS = 30.0, 5  # A run that takes this many times as long as the survey is hung.
_TRIES_TO_PASS = 3
_NEEDS_OTHER_WORKERS = (
    "its ranks seem to be xdist's workers, which can be searched only on one machine, with "
    "--dist=each --tx 'N*popen'"
)
# These fields of pytest's reports may hold a secret.
_TEXT_FIELDS = {"text", "message", "collection_error", "longrepr", "sections", "user_properties"}


@dataclass(frozen=True)
class ExistingTest:
    name: str  # This is the name as the user would type it.
    request: Request
    keys: Keys = field(default_factory=Keys)
    rootdir: str = os.sep  # This is pytest's root folder.
    line: int = 1  # The test's function begins here.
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


class PytestJob(Job):
    """One test. It also keeps count of how the test behaves in the runs in which no fault fires.

    If the test cannot be searched, the code of `blocker` is the heading under which the summary lists it.
    """

    def __init__(self, test: ExistingTest, suite: Suite) -> None:
        super().__init__(suite.case_for(scenario_of(test, Mode(), (), suite.scratch.name)), suite.seed)
        self.test, self.suite = test, suite
        self.survey: PytestRun | None = None  # The outcome of this fault-free run is the test's own.
        self.limit_s = _COLD_LIMIT_S  # This bounds the real time of a warm run, without its pauses.
        self.refusals: list[str] = []  # After each of these, a run did not end well.
        self._stored: list[Run] = []  # The folders of these runs still exist.
        self.usual_s = math.inf  # The quickest run has taken this long.
        self._request = test.request
        self._ports: Ports = "unknown"
        self._has_had_ranks = self._numbers_by_order = self._is_measured = False
        self._switch_to(Mode())

    def profile(self, jobs: int) -> None:
        self.limit_s = max(self.limit_s, self.suite.left_s if self.suite.left_s < math.inf else 0)
        self.survey, problem = self._find_mode()
        self.blocker = _why_not_searched(self.survey, problem or self._why_peers_are_missing())
        self.limit_s = max(_LEAST_LIMIT_S, _SLOWNESS * self.survey.seconds)
        self.keep_only(self.failure)

    @property
    def has_varying_id(self) -> bool:
        return self.survey is not None and self.survey.names not in (None, self.test.request.names)

    def run(self, experiment: Experiment) -> PytestRun:
        conditions = experiment.conditions if isinstance(experiment, PytestExperiment) else USUAL
        mode = replace(self.mode, warm=False) if conditions.hash_seeds else self.mode
        run = self._run_in(mode, experiment.faults, conditions)
        if conditions.hash_seeds or conditions.taken_port:
            return run
        self.usual_s = min(self.usual_s, run.seconds)
        self.has_recovered |= self._has_failed and run.is_clean
        self.has_passed |= run.is_clean
        self._has_failed |= run.outcome in ("failed", "unfinished")
        if not (run.launch.firings or conditions.notes_functions):
            self._count_as_fault_free(run)
        return run

    def repeat(self, experiment: Experiment, earlier: Run, *, cold: bool = False) -> PytestRun:
        """Run an experiment again. A cold run is on the real clock too, unless the failure is a long wait."""
        if not cold:
            return self.run(experiment)
        virtual_clock = self.mode.virtual_clock and pytest_run(earlier).has_waited_long
        return self._run_in(replace(self.mode, warm=False, virtual_clock=virtual_clock), experiment.faults)

    def run_fault_free(self) -> PytestRun:
        run = self.run(Experiment())
        self.discard(run)
        return run

    def measure_fault_free(self) -> None:
        """Make enough runs without faults to know how often the test fails by itself."""
        for _ in () if self._is_measured else self.fault_free.further_runs():
            if not self.run_fault_free().has_counted:
                break
        self._is_measured = True

    def run_pytest(
        self,
        mode: Mode,
        schedule: Schedule = (),
        conditions: Conditions = USUAL,
        *,
        survey: bool = True,
        real_limit_s: float | None = None,
    ) -> PytestRun:
        """Make one run, which counts towards nothing. Its folder stays until it is discarded.

        If a run shows that the test has to be run in another way, it is made again in that way.
        """
        while True:
            with self.suite.around_run(self.test.name, self._ports):
                run = self._run_once(mode, schedule, conditions, survey, real_limit_s)
            self._stored.append(run)
            if not self._adapt_to(run, mode):
                return run
            self._delete(run)

    def _run_once(
        self, mode: Mode, schedule: Schedule, conditions: Conditions, survey: bool, real_limit_s: float | None
    ) -> PytestRun:
        asked = {
            TAKE_PORT_VARIABLE: conditions.taken_port,
            FUNCTIONS_VARIABLE: int(conditions.notes_functions),
            BY_ORDER_VARIABLE: int(self._numbers_by_order),
        }
        env = self._request.env | {name: str(value) for name, value in asked.items() if value}
        request = replace(self._request, from_copy=mode.code_from_copy, env=env)
        seeds = conditions.hash_seeds or ((self.suite.hash_seed,) if self.suite.hash_seed else ())
        with tempfile.TemporaryDirectory(dir=self.suite.scratch.name, ignore_cleanup_errors=True) as folder:
            scenario = self.suite.sandbox.apply(scenario_of(self.test, mode, schedule, folder, seeds))
            prepare = partial(_prepare, folder, request)
            run = self._start(scenario, survey=survey, real_limit_s=real_limit_s, before_attempt=prepare)
            processes = [_entries(path) for path in sorted(Path(folder).glob(REPORTS_FILE.format("*")))]
            notes = [note for path in Path(folder).glob(NOTES_FILE) for note in _entries(path)]
        fields = {each.name: getattr(run, each.name) for each in dataclasses.fields(run)}
        masked = mask_data(secrets_of(scenario), list(filter(None, processes)), _TEXT_FIELDS)
        return PytestRun(**fields, processes=masked, notes=notes, conditions=conditions)

    def _adapt_to(self, run: PytestRun, mode: Mode) -> bool:
        """Learn from a run how to run the test, and return whether that run has to be made again."""
        if run.outcome == "not run" and self._request.function and not self._request.has_look_alike:
            self._request = replace(self._request, function=[])  # The function's own name may vary.
            return True
        if not mode.observed or run.outcome == "not run":
            return False
        # A first run may have met the processes of another worker's, even if it got to open no store.
        may_have_met = self._ports == "unknown" and run.outcome in ("failed", "unfinished", "refused")
        self._ports = "fixed" if self._ports == "fixed" or may_have_met or may_be_fixed(run) else "free"
        if may_have_met and self.suite.has_other_workers:
            return True
        has_children = len(run.launch.processes) > 1 or any(each.children for each in run.launch.processes)
        if has_children and not (self._has_had_ranks or self._numbers_by_order or run.launch.ranks):
            self._numbers_by_order = True
            return True
        self._has_had_ranks |= bool(run.launch.ranks)
        return False

    def discard(self, run: Run) -> None:
        if run is not self.failure:
            self._delete(run)

    def keep_only(self, kept: Run | None) -> None:
        for run in list(self._stored):
            if run is not kept:
                self._delete(run)
        with contextlib.suppress(OSError):  # The test's folder stays if it holds another run.
            (self.suite.out / _folder_name(self.test)).rmdir()

    def _delete(self, run: Run) -> None:
        if run in self._stored and run.dir:
            self._stored.remove(run)
            super().discard(run)

    def _switch_to(self, mode: Mode) -> None:
        """Make all later runs in this mode. What the test did in another mode no longer counts."""
        self.mode = mode
        self.fault_free = Rate()
        self.failure: PytestRun | None = None  # This is the first run that failed with no fault.
        self.has_passed = self._has_failed = False
        # Until the test has passed after a failure, it may just be unable to run a second time.
        self.has_recovered = False

    def _run_in(
        self,
        mode: Mode,
        schedule: Schedule = (),
        conditions: Conditions = USUAL,
    ) -> PytestRun:
        extra_s = sum(fault.duration for fault in schedule) + (0 if mode.warm else _COLD_LIMIT_S)
        run = self.run_pytest(mode, schedule, conditions, real_limit_s=self.limit_s + extra_s)
        if run.outcome == "refused" and self.has_passed:
            self.refusals.append(run.exception)
        return run

    def _count_as_fault_free(self, run: PytestRun) -> None:
        if run.is_clean or run.outcome == "failed":
            self.fault_free.add(not run.is_clean)
        if run.outcome == "failed":
            self.failure = self.failure or run

    def _why_peers_are_missing(self) -> str:
        """Return why the test has failed, if pytest's own process has waited for other workers of xdist."""
        survey, request = self.survey, self.test.request
        is_alone = survey and survey.outcome == "failed" and [r.parent for r in survey.launch.ranks] == [None]
        return _NEEDS_OTHER_WORKERS if is_alone and request.worker and not request.workers else ""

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
        if plain.outcome not in ("passed", "skipped"):
            return plain, ""
        for mode in _slower_modes(self.mode) if run.outcome == "failed" else ():
            if mode != self.mode:
                self._switch_to(mode)
            again = self.run(no_faults)
            if again.outcome == plain.outcome:
                return again, ""
        return plain, f"it passes under plain pytest, but not while it is observed: {run.exception}"


def scenario_of(
    test: ExistingTest, mode: Mode, schedule: Schedule, folder: str, seeds: Seeds = ()
) -> Scenario:
    """Return the scenario that runs one test. `folder` holds the request, and receives the reports."""
    env = {TEST_VARIABLE: "1"}
    if seeds:
        env[HASH_SEED_VARIABLE] = str(seeds[0])
    if len(seeds) > 1:
        env[HASH_SEEDS_VARIABLE] = ",".join(map(str, seeds))
    # Without these variables, faultlab's start-up does nothing in a new Python.
    unset = [] if mode.observed else ["env", "-u", FOLDER_VARIABLE, "-u", TEST_VARIABLE]
    launcher = []
    if test.processes:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={test.processes}"]
        launcher += ["--standalone", f"--local-addr={LOOPBACK}"]
    argument = quote(folder, safe="", errors="surrogateescape")  # A private copy might redirect a plain path.
    return Scenario(
        name=_folder_name(test),
        command=[[*unset, escape(sys.executable), *launcher, "-m", TEST_MODULE, argument]],
        cwd=escape(test.request.root),
        copy_cwd=True,
        sandbox=True,
        env=env,
        start_method="warm" if mode.warm else "cold",
        clock="virtual" if mode.virtual_clock else "real",
        time_limit=_TIME_LIMIT_S,
        faults=schedule,
        expect={"complete_on_success": False},  # Its fault-free runs would overwrite the test's reports.
    )


def _folder_name(test: ExistingTest) -> str:
    return safe_name(f"test-{test.request.names[-1]}")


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
    # A group whose other members are not there, as with torch's fake backend, does not make pytest a rank.
    has_ranks = any(rank.parent is not None for rank in survey.launch.ranks)
    if (outcome == "skipped" and not survey.is_clean) or (outcome != "passed" and not has_ranks):
        return Untested("own", "")
    return None if has_ranks else Untested("no ranks", "")


def _prepare(folder: str, request: Request) -> None:
    """Leave only the request in a run's folder. If the run starts over, its earlier reports do not count."""
    for name in os.listdir(folder):
        links.remove(os.path.join(folder, name))
    Path(folder, REQUEST_FILE).write_text(json.dumps(vars(request), default=str))


def _entries(path: Path) -> list[dict[str, Any]]:
    """Read what processes have written. If one was killed, it may have left half a line."""
    return [json.loads(line) for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]
