"""Implements `--fault-sweep` and `--fault-hunt`, and sets up what they have in common with `--fault-audit`.

Each xdist worker runs its share of a sweep or a hunt as one test, and the controller joins the shares in its
summary.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import pytest

from faultlab.grouping import grouped
from faultlab.plugin import desk, options
from faultlab.plugin.exchange import attachment_in, attachment_of
from faultlab.plugin.options import Share
from faultlab.plugin.running import end_as_ranks_did, name_of_case, replay_command
from faultlab.report.searches import Cell, Entry, SweepMap, describe_search, headline, publish_search
from faultlab.report.text import notes_to_show, printable, with_warnings
from faultlab.runner.case import Case
from faultlab.runner.out_folder import check_out_folder
from faultlab.scenario import ScenarioError
from faultlab.search.arrivals import HUNT_ACTIONS, SWEEP_ACTIONS, Scope, parse_budget, scope_of
from faultlab.search.engine import Search
from faultlab.search.scenario_search import ScenarioJob
from faultlab.search.sweep import sweep


class Searches:
    """The hooks that are registered only if one of the three options is given."""

    NAME = "faultlab-searches"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.shares: list[dict[str, Any]] = []
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(desk.Desk(config))
            if config.getoption("fault_audit"):
                from faultlab.plugin.auditing import IdleAcceptances

                config.pluginmanager.register(IdleAcceptances())
        elif config.getoption("fault_audit"):
            from faultlab.plugin.auditing import SpareWorker

            config.pluginmanager.register(SpareWorker())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        try:
            _scope(self._config, ())
            check_out_folder(options.out_folder(self._config), "--fault-out")
            if (budget := self._config.getoption("fault_hunt")) is not None:
                parse_budget(budget, "--fault-hunt")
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
    desk.take_turns_on_host(item.config, search.job, name_of_case(item, case))
    replay, verbose = replay_command(item, case), options.is_verbose(item.config)
    try:
        search.run()
    except KeyboardInterrupt:
        publish_search(search)
        searches = item.config.pluginmanager.get_plugin(Searches.NAME)
        assert isinstance(searches, Searches)
        lines = [describe_search(search, replay=replay, verbose=verbose).plain, *_warnings(search)]
        searches.shares.append({"key": key, "lines": lines})
        raise
    for reason in search.untested():
        if reason.code == "no-share":
            pytest.skip(reason.message)
    publish_search(search)
    _attach_results(item, search, key)
    _judge(search, replay, verbose)


def _scope(config: pytest.Config, default: tuple[str, ...]) -> Scope:
    option = config.getoption
    return scope_of(option("fault_do"), option("fault_at"), default, full=option("fault_full"))


def _search(config: pytest.Config, case: Case, share: Share, key: str) -> Search:
    seed = options.seed_for(config, case.scenario.seed)
    if share.kind == "sweep":
        return sweep(case, _scope(config, SWEEP_ACTIONS), seed=seed, share=(share.number, share.of))
    from faultlab.search.hunt import hunt  # This imports Hypothesis, which is slow.

    budget_s = parse_budget(config.getoption("fault_hunt"), "--fault-hunt")
    scope, seed = _scope(config, HUNT_ACTIONS), seed + share.number
    return hunt(case, scope, seed=seed, budget_s=budget_s, key=key if case.function else None)


def _warnings(search: Search) -> list[str]:
    return [f"  warning: {printable(options.with_own_flags(warning))}" for warning in search.warnings()]


def _attach_results(item: pytest.Item, search: Search, key: str) -> None:
    attachment = attachment_of(item)
    reproducers = [str(bug.reproducer) for bug in search.bugs]
    attachment["folders"].append(str(search.folder))
    lines = [headline(search).plain, *(f"  reproducer: {printable(path)}" for path in reproducers)]
    lines += _warnings(search)
    verbose = options.is_verbose(item.config)
    lines += [f"  {printable(note)}" for note in notes_to_show(search.job.case.notes(), verbose=verbose)]
    attachment["search"] = {"key": key, "lines": lines, "folder": str(search.folder)}
    item.user_properties += [("faultlab_reproducer", printable(path)) for path in reproducers]
    if search.trials:
        drawn = SweepMap.of(search)
        rows = {"cells": list(map(list, drawn.cells)), "entries": list(map(list, drawn.entries))}
        attachment["search"]["map"] = {"name": drawn.name, "notes": drawn.notes} | rows
        shown = notes_to_show(search.notes(), verbose=verbose)
        attachment["search"]["notes"] = with_warnings(shown, search.warnings())


def _judge(search: Search, replay: str, verbose: bool) -> None:
    job = search.job
    assert isinstance(job, ScenarioJob)
    assert job.fault_free
    end_as_ranks_did(job.fault_free)
    if search.outcome == "skip":
        pytest.skip(job.fault_free.reasons[0])
    if search.outcome != "pass":
        report = describe_search(search, replay=replay, with_map=False, verbose=verbose)
        pytest.fail(report.plain, pytrace=False)


def _summary(searches: list[dict[str, Any]]) -> str:
    """Describe the shares of each case, with one map for all of them."""
    blocks = []
    for shares in grouped(searches, lambda share: share["key"]):
        lines = [line for share in shares for line in share["lines"]]
        if drawn := [share for share in shares if "map" in share]:
            whole, *others = (_map(**share["map"]) for share in drawn)
            for other in others:
                whole.absorb(other)
            lines += ["", whole.describe().plain]
            lines += [f"  {n}: {printable(entry.message)}" for n, entry in enumerate(whole.entries, 1)]
            notes = (f"  {printable(options.with_own_flags(note))}" for note in drawn[0]["notes"])
            lines += [note for note in notes if note not in lines]
            with contextlib.suppress(OSError):
                lines.append(f"  map: {printable(str(whole.write_page(Path(drawn[0]['folder']))))}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _map(name: str, notes: list[str], cells: list[list[Any]], entries: list[list[str]]) -> SweepMap:
    return SweepMap(name, [Cell(*cell) for cell in cells], [Entry(*entry) for entry in entries], notes)
