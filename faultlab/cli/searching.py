"""`faultlab sweep` and `faultlab hunt`"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from faultlab.cli import common
from faultlab.cli.progress import Bar
from faultlab.report.text import printable
from faultlab.runner.case import Case, choose_seed
from faultlab.search.scope import HUNT_ACTIONS, SWEEP_ACTIONS, parse_budget, scope_of

if TYPE_CHECKING:
    from faultlab.search.search import Search

_HUNT_S = 60.0
_MOST_RUNS = 10**8

At = Annotated[
    list[str] | None,
    typer.Option(metavar="POINT,...", help="Only these points.  [default: all that the program reaches]"),
]


def _actions(default: tuple[str, ...]) -> Any:
    return typer.Option(metavar="ACTION,...", help=f"The actions to try.  [default: {','.join(default)}]")


def sweep(
    words: common.Words,
    do: Annotated[list[str] | None, _actions(SWEEP_ACTIONS)] = None,
    at: At = None,
    full: Annotated[
        bool, typer.Option("--full", help="Do not merge similar ranks or loop iterations.")
    ] = False,
    ranks: common.Ranks = None,
    time_limit: common.TimeLimit = None,
    clock: common.Clock = None,
    gpus: common.Gpus = None,
    start_method: common.StartMethod = None,
    allow_write: common.AllowWrite = None,
    allow_network: common.AllowNetwork = None,
    no_sandbox: common.NoSandbox = False,
    jobs: common.Jobs = 1,
    seed: common.Seed = None,
    as_json: common.AsJson = False,
    out: common.Out = common.OUT,
) -> None:
    """Try each action before and after each point, on each rank."""
    from faultlab.search.sweep import Sweep

    scope = scope_of(do or (), at or (), SWEEP_ACTIONS, full=full)
    scenarios = common.scenarios_from(
        words,
        ranks,
        sandbox=common.sandbox_flags(allow_write, allow_network, no_sandbox),
        time_limit=time_limit,
        clock=clock,
        gpus=gpus,
        start_method=start_method,
        is_search=True,
    )
    cases = [Case(scenario, out=out) for scenario in scenarios]
    _search(cases, lambda case, seed: Sweep(case, scope, seed=seed, jobs=jobs), seed, as_json)


def hunt(
    words: common.Words,
    do: Annotated[list[str] | None, _actions(HUNT_ACTIONS)] = None,
    at: At = None,
    budget: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Time for each case.  [default: 60s]")
    ] = None,
    runs: Annotated[int | None, typer.Option(min=1, max=_MOST_RUNS, help="Runs for each case.")] = None,
    ranks: common.Ranks = None,
    time_limit: common.TimeLimit = None,
    clock: common.Clock = None,
    gpus: common.Gpus = None,
    start_method: common.StartMethod = None,
    allow_write: common.AllowWrite = None,
    allow_network: common.AllowNetwork = None,
    no_sandbox: common.NoSandbox = False,
    jobs: common.Jobs = 1,
    seed: common.Seed = None,
    as_json: common.AsJson = False,
    out: common.Out = common.OUT,
) -> None:
    """Try schedules of several faults and small delays, and shrink those that fail."""
    os.environ.setdefault(
        "HYPOTHESIS_STORAGE_DIRECTORY", str(out.resolve() / ".hypothesis")
    )  # for its caches
    from faultlab.search.hunt import Hunt

    scope = scope_of(do or (), at or (), HUNT_ACTIONS)
    budget_s = parse_budget(budget) if budget is not None else None if runs else _HUNT_S
    scenarios = common.scenarios_from(
        words,
        ranks,
        sandbox=common.sandbox_flags(allow_write, allow_network, no_sandbox),
        time_limit=time_limit,
        clock=clock,
        gpus=gpus,
        start_method=start_method,
        is_search=True,
    )
    cases = [Case(scenario, out=out) for scenario in scenarios]

    def start(case: Case, seed: int) -> Search:
        return Hunt(case, scope, seed=seed, jobs=jobs, budget_s=budget_s, runs=runs)

    _search(cases, start, seed, as_json)


def _search(cases: list[Case], start: Callable[[Case, int], Search], seed: int | None, as_json: bool) -> None:
    from faultlab.report.terminal.searches import announcement, publish_search, summary_json

    drawn, summaries, interrupted = choose_seed(), [], False
    for case in cases:
        search = start(case, choose_seed(seed, case.scenario.seed, drawn))
        name = None if as_json else f"{search.kind} of {search.name}"
        try:
            with contextlib.suppress(KeyboardInterrupt), Bar(name) as bar:
                search.progress = bar.advance
                search.on_failure = lambda failure: bar.say(announcement(failure))
                search.run()
        finally:
            publish_search(search)
            _print(search, as_json)
        summaries.append(summary_json(search))
        if interrupted := search.interrupted:
            break
    if as_json:
        totals = {key: sum(summary[key] for summary in summaries) for key in ("runs", "failures")}
        common.print_json({"summary": totals, "cases": summaries})
    raise typer.Exit(
        common.INTERRUPTED if interrupted else common.exit_code([s["verdict"] for s in summaries])
    )


def _print(search: Search, as_json: bool) -> None:
    from faultlab.report.terminal.searches import describe_search, troubles

    common.warn(search.warnings())
    if not as_json:
        common.console.print(describe_search(search))
        return
    for trouble in troubles(search):
        common.errors.print(printable(f"{search.name}: {trouble}"))
    for failure in search.failures.values():
        common.print_json(failure.to_json())
