"""The commands that do not search: `faultlab run`, `points`, `report`, `validate` and `schema`."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from faultlab import scenario as scenarios
from faultlab.cli import common
from faultlab.cli.common import Bar
from faultlab.history import reader
from faultlab.history.folders import SCENARIO_FILE
from faultlab.report.terminal import run_report
from faultlab.report.terminal.points import describe_points, points_json
from faultlab.report.terminal.run_report import describe_case, flakiness, publish, publish_unless_repeated
from faultlab.report.text import notes_to_show, one_line, printable, with_warnings
from faultlab.runner.baselines import without_faults
from faultlab.runner.case import Case, choose_seed, judged, stored_refusal
from faultlab.runner.result import Run
from faultlab.search.engine import explore
from faultlab.search.experiments import Outcome, outcome_of
from faultlab.search.repeat import Tally
from faultlab.wording import counted

_SUMMARY_WORDS = {
    "pass": "passed",
    "fail": "failed",
    "fixed": "failed",
    "skip": "skipped",
    "known": "known bug",
}
# Each line of --json names its run's folder, so passing runs are kept too. More than this would fill a disk.
_MOST_KEPT_FOR_JSON = 200


@common.with_scenario_options()
def run(
    options: common.ScenarioOptions,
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
        bool,
        typer.Option(
            "--verbose",
            "-v",
            help="Also show how the runs were made, and what happened in those that passed.",
        ),
    ] = False,
) -> None:
    """Run scenarios, or one program with the faults given here, and judge the runs."""
    drawn_seed = choose_seed()
    cases = [Case(scenario, out=out) for scenario in options.scenarios(fault or ())]
    tallies = [
        Tally(
            case,
            repeat,
            choose_seed(seed, case.scenario.seed, drawn_seed),
            jobs=jobs,
            prune=not as_json or (repeat or case.scenario.repeat) > _MOST_KEPT_FOR_JSON,
        )
        for case in cases
    ]
    interrupted = False
    try:
        _run_all(tallies, jobs, as_json=as_json, verbose=verbose)
    except KeyboardInterrupt:
        interrupted = True
        _print_unfinished(tallies, as_json=as_json, verbose=verbose)
    outcomes = [tally.outcome for tally in tallies if tally.counts]
    if outcomes and not as_json:
        counts = Counter(_SUMMARY_WORDS.get(outcome, outcome) for outcome in outcomes)
        summary = ", ".join(f"{count} {word}" for word, count in counts.most_common())
        common.console.print(f"\n{summary} (seed {tallies[0].job.seed})")
    raise typer.Exit(common.INTERRUPTED if interrupted else common.exit_code(outcomes))


def _run_all(tallies: list[Tally], jobs: int, *, as_json: bool, verbose: bool) -> None:
    planned = sum(tally.planned for tally in tallies)
    with Bar() as bar, contextlib.closing(explore(tallies, jobs)) as runs:
        for done, (tally, trial, finished) in enumerate(runs, 1):
            publish_unless_repeated(tally, trial, finished)
            bar.advance("running", done / planned)
            if as_json:
                with bar.aside():
                    common.print_json(_json(tally.case, finished) | ({} if trial.dir else {"dir": None}))
            if tally.is_finished:
                tally.job.finish()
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
        for line in [*flakiness(tally), *map(printable, notes_to_show(tally.notes(), verbose=verbose))]:
            common.errors.print(f"{one_line(tally.case.scenario.name)}: {line}")
    run_report.annotate_case(tally)
    common.warn(tally.case.warnings())


def _print_unfinished(tallies: list[Tally], *, as_json: bool, verbose: bool) -> None:
    common.errors.print("Interrupted. This is what was found so far.", style="yellow")
    unfinished = [tally for tally in tallies if not tally.is_finished]
    for tally in unfinished:
        if tally.counts.total():
            (common.errors if as_json else common.console).print(describe_case(tally, verbose=verbose))
    for tally in unfinished:
        common.warn(tally.case.warnings())


@common.with_scenario_options(without=("time_limit", "clock", "start_method"))
def points(
    options: common.ScenarioOptions, as_json: common.AsJson = False, out: common.Out = common.OUT
) -> None:
    """List the points that a fault-free run reaches."""
    outcomes: list[Outcome] = []
    for scenario in options.scenarios():
        tally = Tally(Case(without_faults(scenario), out=out), 1, survey=True)
        tally.run()
        run = tally.deciding
        publish(run)
        if as_json:
            for fields in points_json(run):
                common.print_json(fields)
        else:
            common.console.print(describe_points(run))
        if run.verdict != "pass":
            common.errors.print("The fault-free run did not pass, so points may be missing.\n")
            common.errors.print(describe_case(tally))
        else:
            for note in notes_to_show(tally.case.notes(), verbose=False):
                common.errors.print(printable(note), style="dim")
        common.warn(tally.case.warnings())
        outcomes.append(tally.outcome)
    raise typer.Exit(common.exit_code(outcomes))


def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER")],
    as_json: common.AsJson = False,
    verbose: common.Verbose = False,
) -> None:
    """Judge a stored run again, and write report.html and trace.json there."""
    from faultlab.report.html.page import write_files

    history = reader.read(folder)
    scenario = scenarios.load(folder / SCENARIO_FILE, check_files=False)[0]
    seconds = sum(launch.end for launch in history.launches)
    run = judged(scenario, history, folder, scenario.seed or 0, seconds)
    if run.verdict in ("fail", "invalid") and (refusal := stored_refusal(folder)):
        run = run._refused(refusal)
    write_files(scenario, history, run.judgement, folder)
    if as_json:
        common.print_json(run.to_json())
    else:
        common.console.print(run_report.describe(scenario, history, run.judgement, folder, verbose=verbose))
    raise typer.Exit(common.exit_code([outcome_of(run)]))


def validate(paths: Annotated[list[str], typer.Argument(metavar="SCENARIO...")]) -> None:
    """Check scenario files without running anything."""
    cases = scenarios.load_all(paths)
    for case in cases:
        if case.audit.only:
            from faultlab.audit.questions import questions_of

            questions_of(case)
    warnings = common.warn_of_unused_keys(cases)
    found = counted(warnings, "warning") if warnings else "no problems"
    common.console.print(f"{counted(len(cases), 'case')}, {found}")


def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    print(json.dumps(scenarios.schema(), indent=2))
