"""One run of an existing test, in a pytest of its own. The test's own outcome is the verdict.

Finds the exception in a failure's message, which often quotes the traceback of a rank.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from faultlab.c10d.errors import without_rank_prefix
from faultlab.history.folders import safe_name
from faultlab.history.model import Launch
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.protocol.existing_tests import REPORTS_FILE, REQUEST_FILE, TEST_VARIABLE, Request
from faultlab.protocol.plan import FOLDER_VARIABLE
from faultlab.runner.case import Case
from faultlab.runner.redaction import mask_data
from faultlab.runner.result import Run
from faultlab.sandbox import links
from faultlab.scenario import Fault, SandboxFlags, Scenario
from faultlab.scenario.masking import secrets_of
from faultlab.scenario.placeholders import escape
from faultlab.system.loopback import LOOPBACK
from faultlab.wording import at, error_text, first_line, limit

Schedule = tuple[Fault, ...]
# "unfinished": it took too much real time. "not run": it did not start, or faultlab had to stop it.
# "refused": it did not end well after the sandbox had refused something, so it says nothing about the test.
Outcome = Literal["passed", "failed", "skipped", "unfinished", "not run", "refused"]

_TIME_LIMIT_S = 7200.0  # in the program's time. torch's longest default timeout, 30 minutes, ends far sooner
_LONGEST_REAL_WAIT_S = 20.0
_MODULE = "faultlab.rank.one_test"
_TEXT_FIELDS = {
    "text",
    "message",
    "collection_error",
    "longrepr",
    "sections",
    "user_properties",
}  # of a report


@dataclass(frozen=True)
class ExistingTest:
    name: str  # as the user would type it
    request: Request
    processes: int | None = None  # that torchrun starts, if each rank is a pytest


@dataclass(frozen=True)
class Mode:
    """How a run differs from one under plain pytest."""

    warm: bool = True
    virtual_clock: bool = True
    code_from_copy: bool = (
        False  # the test's code comes from the private copy too, as its working folder does
    )
    observed: bool = True


# As near to plain pytest as the sandbox allows: there, the code and the working folder lie in one tree.
PLAIN = Mode(warm=False, virtual_clock=False, code_from_copy=True, observed=False)


@dataclass(frozen=True, eq=False)
class Result:
    run: Run
    processes: list[list[dict[str, Any]]]  # what each pytest has written down

    @property
    def schedule(self) -> Schedule:
        return self.run.scenario.faults

    @property
    def launch(self) -> Launch:
        """An empty one if nothing was recorded."""
        return next(iter(self.run.history.launches), None) or Launch(1, 0.0)

    @property
    def has_fired(self) -> bool:
        """Whether every fault has."""
        return len({firing.index for firing in self.launch.firings}) == len(self.schedule)

    @property
    def has_waited_long(self) -> bool:
        """Whether it would take too long on the real clock."""
        pauses_s = sum((firing.until or firing.t) - firing.t for firing in self.launch.firings)
        return self.launch.clock.skipped_s > _LONGEST_REAL_WAIT_S + pauses_s

    @cached_property
    def _failures(self) -> list[dict[str, Any]]:
        """pytest-rerunfailures calls a failure a rerun."""
        entries = (entry for entries in self.processes for entry in entries if "report" in entry)
        return [entry for entry in entries if entry["report"]["outcome"] not in ("passed", "skipped")]

    @property
    def reports(self) -> list[dict[str, Any]]:
        """pytest's own, serialized. Under torchrun they are those of a rank that failed, if any did."""
        own = next((p for p in self.processes if self._failures and self._failures[0] in p), None)
        return [entry["report"] for entry in own or next(iter(self.processes), []) if "report" in entry]

    @property
    def _has_ended(self) -> bool:
        return all(p[-1].get("report", {}).get("when") == "teardown" for p in self.processes)

    @cached_property
    def outcome(self) -> Outcome:
        own = self._own_outcome()
        return "refused" if self.run.refusal and own not in ("passed", "skipped") else own

    def _own_outcome(self) -> Outcome:
        if not self.run.history.launches:
            return "not run"
        if self._failures:
            return "failed"
        if not any("started" in entry for entries in self.processes for entry in entries):
            return "unfinished" if self.launch.clock.cut_short else "not run"
        if not self._has_ended:
            return "unfinished" if self.launch.clock.cut_short else "failed"
        own = (report for report in self.reports if report.get("$report_type") == "TestReport")
        return "skipped" if any(report["outcome"] == "skipped" for report in own) else "passed"

    @property
    def exception(self) -> str:
        """What went wrong, in one line. A rank's own error says more than the one that passes it on."""
        if self.run.refusal:
            return self.run.refusal
        errors = [rank for rank in self.launch.ranks if rank.error and rank.error.origin != "communication"]
        if self._failures and errors and (error := errors[0].error):
            return f"{error_text(error)}{at(error.site)} (on {errors[0].name})"
        if self._failures:
            return exception_in(self._failures[0]["message"]) + at(site_in(self.details))
        if self.launch.clock.cut_short:
            return f"the test had not ended after {limit(round(self.run.seconds))}"
        if self.outcome == "not run":
            return self._why_not_run()
        what = "the test hung" if self.launch.stuck else "pytest ended in the middle of the test"
        return ": ".join([what, *(finding.message for finding in self.run.findings[:1])])

    @property
    def details(self) -> str:
        """pytest's own text on the failure."""
        return self._failures[0]["text"] if self._failures else ""

    def _why_not_run(self) -> str:
        if not self.launch.commands:
            return "; ".join(self.run.reasons)
        if errors := [
            entry["collection_error"] for p in self.processes for entry in p if "collection_error" in entry
        ]:
            return f"collecting it alone failed: {exception_in(errors[0])}"
        output = "".join(self.launch.commands[0].output.tails(300)).strip().rpartition("\n")[2]
        return f"a second pytest did not find it, as happens if its id changes from run to run ({output})"


