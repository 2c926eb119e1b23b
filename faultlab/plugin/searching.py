"""`--fault-sweep` and `--fault-hunt`: a share of a search as a test, and the sum of the shares."""

from __future__ import annotations

import contextlib
import shlex
from pathlib import Path
from typing import Any

import pytest

from faultlab.grouping import grouped
from faultlab.plugin import options
from faultlab.plugin.exchange import attachment_in, attachment_of
from faultlab.plugin.options import Share
from faultlab.plugin.running import end_as_ranks_did
from faultlab.report.sweep_map import Entry, SweepMap
from faultlab.report.terminal.searches import describe_search, headline, publish_search
from faultlab.report.text import printable
from faultlab.runner.case import Case
from faultlab.scenario import ScenarioError
from faultlab.search.scope import HUNT_ACTIONS, SWEEP_ACTIONS, Scope, parse_budget, scope_of
from faultlab.search.search import Search
from faultlab.search.sweep import Cell, Sweep


class Searches:
    """The plugin's part that exists only in a search."""

    NAME = "faultlab-searches"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.shares: list[dict[str, Any]] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        try:
            _aim(self._config, ())
            if (budget := self._config.getoption("fault_hunt")) is not None:
                parse_budget(budget)
        except ScenarioError as error:
            options.refuse(f"bad --fault options:\n{error}")

    def pytest_report_header(self) -> str:
        return f"faultlab: --fault-seed {options.session_seed(self._config)}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if share := attachment_in(report).get("search"):
            self.shares.append(share)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.shares and not hasattr(self._config, "workerinput"):
            terminalreporter.section("faultlab")
            terminalreporter.line(_summary(self.shares))


def run_share(item: pytest.Item, case: Case, share: Share) -> None:
    key = item.nodeid.partition("::")[0] + "::" + case.scenario.name
    search = _search(item.config, case, share, key)
    nodeid = shlex.quote(item.nodeid.partition("[")[0])
    replay = f"pytest {nodeid} --fault-scenario" if case.function else "faultlab run"
    try:
        search.run()
    except KeyboardInterrupt:
        publish_search(search)
        searches = item.config.pluginmanager.get_plugin(Searches.NAME)
        assert isinstance(searches, Searches)
        lines = [describe_search(search, replay=replay).plain, *_warnings(search)]
        searches.shares.append({"key": key, "lines": lines})
        raise
    if isinstance(search, Sweep) and search.has_no_share:
        pytest.skip("the other workers make all the runs of this sweep")
    publish_search(search)
    _tell(item, search, key)
    _judge(search, replay)


def _aim(config: pytest.Config, default: tuple[str, ...]) -> Scope:
    option = config.getoption
    return scope_of(option("fault_do"), option("fault_at"), default, full=option("fault_full"))


def _search(config: pytest.Config, case: Case, share: Share, key: str) -> Search:
    seed = options.seed_for(config, case.scenario.seed)
    if share.kind == "sweep":
        return Sweep(case, _aim(config, SWEEP_ACTIONS), seed=seed, share=(share.number, share.of))
    from faultlab.search.hunt import Hunt

    budget_s = parse_budget(config.getoption("fault_hunt"))
    scope, seed = _aim(config, HUNT_ACTIONS), seed + share.number
    return Hunt(case, scope, seed=seed, budget_s=budget_s, key=key if case.function else None)


def _warnings(search: Search) -> list[str]:
    return [f"  warning: {printable(options.with_own_flags(warning))}" for warning in search.warnings()]


def _tell(item: pytest.Item, search: Search, key: str) -> None:
    attachment, reproducers = (
        attachment_of(item),
        [str(failure.reproducer) for failure in search.failures.values()],
    )
    attachment["folders"].append(str(search.folder))
    lines = [headline(search).plain, *(f"  reproducer: {printable(path)}" for path in reproducers)]
    lines += _warnings(search)
    lines += [f"  {printable(note)}" for note in search.case_notes()]
    attachment["search"] = {"key": key, "lines": lines, "folder": str(search.folder)}
    item.user_properties += [("faultlab_reproducer", printable(path)) for path in reproducers]
    if isinstance(search, Sweep) and search.cells:
        drawn = SweepMap.of(search)
        rows = {"cells": list(map(list, drawn.cells)), "entries": list(map(list, drawn.entries))}
        attachment["search"]["map"] = {"name": drawn.name, "notes": drawn.notes} | rows


def _judge(search: Search, replay: str) -> None:
    assert search.fault_free
    end_as_ranks_did(search.fault_free.run)
    if search.outcome == "skip":
        pytest.skip(search.fault_free.run.reasons[0])
    if search.outcome != "pass":
        pytest.fail(describe_search(search, replay=replay, with_map=False).plain, pytrace=False)


def _summary(searches: list[dict[str, Any]]) -> str:
    """The shares of each case, with one map for them all."""
    blocks = []
    for shares in grouped(searches, lambda share: share["key"]):
        lines = [line for share in shares for line in share["lines"]]
        if drawn := [share for share in shares if "map" in share]:
            whole, *others = (_map(**share["map"]) for share in drawn)
            for other in others:
                whole.absorb(other)
            lines += ["", whole.describe().plain]
            lines += [f"  {n}: {printable(entry.message)}" for n, entry in enumerate(whole.entries, 1)]
            notes = (f"  {printable(options.with_own_flags(note))}" for note in whole.notes)
            lines += [note for note in notes if note not in lines]
            with contextlib.suppress(OSError):
                lines.append(f"  map: {printable(str(whole.write_page(Path(drawn[0]['folder']))))}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _map(name: str, notes: list[str], cells: list[list[Any]], entries: list[list[str]]) -> SweepMap:
    return SweepMap(name, [Cell(*cell) for cell in cells], [Entry(*entry) for entry in entries], notes)
