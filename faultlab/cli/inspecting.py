"""The commands `faultlab points`, `report`, `validate` and `schema`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from faultlab import scenario as scenarios
from faultlab.cli import common
from faultlab.history import reader
from faultlab.history.folders import SCENARIO_FILE
from faultlab.report.terminal import run_report
from faultlab.report.terminal.points import describe_points, points_json
from faultlab.report.terminal.run_report import describe_case, publish
from faultlab.report.text import printable
from faultlab.runner.baselines import without_faults
from faultlab.runner.case import Case, judged, stored_refusal
from faultlab.search.outcomes import Outcome, outcome_of
from faultlab.search.repeat import Tally
from faultlab.wording import counted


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
            for note in tally.case.notes():
                common.errors.print(printable(note), style="dim")
        common.warn(tally.case.warnings())
        outcomes.append(tally.outcome)
    raise typer.Exit(common.exit_code(outcomes))


def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER")], as_json: common.AsJson = False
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
        common.console.print(run_report.describe(scenario, history, run.judgement, folder))
    raise typer.Exit(common.exit_code([outcome_of(run)]))


def validate(paths: Annotated[list[str], typer.Argument(metavar="SCENARIO...")]) -> None:
    """Check scenario files without running anything."""
    cases = scenarios.load_all(paths)
    warnings = common.warn_of_unused_keys(cases)
    found = counted(warnings, "warning") if warnings else "no problems"
    common.console.print(f"{counted(len(cases), 'case')}, {found}")


def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    print(json.dumps(scenarios.schema(), indent=2))
