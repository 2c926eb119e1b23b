"""`faultlab run`"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import typer

from faultlab.cli import common
from faultlab.report.cases import describe_case, publish
from faultlab.runner.case import Case, draw_seed
from faultlab.runner.result import Run
from faultlab.search.batch import as_finished
from faultlab.search.repeat import Tally

_WORDS = {"pass": "passed", "fail": "failed", "mended": "failed", "skip": "skipped", "known": "known bug"}


def run(
    words: common.Words,
    ranks: common.Ranks = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="YAML", help="A fault, such as '{do: kill, rank: 1, at: step}'. Repeatable."),
    ] = None,
    repeat: Annotated[int | None, typer.Option(min=1, help="Runs of each case.")] = None,
    jobs: common.Jobs = 1,
    seed: common.Seed = None,
    as_json: common.AsJson = False,
    out: common.Out = common.OUT,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show what happened in passing runs too.")
    ] = False,
) -> None:
    """Run scenarios, or one program with the faults given here, and judge the runs."""
    drawn = draw_seed()
    cases = [Case(scenario, out=out) for scenario in common.scenarios_from(words, ranks, fault)]
    tallies = [
        Tally(case, repeat, drawn if seed is None and case.scenario.seed is None else seed) for case in cases
    ]
    tasks = (functools.partial(_counted, tally, task) for tally in tallies for task in tally.tasks())
    for tally, finished in as_finished(tasks, jobs):
        tally.add(finished)
        publish(finished)
        if as_json:
            common.print_json(finished.to_json())
        if tally.counts.total() == tally.planned and (not as_json or tally.outcome == "mended"):
            (common.errors if as_json else common.console).print(describe_case(tally, verbose=verbose))
    outcomes = [tally.outcome for tally in tallies]
    if not as_json:
        counts = Counter(_WORDS.get(outcome, outcome) for outcome in outcomes)
        summary = ", ".join(f"{count} {word}" for word, count in counts.most_common())
        common.console.print(f"\n{summary} (seed {tallies[0].seed})")
    raise typer.Exit(common.exit_code(outcomes))


def _counted(tally: Tally, task: Callable[[], Run]) -> tuple[Tally, Run]:
    return tally, task()
