"""Makes one run of a scenario, from its first launch to its verdict.

1. The run gets a folder, ports and a process tree, and perhaps a sandbox and a private copy.
2. The harness starts each launch in turn, and records it. `resumes` adds a relaunch of an unfinished job.
3. The fault-free baselines are added, if an expectation compares the run with them, or if a job that
   trains or saves has reported success after a harmful fault.
4. The checks judge the history, and the result is stored, with its secrets masked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import secrets
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from faultlab.checks import judge, needs_fault_free_runs, needs_relaunch
from faultlab.findings import Judgement
from faultlab.harness.errors import HarnessError, Interrupted, StartOver
from faultlab.harness.journal import Journal
from faultlab.harness.launch import launch
from faultlab.harness.processes import process_tree
from faultlab.harness.spec import Ports
from faultlab.history import folders, reader
from faultlab.history.model import History, Launch
from faultlab.history.origins import Origins
from faultlab.runner import machine
from faultlab.runner.baselines import Baselines, program_of, without_faults
from faultlab.runner.checkpoints import needs_checkpoint, with_checkpoint
from faultlab.runner.hosts import Hosts
from faultlab.runner.other_launchers import with_launcher_hint
from faultlab.runner.programs import Function, self_contained
from faultlab.runner.redaction import RESULT_BYTES, mask_run, trim_output
from faultlab.runner.result import Run, Verdict
from faultlab.runner.specs import WORK_FOLDER, JobFiles, Shared, Until, names_weights, needs_state, spec_of
from faultlab.sandbox import links
from faultlab.sandbox.harness.runs import CaseSandbox, RunSandbox
from faultlab.sandbox.paths import TEMPORARY_FOLDER
from faultlab.scenario import Problem, Scenario, ScenarioError, protected
from faultlab.scenario.masking import dump_masked, secrets_of, variables_of
from faultlab.scenario.placeholders import literal, unset_variable
from faultlab.training.model import has_succeeded

BeforeRelaunch = Callable[[JobFiles, Launch], object]
JudgedBy = Callable[[Scenario, History], Scenario]

_LEAST_FREE_BYTES = 1 << 16  # With less free space, the program may have failed on a full disk.
# A signal that interrupts a call while it waits for the sandbox fails that call, which is not the job's bug.
_MOST_DISTURBED_ATTEMPTS = 2


class _Options(NamedTuple):
    """The options of one run, which `Case.run` describes."""

    survey: bool = False
    real_limit_s: float | None = None
    before_relaunch: BeforeRelaunch | None = None
    before_attempt: Callable[[], object] | None = None
    judged_by: JudgedBy | None = None
    as_baseline: bool = False
    until: Until | None = None


def choose_seed(*given: int | None) -> int:
    """Return the first seed that is not None, or else draw one."""
    return next((seed for seed in given if seed is not None), secrets.randbelow(1 << 31))


class Case:
    """One scenario that is run any number of times, with the baselines that its runs share.

    Any thread may call `run`. The runs are stored below `out`.
    `scratch` names further folders that count as the runs' own, such as pytest's base temporary folder.
    """

    def __init__(
        self,
        scenario: Scenario,
        *,
        out: Path,
        function: Function | None = None,
        sandbox: CaseSandbox | None = None,
        scratch: Sequence[Path] = (),
    ) -> None:
        if not (scenario.run or scenario.command or function):
            message = f"{scenario.name} has neither `run` nor `command`; add one, or apply it to marked tests"
            raise ScenarioError([Problem(message, scenario.source)])
        if function and function.address and not (scenario.run or scenario.command):
            with contextlib.suppress(ScenarioError):  # The stored scenario can then replay the function.
                scenario = scenario.replace(run=[function.address])
        self.scenario, self.out, self.function = self_contained(scenario), out, function
        is_guarded = scenario.confinement or scenario.has_private_copy
        self._sandbox = sandbox or (CaseSandbox(self.scenario, out, scratch) if is_guarded else None)
        self.is_single = False  # This is set if the case is run only once.
        self.keeps_interrupted_runs = True  # After Ctrl-C, the user may want to see how far a run had come.
        self._baselines = Baselines()
        self._discarded: set[Path] = set()

    def anew(self, out: Path) -> Case:
        """Return the same case with its own baselines. Both copy the same snapshot of the user's folder."""
        return Case(self.scenario, out=out, function=self.function, sandbox=self._sandbox)

    def notes(self) -> list[str]:
        """Return what a report should say about where the runs so far have worked."""
        return self._sandbox.copies.notes() if self._sandbox else []

    def warnings(self) -> list[str]:
        """Return what the sandbox has refused in the runs so far. A report must show all of it."""
        return self._sandbox.refusals.warnings() if self._sandbox else []

    def run(
        self,
        seed: int | None = None,
        *,
        variant: Scenario | None = None,
        survey: bool = False,
        real_limit_s: float | None = None,
        before_relaunch: BeforeRelaunch | None = None,
        before_attempt: Callable[[], object] | None = None,
        judged_by: JudgedBy | None = None,
        as_baseline: bool = False,
        until: Until | None = None,
    ) -> Run:
        """Run the scenario, or a variant of it with other faults. `survey` records every file operation.

        With `real_limit_s`, a launch is given up after that much real time, and the run is invalid.
        `until` can give it up sooner, from what has been recorded so far.
        `before_relaunch` gets the job's files and the unfinished launch. Unless it returns true, the
        relaunch that `resumes` asks for is skipped. A run may have to start over, and `before_attempt` is
        called before each start. `judged_by` gets the scenario and the history, and returns the scenario
        whose expectations are to judge the run. `as_baseline` records all that `offer_as_baseline` needs.

        This raises only if it is interrupted. If faultlab breaks, the run has the verdict "error".
        """
        scenario = variant or self.scenario
        seed = choose_seed(seed, scenario.seed)
        started_s, folder = time.monotonic(), None
        try:
            if problem := machine.unsupported():
                raise HarnessError(problem)
            if reason := machine.reason_to_skip(scenario):
                return _unjudged(scenario, "skip", reason, seed, None, started_s)
            folder = folders.new_run_folder(self.out, scenario.name)
            options = _Options(
                survey, real_limit_s, before_relaunch, before_attempt, judged_by, as_baseline, until
            )
            run = self._judged_run(scenario, folder, seed, options, started_s)
            if run.refusal and self._sandbox and not self._sandbox.refusals.has_seen_no_fault:
                # Only a run with no fault can show whether the job lives with that refusal.
                self._judged_run(without_faults(scenario), _emptied(folder), seed, options, started_s)
                run = self._judged_run(scenario, _emptied(folder), seed, options, started_s)
            return store_result(run)
        except Interrupted:
            if folder and not self.keeps_interrupted_runs:
                self._discard(folder)
            raise
        except Exception as error:
            run = _unjudged(scenario, "error", _explained(error, self.out), seed, folder, started_s)
            with contextlib.suppress(OSError):
                store_result(run)
            return run

    def offer_as_baseline(self, run: Run) -> None:
        """Let a fault-free run of one launch stand for the second baseline. Its folder must be kept."""
        if run.dir:
            self._baselines.offer(run.scenario, run.dir)

    def share_baselines(self, variant: Scenario, scenario: Scenario) -> None:
        """Compare a variant's runs with the baselines of a scenario that is known to end in the same way."""
        self._baselines.share(variant, scenario)

    def make_baselines(self, scenario: Scenario, seed: int) -> None:
        """Make the baselines that a variant asks for, so that its runs need not wait for them.

        If that goes wrong, the first such run makes them again, and reports the error.
        """
        with contextlib.suppress(Exception):
            folder = folders.new_run_folder(self.out, scenario.name)
            try:
                self._add_baselines(scenario, folder, seed)
            finally:
                self._discard(folder)

    def discard(self, run: Run) -> None:
        """Delete a run's folder. If it holds the baselines, that is put off until another run does."""
        drop_workdir(run)
        if run.dir:
            self._discard(run.dir)

    def _discard(self, folder: Path) -> None:
        with self._baselines.lock:
            self._discarded.add(folder)
            self._delete(self._discarded - self._baselines.holders())

    def finish(self) -> None:
        """Delete what `discard` has put off. Call this when no run is going on."""
        self._delete(set(self._discarded))

    def _delete(self, folders: set[Path]) -> None:
        self._discarded -= folders
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _judged_run(
        self, scenario: Scenario, folder: Path, seed: int, options: _Options, started_s: float
    ) -> Run:
        self._record(scenario, folder, seed, options)
        self._add_baselines(scenario, folder, seed)
        history = reader.read(folder)
        chosen = options.judged_by(scenario, history) if options.judged_by else scenario
        if chosen != scenario:
            store_scenario(chosen, folder, seed)
        self._baselines.learn_from(scenario, history)
        if self._add_unasked_baselines(chosen, history, folder, seed):
            history = reader.read(folder)
        run = judged(chosen, history, folder, seed, time.monotonic() - started_s)
        if not self._sandbox:
            return run
        sentence = self._sandbox.explain_refusals(run.scenario, run.history, run.verdict)
        return run._refused(sentence) if sentence else run

    def _record(self, scenario: Scenario, folder: Path, seed: int, options: _Options) -> None:
        """Record all launches. Start over if the sandbox had to be widened, or has disturbed the run."""
        disturbed = 0
        while True:
            if options.before_attempt:
                options.before_attempt()
            with contextlib.suppress(StartOver), recording(scenario, folder, seed):
                sandbox = self._attempt(scenario, folder, seed, options)
                is_too_narrow = sandbox and sandbox.guard and sandbox.guard.must_start_over
                is_disturbed = sandbox and sandbox.has_lost_a_call and disturbed < _MOST_DISTURBED_ATTEMPTS
                if not (is_too_narrow or is_disturbed):
                    return
                disturbed += not is_too_narrow
            _emptied(folder)

    def _attempt(self, scenario: Scenario, folder: Path, seed: int, options: _Options) -> RunSandbox | None:
        with contextlib.ExitStack() as stack:
            journal = stack.enter_context(contextlib.closing(Journal(folder)))
            ports = stack.enter_context(contextlib.closing(Ports()))
            kind = scenario.clock, bool(scenario.command), bool(self._sandbox)
            tree = stack.enter_context(process_tree.borrowed(kind))
            tree.set_clock(virtual=scenario.clock == "virtual" and not machine.no_virtual_clock())
            sandbox = None
            if self._sandbox:
                sandbox = stack.enter_context(self._sandbox.around_run(scenario, folder / WORK_FOLDER, tree))
            _origins(scenario, sandbox).store(folder)
            hosts = Hosts(folder / WORK_FOLDER, os.path.join(tree.folder, TEMPORARY_FOLDER), sandbox)
            stack.callback(hosts.close)
            expects = [each.expect for each in scenario.launches()]
            shared = Shared(
                folder=folder,
                seed=seed,
                ports=ports,
                function=self.function,
                survey=options.survey,
                weights=names_weights(scenario),
                state=needs_state(scenario),
                hosts=hosts,
                gpus=self.scenario.ranks,
                wholes=any(expect.resumes and expect.resumes.ranks for expect in expects),
                variables=options.as_baseline or any(expect.compares_final_state for expect in expects),
                sandbox=sandbox,
                is_single=self.is_single,
                real_limit_s=options.real_limit_s,
                until=options.until,
            )
            shared.workdir.mkdir(exist_ok=True)
            for number, launch_scenario in enumerate(scenario.launches(), 1):
                is_relaunch = number > 1 + len(scenario.then)
                if is_relaunch and not self._is_to_be_relaunched(scenario, shared, options.before_relaunch):
                    break
                if needs_checkpoint(launch_scenario):
                    if any(each.faults for each in scenario.launches()):  # They show when a save is whole.
                        self._add_baselines(scenario, folder, seed)
                    launch_scenario = with_checkpoint(launch_scenario, scenario, shared)
                launch(spec_of(launch_scenario, number, shared, f"{tree.folder}/function"), tree, journal)
            if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
                raise OSError(errno.ENOSPC, "No space left on device")
        return sandbox

    def _is_to_be_relaunched(
        self, scenario: Scenario, shared: Shared, before_relaunch: BeforeRelaunch | None
    ) -> bool:
        history = reader.read(shared.folder)
        if has_succeeded(history.launches[-1]):  # Only its final state can tell whether it is done.
            self._add_baselines(scenario, shared.folder, shared.seed)
            history = reader.read(shared.folder)
        if not needs_relaunch(scenario, history):
            return False
        if shared.sandbox:
            shared.sandbox.catch_up()
        return before_relaunch is None or bool(before_relaunch(shared.job_files(), history.launches[-1]))

    def _add_baselines(self, scenario: Scenario, folder: Path, seed: int) -> None:
        self._baselines.add_asked(
            scenario, folder, lambda fault_free, path: self._record(fault_free, path, seed, _Options())
        )

    def _add_unasked_baselines(self, scenario: Scenario, history: History, folder: Path, seed: int) -> bool:
        """Add the baselines that `completion` needs by default, and return whether it does need them.

        Nobody has asked for these runs, and they get further than the run with the fault did. So they are
        confined to their own folders, unless the case has run the program without faults anyway.
        """
        has_work = self._baselines.has_work.get(program_of(scenario))
        if has_work is False or not needs_fault_free_runs(scenario, history, trains_or_saves=bool(has_work)):
            return False

        def record(fault_free: Scenario, path: Path) -> None:
            case = self
            if not has_work:
                fault_free = protected(fault_free.replace(sandbox=True))
                case = Case(fault_free, out=self.out, function=self.function)
                case.is_single = self.is_single
            case._record(fault_free, path, seed, _Options())

        try:
            self._baselines.add_unasked(scenario, folder, record)
        except HarnessError:  # This machine has no sandbox. The check says that it had no fault-free run.
            for path in folder.glob(reader.BASELINE_FOLDER.format("*")):
                links.remove(str(path))
        return True


