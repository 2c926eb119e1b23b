"""Implements `--fault-flakes` and the options that replay its finds, for tests that start their own ranks.

Such a test does not run in this pytest. Each run of it is a pytest of its own, and `outcomes` hands the
result to this one as ordinary test reports. `requests` describes the test to that pytest, `briefing` has what
a search knows at its start, and `summary` has what the session says at its end.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from faultlab.plugin import collection, options, replay_options
from faultlab.plugin.exchange import attachment_in
from faultlab.plugin.existing import outcomes, requests, summary
from faultlab.plugin.existing.briefing import Briefing, Share, Ticker
from faultlab.scenario import Fault, ScenarioError, build, parse_fault
from faultlab.search.arrivals import parse_budget
from faultlab.search.flakes.job import PytestJob
from faultlab.search.flakes.memory import Memory
from faultlab.search.flakes.runs import Conditions
from faultlab.search.flakes.search import FlakeSearch
from faultlab.search.flakes.suite import Suite
from faultlab.search.flakes.turns import take_one_turn, take_turns

_INPUT = "faultlab_existing_tests"  # the key in xdist's `workerinput`
_LARGEST_SEED = 2**32 - 1


class ExistingTests:
    """The hooks that are registered only if one of those options is given."""

    NAME = "faultlab-existing-tests"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        replays = replay_options(config)
        self._is_replay, self._option = bool(replays), next(iter(replays), "--fault-flakes")
        self._worker_input: dict[str, Any] = getattr(config, "workerinput", {})
        self._workers: int = self._worker_input.get("workercount", 0)
        self._faults: tuple[Fault, ...] = ()
        self._waiting: dict[pytest.Item, None] = {}  # This plugin has yet to run these tests, in order.
        self._taken = 0
        self._shares = 1  # This many workers search each test.
        self._unfinished: dict[FlakeSearch, pytest.Item] = {}
        self._summary = summary.Summary(self._option, Memory(options.out_folder(config)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config = self._config
        self._suite = Suite(
            options.out_folder(config), options.session_seed(config), options.sandbox_flags(config)
        )
        config.add_cleanup(self._suite.close)
        if self._is_replay and config.getoption("fault_flakes") is not None:
            options.refuse(f"{self._option} replays what --fault-flakes has found; give one of the two")
        if problem := requests.problem_with_torchrun():
            options.refuse(f"{self._option} {problem}")
        if max(config.getoption("fault_hash_seeds") or [0]) > _LARGEST_SEED:
            options.refuse(f"bad --fault-hash-seeds: Python takes no seed above {_LARGEST_SEED}")
        try:
            if self._is_replay:
                self._prepare_replay()
            else:
                self._prepare_search()
        except ScenarioError as error:
            options.refuse(f"bad {self._option}:\n{error}")

    def _prepare_replay(self) -> None:
        faults = [parse_fault(text) for text in self._config.getoption("fault_inject")]
        (validated,) = build({"name": "t", "command": "pytest", "faults": faults}, here=Path())
        self._faults, self._suite.hash_seed = validated.faults, None

    def _prepare_search(self) -> None:
        config, suite = self._config, self._suite
        if given := self._worker_input.get(_INPUT):
            self._briefing = Briefing.received(given["briefing"])
            suite.on_run = given["channel"].send
        else:
            budget_s = parse_budget(config.getoption("fault_flakes"), "--fault-flakes")
            self._briefing = Briefing.for_session(config, budget_s, self._summary.memory)
            self._summary.remember(self._briefing.progress)
            suite.on_run = self._ticker = Ticker(config, budget_s, self._briefing.deadline_s)
            if getattr(config.option, "maxschedchunk", 0) is None:  # Each worker takes the next in the queue.
                config.option.maxschedchunk = 1
        suite.deadline_s = self._briefing.deadline_s
        suite.has_other_workers = self._workers > 1 and not self._pytests_in_a_run

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._side_by_side = requests.pytests_side_by_side(self._config, specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        given: dict[str, Any] = {"pytests": self._side_by_side}
        if not self._is_replay:
            channel = node.gateway.newchannel()
            channel.setcallback(self._ticker)
            given |= {"briefing": self._briefing.to_send(), "channel": channel}
            given["may_share"] = self._config.getoption("dist") in ("load", "worksteal")
        node.workerinput[_INPUT] = given

    @property
    def _pytests_in_a_run(self) -> int:
        """If each of xdist's workers runs every test, perhaps as a rank, this is their number."""
        return int(self._worker_input.get(_INPUT, {}).get("pytests", 0))

    @property
    def _is_further_rank(self) -> bool:
        """Whether this pytest is one of several that run each test together, and not the first of them."""
        is_further_worker = self._pytests_in_a_run and self._worker_input["workerid"] != "gw0"
        return bool(is_further_worker) or requests.is_further_rank()

    def pytest_report_header(self) -> str | None:
        if requests.is_further_rank():
            return f"faultlab: this rank runs no tests, as rank 0 makes all the runs of {self._option}"
        return None if self._is_replay else f"faultlab: --fault-seed {self._suite.seed}"

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        """Under xdist, put the tests in the order of their turns, and share them out if they are few."""
        requests.note_look_alikes(items)
        yield
        if self._is_replay or not self._workers:
            return
        tests = [item for item in items if not collection.is_faultlabs(item)]
        tests.sort(key=lambda item: self._briefing.standing_of(requests.keys_of(item)))
        if tests and self._worker_input[_INPUT]["may_share"]:
            self._shares = max(1, self._workers // len(tests))
        shares = [Share.of(item, number, self._shares) for number in range(1, self._shares) for item in tests]
        items[:] = [*filter(collection.is_faultlabs, items), *tests, *shares]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._waiting = dict.fromkeys(item for item in session.items if not collection.is_faultlabs(item))
        if session.items and not (self._waiting or session.testsfailed):
            hint = "give them `faults`, or --fault-scenario" if self._is_replay else "use --fault-hunt"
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
        if self._is_replay:
            return None
        self._unfinished = {self._search_of(item): item for item in self._waiting}
        others = [item for item in session.items if item not in self._waiting]
        self._waiting.clear()
        for item, following in zip(others, [*others[1:], None], strict=False):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            _stop_if_asked(session)
        requests.finish_early(session)
        standings = {
            search: self._briefing.standing_of(requests.keys_of(item), bool(search.planner.earlier_finds))
            for search, item in self._unfinished.items()
        }
        for search in take_turns(standings, self._suite):
            item = self._unfinished.pop(search)
            if not outcomes.report_search(item, search):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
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
        if self._is_further_rank:
            return True
        if self._is_replay:
            option = self._config.getoption
            conditions = Conditions(option("fault_hash_seeds") or (), option("fault_take_port"))
            job = PytestJob(requests.test_of(item, self._pytests_in_a_run), self._suite)
            outcomes.replay(item, job, self._faults, conditions)
        else:
            search = self._search_of(item)
            self._unfinished = {search: item}
            take_one_turn(search, self._suite, self._share_of_time(item, nextitem))
            self._unfinished.clear()
            if not outcomes.report_search(item, search):
                return None
        # An earlier test that ran in this process may have left fixtures set up for this one.
        item.session._setupstate.teardown_exact(None)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._workers:
            return
        if entry := attachment_in(report).get("existing"):
            self._summary.add(summary.Entry(*entry))
        if remarks := attachment_in(report).get("remarks"):
            self._summary.remarks[getattr(report, "worker_id", None)] = remarks

    def pytest_sessionfinish(self) -> None:
        """Put what was found so far into the summary, if Ctrl-C or `-x` has ended the searches."""
        if self._workers or not self._unfinished:
            return
        for search in self._unfinished:
            search.conclude()
            self._summary.add(summary.entry_of(search, whole=True))
        self._summary.remarks[None] = outcomes.remarks_of(self._suite, self._config)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if lines := list(self._summary.lines(is_verbose=self._config.get_verbosity() > 0)):
            terminalreporter.section("faultlab")
            for line in lines:
                terminalreporter.line(line)

    def _search_of(self, item: pytest.Item) -> FlakeSearch:
        test, number = (item.test, item.number) if isinstance(item, Share) else (item, 0)
        job = PytestJob(requests.test_of(test, self._pytests_in_a_run), self._suite)
        keys = requests.keys_of(test)
        progress, clues = keys.find_in(self._briefing.progress), self._briefing.clues.get(keys.exact)
        return FlakeSearch(job, progress, clues, (number, self._shares))

    def _share_of_time(self, item: pytest.Item, nextitem: pytest.Item | None) -> float:
        """Return a test's share of the time. An xdist worker has to assume an even split of the rest."""
        tests, workers = list(self._waiting), 1 if self._pytests_in_a_run else self._workers
        later = (len(tests) - tests.index(item) - 1) / workers
        return 1 / (1 + max(1, later, len(tests) / workers - self._taken)) if nextitem else 1.0


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