class Runner:
    """Runs any test of one pytest session. All share their warm parents and what those have learned."""

    def __init__(self, out: Path, seed: int, sandbox: SandboxFlags | None = None) -> None:
        self.out, self.seed, self.sandbox = out, seed, sandbox or SandboxFlags()
        self.runs = 0
        self._case: Case | None = None
        # It holds a folder for each run, with the request, the reports and pytest's temporary files.
        self._scratch = tempfile.TemporaryDirectory(prefix="pytest-", ignore_cleanup_errors=True)

    def close(self) -> None:
        self._scratch.cleanup()

    def notes(self) -> list[str]:
        return self._case.notes() if self._case else []

    def warnings(self) -> list[str]:
        return self._case.warnings() if self._case else []

    def run(
        self,
        test: ExistingTest,
        mode: Mode,
        schedule: Schedule = (),
        *,
        survey: bool = True,
        real_limit_s: float | None = None,
    ) -> Result:
        """Its folder stays until `discard`."""
        request = dataclasses.replace(test.request, from_copy=mode.code_from_copy)
        scratch = self._scratch.name
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            scenario = self.sandbox.apply(scenario_of(test, mode, schedule, folder))
            self._case = self._case or Case(scenario, out=self.out, scratch=[Path(scratch)])
            run = self._case.run(
                self.seed,
                variant=scenario,
                survey=survey,
                real_limit_s=real_limit_s,
                before_attempt=partial(_prepare, folder, request),
            )
            processes = [_entries(path) for path in sorted(Path(folder).glob(REPORTS_FILE.format("*")))]
        self.runs += 1
        return Result(run, mask_data(secrets_of(scenario), list(filter(None, processes)), _TEXT_FIELDS))

    def discard(self, result: Result) -> None:
        assert self._case
        self._case.discard(result.run)
        if result.run.dir:
            with contextlib.suppress(OSError):  # unless it holds a run that is kept
                result.run.dir.parent.rmdir()


def scenario_of(test: ExistingTest, mode: Mode, schedule: Schedule, folder: str) -> Scenario:
    # Without these, faultlab's start-up does nothing in a new Python.
    unset = [] if mode.observed else ["env", "-u", FOLDER_VARIABLE, "-u", TEST_VARIABLE]
    launcher = []
    if test.processes:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={test.processes}"]
        launcher += ["--standalone", f"--local-addr={LOOPBACK}"]
    # Quoted, or else a private copy might redirect the path.
    argument = quote(folder, safe="", errors="surrogateescape")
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
    )


def _prepare(folder: str, request: Request) -> None:
    """Leave only the request in a run's folder. If the run starts over, its earlier reports do not count."""
    for name in os.listdir(folder):
        links.remove(os.path.join(folder, name))
    Path(folder, REQUEST_FILE).write_text(json.dumps(vars(request), default=str))


def _entries(path: Path) -> list[dict[str, Any]]:
    """A process that was killed may have left half a line."""
    return [json.loads(line) for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]


_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_FRAME = re.compile(r' +File "(.+)", line (\d+)')
_MARGIN = re.compile(r"^E {3}", re.MULTILINE)  # pytest's


def exception_in(message: str) -> str:
    """The one that ends the first chain of tracebacks; with no traceback, the first line."""
    found, is_inside, may_go_on = None, False, True
    marked = [_MARGIN.sub("", line) for line in message.splitlines() if _MARGIN.match(line)]
    lines = [without_rank_prefix(line) for line in marked or message.splitlines()]
    for line in lines:
        if line.startswith(_TRACEBACK):
            if not may_go_on:
                break
            is_inside, may_go_on = True, False
        elif is_inside and line.strip() and not line[0].isspace():
            found, is_inside = line, False
        may_go_on |= line.startswith(_CHAINED)
    return first_line(found or "\n".join(lines))


def site_in(text: str) -> Site | None:
    """The user's innermost line in the first traceback that has any."""
    for traceback in text.split(_TRACEBACK)[1:]:
        frames = itertools.takewhile(
            lambda line: line.startswith(" "), _MARGIN.sub("", traceback).splitlines()[1:]
        )
        found = filter(None, map(_FRAME.match, frames))
        if own := [Site(frame[1], int(frame[2])) for frame in found if is_users(frame[1])]:
            return own[-1]
    return None