def _origins(scenario: Scenario, sandbox: RunSandbox | None) -> Origins:
    """Say where a run that is about to start gets its code from. A copy is as old as its snapshot."""
    copies = sandbox.copy.copies if sandbox else None
    read_ns = copies.taken_ns if copies and copies.snapshot else time.time_ns()
    folder = literal(scenario.cwd or "") or os.getcwd()
    return Origins.of(folder, read_ns, sandbox.originals() if sandbox else {})


def judged(scenario: Scenario, history: History, folder: Path, seed: int, seconds: float) -> Run:
    judgement = with_launcher_hint(scenario, history, judge(scenario, history))
    verdict: Verdict = "skip" if judgement.needs_real_gpus else judgement.verdict
    return Run(scenario, verdict, judgement.reasons, seconds, seed, folder, history, judgement)


def drop_workdir(run: Run) -> None:
    """Delete the files that the program wrote, which may be whole checkpoints. The history stays."""
    if run.dir:
        shutil.rmtree(run.dir / WORK_FOLDER, ignore_errors=True)


def _emptied(folder: Path) -> Path:
    for entry in os.listdir(folder):
        links.remove(os.path.join(folder, entry))
    return folder


def _unjudged(
    scenario: Scenario, verdict: Verdict, reason: str, seed: int, folder: Path | None, started_s: float
) -> Run:
    seconds = time.monotonic() - started_s
    return Run(scenario, verdict, (reason,), seconds, seed, folder, History([]), Judgement("invalid"))


