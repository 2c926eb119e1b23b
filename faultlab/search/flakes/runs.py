"""Reads the outcome of an existing test from its run. That outcome is the verdict, not faultlab's checks."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from faultlab.c10d.errors import without_rank_prefix
from faultlab.history.model import Launch
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.protocol.existing_tests import Lines, UsedPort
from faultlab.runner.result import Run
from faultlab.runner.specs import WORK_FOLDER
from faultlab.sandbox.paths import is_within
from faultlab.scenario import Fault
from faultlab.scenario.placeholders import literal
from faultlab.search.experiments import Experiment
from faultlab.wording import at, error_text, first_line, limit

Schedule = tuple[Fault, ...]
# A test is "unfinished" if it took too much real time, and "not run" if it never started. It is "refused" if
# it did not end well after the sandbox had refused something, which says nothing about the test.
PytestOutcome = Literal["passed", "failed", "skipped", "unfinished", "not run", "refused"]

_LONGEST_REAL_WAIT_S = 20.0  # A failure with more waiting than this is not repeated on the real clock.
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_FRAME = re.compile(r' +File "(.+)", line (\d+)')
_MARGIN = re.compile(r"^E {3}", re.MULTILINE)  # pytest marks the lines of an exception like this.


class Conditions(NamedTuple):
    """What a run of a test is asked for, apart from its faults."""

    hash_seeds: tuple[int, ...] = ()  # New interpreters get these in turn. Such a run is cold.
    taken_port: int | None = None  # This is the `nth` of the `UsedPort` to take.
    notes_functions: bool = False


USUAL = Conditions()


@dataclass(frozen=True, eq=False)
class PytestExperiment(Experiment):
    pause: str = ""  # This is the key of the single pause that the experiment stands for, if any.
    conditions: Conditions = USUAL


@dataclass(frozen=True, eq=False, repr=False)
class PytestRun(Run):
    """A run of one test. `processes` holds what each pytest has written down, and `notes` each `Note`."""

    processes: list[list[dict[str, Any]]] = field(default_factory=list)
    notes: list[dict[str, Any]] = field(default_factory=list)
    conditions: Conditions = USUAL

    @property
    def is_clean(self) -> bool:
        """Whether the test has passed. Some harnesses report that as a skip, after the ranks have run."""
        if self.outcome != "skipped":
            return self.outcome == "passed"
        return bool(self.launch.ranks) and not any("wasxfail" in report for report in self.reports)

    @property
    def has_counted(self) -> bool:
        """Whether the test has run, and every fault has fired."""
        is_judged = self.is_clean or self.outcome == "failed" or (self.outcome == "unfinished" and self.fired)
        return bool(is_judged) and self.has_fired

    @property
    def names(self) -> list[str] | None:
        """The test's names in this run, which differ from those asked for if its id varies."""
        return next(
            (entry["names"] for entries in self.processes for entry in entries if "names" in entry), None
        )

    @property
    def hash_seeds(self) -> dict[int, int]:
        """The seeds of the new interpreters, by pid."""
        return {note["pid"]: note["hash_seed"] for note in self.notes if "hash_seed" in note}

    @cached_property
    def chosen_ports(self) -> dict[int, Lines]:
        """The ports that the system has chosen for the test, each with the stack that first asked for it."""
        return {n["chosen"]: self.in_project(n["lines"]) for n in reversed(self.notes) if "chosen" in n}

    @cached_property
    def used_ports(self) -> list[UsedPort]:
        uses = (note for note in self.notes if "used" in note)
        return [
            UsedPort(used=n["used"], nth=n["nth"], lines=self.in_project(n["lines"]), is_taken=n["is_taken"])
            for n in uses
        ]

    @property
    def functions(self) -> Lines:
        return self.in_project([line for note in self.notes for line in note.get("functions", ())])

    def in_project(self, lines: Lines) -> Lines:
        """Return lines with the paths of the user's own files, if the run took its code from the copy."""
        copy, root = os.path.realpath(f"{self.dir}/{WORK_FOLDER}"), literal(str(self.scenario.cwd)) or ""
        return [(root + f.removeprefix(copy) if is_within(f, copy) else f, line) for f, line in lines]

    @property
    def fired(self) -> Schedule:
        """The faults that fired."""
        return tuple(self.scenario.faults[index] for index in sorted({f.index for f in self.launch.firings}))

    @property
    def launch(self) -> Launch:
        """The run's only launch, which is empty if nothing was recorded."""
        return next(iter(self.history.launches), None) or Launch(1, 0.0)

    @property
    def has_fired(self) -> bool:
        """Whether every fault has fired."""
        return self.fired == self.scenario.faults

    @property
    def has_waited_long(self) -> bool:
        """Whether this run would take too long on the real clock."""
        pauses_s = sum((firing.until or firing.t) - firing.t for firing in self.launch.firings)
        return self.launch.clock.skipped > _LONGEST_REAL_WAIT_S + pauses_s

    @cached_property
    def _failures(self) -> list[dict[str, Any]]:
        """The reports that neither passed nor skipped, since pytest-rerunfailures calls a failure a rerun."""
        entries = (entry for entries in self.processes for entry in entries if "report" in entry)
        failures = (entry for entry in entries if entry["report"]["outcome"] not in ("passed", "skipped"))
        # If several pytests are ranks, the others have mostly failed because the first one did.
        return sorted(failures, key=lambda entry: entry["report"].get("stop", 0))

    @property
    def reports(self) -> list[dict[str, Any]]:
        """The serialized reports of one pytest. Under torchrun, that is a rank that failed, if any did."""
        failed = next((p for p in self.processes if self._failures and self._failures[0] in p), None)
        return [entry["report"] for entry in failed or next(iter(self.processes), []) if "report" in entry]

    @property
    def _has_ended(self) -> bool:
        return all(p[-1].get("report", {}).get("when") == "teardown" for p in self.processes)

    @cached_property
    def outcome(self) -> PytestOutcome:
        outcome = self._reported_outcome()
        return "refused" if self.refusal and outcome not in ("passed", "skipped") else outcome

    def _reported_outcome(self) -> PytestOutcome:
        if not self.history.launches:
            return "not run"
        if self._failures:
            return "failed"
        if not any("started" in entry for entries in self.processes for entry in entries):
            return "unfinished" if self.launch.clock.cut_short else "not run"
        if not self._has_ended:
            return "unfinished" if self.launch.clock.cut_short else "failed"
        of_test = (report for report in self.reports if report.get("$report_type") == "TestReport")
        return "skipped" if any(report["outcome"] == "skipped" for report in of_test) else "passed"

    @property
    def exception(self) -> str:
        """What went wrong, in one line. A rank's own error says more than the one that passes it on."""
        if self.refusal:
            return self.refusal
        errors = [rank for rank in self.launch.ranks if rank.error and rank.error.origin != "communication"]
        if self._failures and errors and (error := errors[0].error):
            return f"{error_text(error)}{at(error.site)} (on {errors[0].name})"
        if self._failures:
            return exception_in(self._failures[0]["message"]) + at(site_in(self.details))
        if self.launch.clock.cut_short:
            return f"the test had not ended after {limit(round(self.seconds))}"
        if self.outcome == "not run":
            return self._why_not_run()
        what = "the test hung" if self.launch.stuck else "pytest ended in the middle of the test"
        return ": ".join([what, *(finding.message for finding in self.findings[:1])])

    @property
    def details(self) -> str:
        """The text in which pytest describes the failure."""
        return self._failures[0]["text"] if self._failures else ""

    def _why_not_run(self) -> str:
        if not self.launch.commands:
            return "; ".join(self.reasons)
        if errors := [
            entry["collection_error"] for p in self.processes for entry in p if "collection_error" in entry
        ]:
            return f"collecting it alone failed: {exception_in(errors[0])}"
        output = "".join(self.launch.commands[0].output.tails(300)).strip().rpartition("\n")[2]
        return f"a second pytest did not find it, as happens if its id changes from run to run ({output})"


def pytest_run(run: Run) -> PytestRun:
    assert isinstance(run, PytestRun), "a PytestJob makes no other kind of run"
    return run


def exception_in(message: str) -> str:
    """Find the exception in a failure's message, which often quotes the traceback of a rank.

    Return the one that ends the first chain of tracebacks or, if there is no traceback, the first line.
    """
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
    """Return the user's innermost line in the first traceback that has any."""
    for traceback in text.split(_TRACEBACK)[1:]:
        frames = itertools.takewhile(
            lambda line: line.startswith(" "), _MARGIN.sub("", traceback).splitlines()[1:]
        )
        found = filter(None, map(_FRAME.match, frames))
        if sites := [Site(frame[1], int(frame[2])) for frame in found if is_users(frame[1])]:
            return sites[-1]
    return None
