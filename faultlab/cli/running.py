"""`faultlab run`"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer

from faultlab.cli import common
from faultlab.cli.progress import Bar
from faultlab.report.terminal.cases import describe_case, flakiness, publish_unless_repeated
from faultlab.report.text import one_line, printable, with_warnings
from faultlab.runner.case import Case, choose_seed
from faultlab.runner.result import Run
from faultlab.search.batch import as_finished
from faultlab.search.repeat import Tally

_WORDS = {"pass": "passed", "fail": "failed", "fixed": "failed", "skip": "skipped", "known": "known bug"}
_MOST_KEPT_FOR_JSON = 200  # runs of a case: up to here, the `dir` of every line stays


def run(
    words: common.Words,
    ranks: common.Ranks = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="YAML", help="A fault, such as '{do: kill, rank: 1, at: step}'. Repeatable."),
    ] = None,
    repeat: Annotated[int | None, typer.Option(min=1, help="Runs of each case.")] = None,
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
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show what happened in passing runs too.")
    ] = False,
) -> None:
    """Run scenarios, or one program with the faults given here, and judge the runs."""
    drawn = choose_seed()
    scenarios = common.scenarios_from(
        words,
        ranks,
        fault,
        sandbox=common.sandbox_flags(allow_write, allow_network, no_sandbox),
        time_limit=time_limit,
        clock=clock,
        gpus=gpus,
        start_method=start_method,
    )
    cases = [Case(scenario, out=out) for scenario in scenarios]
    tallies = [
        Tally(
            case,
            repeat,
            choose_seed(seed, case.scenario.seed, drawn),
            prune=not as_json or (repeat or case.scenario.repeat) > _MOST_KEPT_FOR_JSON,
        )
        for case in cases
    ]
    interrupted = False
    try:
        _run_all(tallies, jobs, as_json=as_json, verbose=verbose)
    except KeyboardInterrupt:
        interrupted = True
        common.errors.print("Interrupted. This is what was found so far.", style="yellow")
        for tally in (tally for tally in tallies if 0 < tally.counts.total() < tally.planned):
            (common.errors if as_json else common.console).print(describe_case(tally, verbose=verbose))
        for tally in (tally for tally in tallies if tally.counts.total() < tally.planned):
            common.warn(tally.case.warnings())
    outcomes = [tally.outcome for tally in tallies if tally.counts]
    if outcomes and not as_json:
        counts = Counter(_WORDS.get(outcome, outcome) for outcome in outcomes)
        summary = ", ".join(f"{count} {word}" for word, count in counts.most_common())
        common.console.print(f"\n{summary} (seed {tallies[0].seed})")
    raise typer.Exit(common.INTERRUPTED if interrupted else common.exit_code(outcomes))


def _run_all(tallies: list[Tally], jobs: int, *, as_json: bool, verbose: bool) -> None:
    tasks = (functools.partial(_counted, tally, task) for tally in tallies for task in tally.tasks())
    planned = sum(tally.planned for tally in tallies)
    with Bar() as bar, contextlib.closing(as_finished(tasks, jobs)) as runs:
        for done, (tally, finished) in enumerate(runs, 1):
            kept = tally.add(finished)
            publish_unless_repeated(tally, finished)
            bar.advance("running", done / planned)
            if as_json:
                with bar.aside():
                    common.print_json(_json(tally.case, finished) | ({} if kept else {"dir": None}))
            if tally.counts.total() == tally.planned:
                with bar.aside():
                    _print_case(tally, as_json=as_json, verbose=verbose)


def _json(case: Case, run: Run) -> dict[str, Any]:
    """Return the run's result, with what the sandbox has refused in the case so far among its notes."""
    fields = run.to_json()
    if notes := with_warnings(fields.get("notes", []), case.warnings()):
        fields["notes"] = notes
    return fields


def _print_case(tally: Tally, *, as_json: bool, verbose: bool) -> None:
    if not as_json:
        common.console.print(describe_case(tally, verbose=verbose))
    elif tally.outcome == "fixed":
        common.errors.print(describe_case(tally))
    else:
        for line in [*flakiness(tally), *map(printable, tally.case.notes())]:
            common.errors.print(f"{one_line(tally.case.scenario.name)}: {line}")
    common.warn(tally.case.warnings())


def _counted(tally: Tally, task: Callable[[], Run]) -> tuple[Tally, Run]:
    return tally, task()