def _explained(error: Exception, out: Path) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"the disk is full, so the run is not whole; free some space for {out} and the temporary folder"
        )
    if isinstance(error, HarnessError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return "".join(traceback.format_exception(error))


@contextlib.contextmanager
def recording(scenario: Scenario, folder: Path, seed: int) -> Iterator[None]:
    """Surround the launches of one run. When the block ends, all processes of the run are gone.

    However it ends, the secrets in the run's files are masked.
    """
    store_scenario(scenario, folder, seed)
    if unset := [name for name in variables_of(scenario) if name not in os.environ]:
        raise HarnessError(unset_variable(unset[0]))
    try:
        yield
    finally:
        mask_run(scenario, folder)


def store_scenario(scenario: Scenario, folder: Path, seed: int) -> None:
    (folder / folders.SCENARIO_FILE).write_text(dump_masked(scenario.replace(seed=seed, repeat=1)), "utf-8")


def stored_refusal(folder: Path) -> str | None:
    """Return the `refusal` of a stored run. It depended on other runs, so the history cannot tell it."""
    try:
        refusal = json.loads((folder / folders.RESULT_FILE).read_bytes())["refusal"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return refusal if isinstance(refusal, str) else None


def store_result(run: Run) -> Run:
    """Write the result, and trim the output of a run that passed. Return the run as it may be shown."""
    if run.reasons and (secrets := secrets_of(run.scenario)):  # An error of faultlab's may quote a command.
        run = dataclasses.replace(run, reasons=tuple(secrets.mask(why, words=False) for why in run.reasons))
    if run.verdict == "pass":
        trim_output(run.scenario, run.history, RESULT_BYTES)
    if run.dir:
        (run.dir / folders.RESULT_FILE).write_text(json.dumps(run.to_json()) + "\n")
    return run
