"""Implements `--fault-flakes` and `--fault-inject`, for tests that start their own ranks.

Such a test does not run in this pytest. Each run of it is a pytest of its own, and `outcomes` hands the
result to this one as ordinary test reports.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from faultlab.plugin import collection, options
from faultlab.plugin.exchange import attachment_in
from faultlab.plugin.existing import outcomes, requests
from faultlab.scenario import Fault, ScenarioError, build, parse_fault
from faultlab.search.arrivals import parse_budget
from faultlab.search.flakes.job import PytestJob, Suite
from faultlab.search.flakes.search import FlakeSearch, Turns


class ExistingTests:
    """The hooks that are registered only if one of the two options is given."""

    NAME = "faultlab-existing-tests"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._option = "--fault-inject" if config.getoption("fault_inject") else "--fault-flakes"
        self._workers: int = getattr(config, "workerinput", {}).get("workercount", 0)
        self._faults: tuple[Fault, ...] = ()
        self._waiting: dict[pytest.Item, None] = {}  # This plugin has yet to run these tests, in order.
        self._taken = 0
        self._unfinished: dict[FlakeSearch, pytest.Item] = {}
        self._entries: list[outcomes.Entry] = []
        self._remarks: dict[str | None, list[str]] = {}  # These are the latest of each xdist worker.

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config = self._config
        self._suite = Suite(
            options.out_folder(config), options.session_seed(config), options.sandbox_flags(config)
        )
        config.add_cleanup(self._suite.close)
        budget, texts = config.getoption("fault_flakes"), config.getoption("fault_inject")
        if texts and budget is not None:
            options.refuse("--fault-inject replays what --fault-flakes has found; give one of the two")
        if problem := requests.problem_with_torchrun():
            options.refuse(f"{self._option} {problem}")
        try:
            if texts:
                faults = [parse_fault(text) for text in texts]
                (validated,) = build({"name": "t", "command": "pytest", "faults": faults}, here=Path())
                self._faults = validated.faults
            else:
                self._turns = Turns(parse_budget(budget), self._suite)
        except ScenarioError as error:
            options.refuse(f"bad {self._option}:\n{error}")

    def pytest_report_header(self) -> str | None:
        if requests.is_further_rank():
            return f"faultlab: this rank runs no tests, as rank 0 makes all the runs of {self._option}"
        return None if self._faults else f"faultlab: --fault-seed {self._suite.seed}"

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._waiting = dict.fromkeys(item for item in session.items if not collection.is_faultlabs(item))
        if session.items and not (self._waiting or session.testsfailed):
            hint = "give them `faults`, or --fault-scenario" if self._faults else "use --fault-hunt"
            options.refuse(
                f"{self._option} is for tests that start their own ranks, and faultlab starts those of "
                f"every selected test; {hint}"
            )
        if self._config.pluginmanager.hasplugin("timeout"):
            for item in self._waiting:  # pytest-timeout should time each run, and not the whole search.
                item.add_marker(pytest.mark.timeout(0), append=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Let the searches of all tests take turns. That is possible only without xdist."""
        config = self._config
        stops = session.testsfailed and not config.getoption("continue_on_collection_errors")
        if self._workers or not self._waiting or stops or config.getoption("collectonly"):
            return None
        if requests.is_further_rank():
            return True
        if self._faults:
            return None
        searches = {self._search_of(item): item for item in self._waiting}
        others = [item for item in session.items if item not in self._waiting]
        self._waiting.clear()
        for item, following in zip(others, [*others[1:], None], strict=False):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            _stop_if_asked(session)
        requests.finish_early(session)
        for search in self._spend(searches):
            if not outcomes.report_search(searches[search], search):
                searches[search].ihook.pytest_runtest_protocol(item=searches[search], nextitem=None)
            _stop_if_asked(session)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if item not in self._waiting:
            if collection.is_faultlabs(item):
                outcomes.note_left_alone(item)
            return None
        if not self._taken:
            requests.finish_early(item.session)
        self._taken += 1
        if self._faults:
            outcomes.inject(item, self._suite, self._faults)
        else:
            (search,) = self._spend({self._search_of(item): item}, self._share_of(item, nextitem))
            if not outcomes.report_search(item, search):
                return None
        # An earlier test that ran in this process may have left fixtures set up for this one.
        item.session._setupstate.teardown_exact(None)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if entry := attachment_in(report).get("existing"):
            self._entries.append(outcomes.Entry(*entry))
        if remarks := attachment_in(report).get("remarks"):
            self._remarks[getattr(report, "worker_id", None)] = remarks

    def pytest_keyboard_interrupt(self) -> None:
        """Put what was found so far into the summary."""
        for search in self._unfinished:
            search.conclude(interrupted=True)
            self._entries.append(outcomes.entry_of(search, whole=True))
        self._remarks[None] = outcomes.remarks_of(self._suite)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._entries and not self._workers:
            terminalreporter.section("faultlab")
            for line in outcomes.summary_lines(self._entries, self._option, self._config.get_verbosity() > 0):
                terminalreporter.line(line)
            for line in dict.fromkeys(line for lines in self._remarks.values() for line in lines):
                terminalreporter.line(line)

    def _search_of(self, item: pytest.Item) -> FlakeSearch:
        return FlakeSearch(PytestJob(requests.test_of(item), self._suite))

    def _spend(self, searches: dict[FlakeSearch, pytest.Item], share: float = 1.0) -> Iterator[FlakeSearch]:
        self._unfinished = dict(searches)
        for search in self._turns.spend(list(searches), share):
            del self._unfinished[search]
            yield search

    def _share_of(self, item: pytest.Item, nextitem: pytest.Item | None) -> float:
        """Return a test's share of the time. An xdist worker has to assume an even split of the rest."""
        tests = list(self._waiting)
        later = (len(tests) - tests.index(item) - 1) / self._workers
        return 1 / (1 + max(1, later, len(tests) / self._workers - self._taken)) if nextitem else 1.0


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
