"""`--fault-sweep` and `--fault-hunt`: a share of a search as a test, and the sum of the shares."""

from __future__ import annotations

import contextlib
import shlex
from pathlib import Path
from typing import Any

import pytest

from faultlab.checks.trial import grouped
from faultlab.plugin import BAD_INPUT, MARKER, options
from faultlab.plugin.collection import ScenarioItem
from faultlab.plugin.exchange import Exchange, parcel_of
from faultlab.plugin.options import Share
from faultlab.plugin.running import skip_if_ranks_did
from faultlab.report.searches import describe_search, headline, publish_search
from faultlab.report.sweep_map import Entry, SweepMap
from faultlab.report.text import printable
from faultlab.runner.case import Case
from faultlab.scenario import ScenarioError
from faultlab.search.aim import HUNT_ACTIONS, SWEEP_ACTIONS, Aim, aim_of, parse_budget
from faultlab.search.search import Search
from faultlab.search.sweep import Cell, Sweep


def check_options(config: pytest.Config) -> None:
    try:
        _aim(config, ())
        if (budget := config.getoption("fault_hunt")) is not None:
            parse_budget(budget)
    except ScenarioError as error:
        pytest.exit(f"bad --fault options:\n{error}", BAD_INPUT)


def require_subjects(session: pytest.Session) -> None:
    """Other tests run as always, and their passing would look like a search that found nothing."""
    subjects = (
        item for item in session.items if isinstance(item, ScenarioItem) or item.get_closest_marker(MARKER)
    )
    if session.items and not session.testsfailed and not any(subjects):
        pytest.exit(f"nothing to search: give --fault-scenario, or mark a test `{MARKER}`", BAD_INPUT)


def run_share(item: pytest.Item, case: Case, share: Share) -> None:
    key = item.nodeid.partition("::")[0] + "::" + case.scenario.name
    search = _search(item.config, case, share, key)
    nodeid = shlex.quote(item.nodeid.partition("[")[0])
    replay = f"pytest {nodeid} --fault-scenario" if case.function else "faultlab run"
    try:
        search.run()
    except KeyboardInterrupt:
        publish_search(search)
        exchange = item.config.pluginmanager.get_plugin(Exchange.NAME)
        assert isinstance(exchange, Exchange)
        exchange.searches.append({"key": key, "lines": [describe_search(search, replay=replay).plain]})
        raise
    if isinstance(search, Sweep) and search.has_no_share:
        pytest.skip("the other workers make all the runs of this sweep")
    publish_search(search)
    _tell(item, search, key)
    _judge(search, replay)


def _aim(config: pytest.Config, default: tuple[str, ...]) -> Aim:
    option = config.getoption
    return aim_of(option("fault_do"), option("fault_at"), default, full=option("fault_full"))


def _search(config: pytest.Config, case: Case, share: Share, key: str) -> Search:
    seed = options.seed_for(config, case.scenario.seed)
    if share.kind == "sweep":
        return Sweep(case, _aim(config, SWEEP_ACTIONS), seed=seed, share=(share.number, share.of))
    from faultlab.search.hunt import Hunt

    budget_s = parse_budget(config.getoption("fault_hunt"))
    aim, seed = _aim(config, HUNT_ACTIONS), seed + share.number
    return Hunt(case, aim, seed=seed, budget_s=budget_s, key=key if case.function else None)


def _tell(item: pytest.Item, search: Search, key: str) -> None:
    parcel, reproducers = parcel_of(item), [str(failure.reproducer) for failure in search.failures.values()]
    parcel["folders"].append(str(search.folder))
    lines = [headline(search).plain, *(f"  reproducer: {printable(path)}" for path in reproducers)]
    lines += [f"  warning: {printable(warning)}" for warning in search.warnings()]
    parcel["search"] = {"key": key, "lines": lines, "folder": str(search.folder)}
    item.user_properties += [("faultlab_reproducer", printable(path)) for path in reproducers]
    if isinstance(search, Sweep) and search.cells:
        drawn = SweepMap.of(search)
        rows = {"cells": list(map(list, drawn.cells)), "entries": list(map(list, drawn.entries))}
        parcel["search"]["map"] = {"name": drawn.name, "notes": drawn.notes} | rows


def _judge(search: Search, replay: str) -> None:
    assert search.calm
    skip_if_ranks_did(search.calm.run)
    if search.outcome == "skip":
        pytest.skip(search.calm.run.reasons[0])
    if search.outcome != "pass":
        pytest.fail(describe_search(search, replay=replay, with_map=False).plain, pytrace=False)


def summary(searches: list[dict[str, Any]]) -> str:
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
            lines += [f"  {printable(note)}" for note in whole.notes]
            with contextlib.suppress(OSError):
                lines.append(f"  map: {printable(str(whole.write_page(Path(drawn[0]['folder']))))}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _map(name: str, notes: list[str], cells: list[list[Any]], entries: list[list[str]]) -> SweepMap:
    return SweepMap(name, [Cell(*cell) for cell in cells], [Entry(*entry) for entry in entries], notes)
