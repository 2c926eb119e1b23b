"""The commands `faultlab audit`, `sweep` and `hunt`.

Each imports its own code late, so that the other commands start fast.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from faultlab.cli import common
from faultlab.cli.arguments import ProgramCommand
from faultlab.cli.common import run_with_progress
from faultlab.report.text import printable
from faultlab.runner.case import Case, choose_seed
from faultlab.scenario import AuditFlags, Scenario, limits
from faultlab.scenario.loader import DEFAULT_FILE
from faultlab.search.arrivals import HUNT_ACTIONS, SWEEP_ACTIONS, parse_budget, scope_of
from faultlab.search.engine import Search

if TYPE_CHECKING:
    from faultlab.audit.audit import Audit

_MOST_JOBS_UNASKED = 8
_HUNT_S = 60.0
_MOST_RUNS = 10**8

At = Annotated[
    list[str] | None,
    typer.Option(metavar="POINT,...", help="Only these points.  [default: all that the program reaches]"),
]


class AuditCommand(ProgramCommand):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """List the questions. Only `--help` pays for their imports."""
        from faultlab.audit.questions import QUESTIONS, summary_of

        with formatter.section("Questions"):
            formatter.write_dl([(question, summary_of(question)) for question in QUESTIONS])


@common.with_scenario_options(without=["storage"], default_file=DEFAULT_FILE)
def audit(
    options: common.ScenarioOptions,
    resume: Annotated[
        str | None,
        typer.Option(
            metavar="ARGS",
            help="Arguments that make the job resume, in single quotes. They may hold ${checkpoint} and "
            "${step}.  [default: found from the job's options]",
        ),
    ] = None,
    saves: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Stop a job that goes on soon after its Nth save.  [default: 3, unless the job is short]",
        ),
    ] = None,
    storage: Annotated[
        common.StorageChoice | None,
        typer.Option(help="The disks that the job's nodes really have.  [default: try all three]"),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="QUESTION,...", help="Ask only these.  [default: all]")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="DURATION", help="Time for each job.  [default: until each point is tried once]"
        ),
    ] = None,
    strict: Annotated[
        bool | None, typer.Option("--strict/--no-strict", help="Exit with 1 for a warning too.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs",
            "-j",
            min=1,
            max=limits.JOBS,
            help="Runs at the same time.  [default: one a core, up to 8]",
        ),
    ] = None,
    save_as: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="First write the job and these options to this file."
        ),
    ] = None,
    seed: common.Seed = None,
    as_json: common.AsJson = False,
    out: common.Out = common.OUT,
    verbose: common.Verbose = False,
) -> None:
    """Find a job's bugs with no scenario: learn what it does, and try the faults that end real jobs.

    With no argument, this reads faultlab.yaml. A flag replaces what the file says.
    """
    from faultlab.audit.audit import Audit
    from faultlab.audit.job import AuditedJob
    from faultlab.audit.questions import questions_in, questions_of
    from faultlab.report.audits import summary_json

    given = {"resume": resume, "saves": saves, "only": only or None, "for": budget, "strict": strict}
    cluster = {
        "storage": storage and storage.value,
        "scheduler": options.scheduler and options.scheduler.value,
    }
    flags = AuditFlags.parse(given | cluster | {"jobs": jobs})
    questions_in(flags.settings.only)
    scenarios = options.scenarios(is_search=True)
    scenarios = [flags.apply(each if seed is None else each.replace(seed=seed)) for each in scenarios]
    if save_as:
        scenarios = [_saved(scenarios, save_as)]
    planned = [
        (AuditedJob(each, out=out, seed=choose_seed(each.seed)), questions_of(each)) for each in scenarios
    ]
    audits = []
    for job, questions in planned:
        settings = job.as_written.audit
        at_once = settings.jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS_UNASKED)
        audits.append(
            Audit(job, only=questions, jobs=at_once, budget_s=settings.budget_s, strict=settings.strict)
        )
        _run_audit(audits[-1], as_json, verbose)
        if audits[-1].interrupted:
            break
    if as_json:
        common.print_json(summary_json(audits))
    outcomes = [finished.outcome for finished in audits]
    raise typer.Exit(common.INTERRUPTED if audits[-1].interrupted else common.exit_code(outcomes))


def _saved(scenarios: list[Scenario], file: Path) -> Scenario:
    from faultlab.scenario.saving import describe_saved, save

    scenario = save(scenarios, file)
    common.errors.print(printable(describe_saved(scenario, file)))
    return scenario


def _run_audit(audit: Audit, as_json: bool, verbose: bool) -> None:
    from faultlab.report import audits

    audit.on_trial = audits.publish_run
    try:
        run_with_progress(audit, None if as_json else f"audit of {audit.name}", audits.announcement)
    finally:
        audits.publish_audit(audit)
        common.warn(audits.warnings(audit))
        if as_json:
            for bug in audit.bugs:
                common.print_json(audits.bug_json(audit, bug))
        else:
            common.console.print(audits.describe_audit(audit, verbose=verbose))


def _actions(default: tuple[str, ...]) -> Any:
    return typer.Option(metavar="ACTION,...", help=f"The actions to try.  [default: {','.join(default)}]")


@common.with_scenario_options()
def sweep(
    options: common.ScenarioOptions,
    do: Annotated[list[str] | None, _actions(SWEEP_ACTIONS)] = None,
    at: At = None,
    full: Annotated[
        bool, typer.Option("--full", help="Do not merge similar ranks or loop iterations.")
    ] = False,
    jobs: common.Jobs = 1,
    seed: common.Seed = None,
    as_json: common.AsJson = False,
    out: common.Out = common.OUT,
    verbose: common.Verbose = False,
) -> None:
    """Try each action before and after each point, on each rank."""
    from faultlab.search import sweep as sweeping

    scope = scope_of(do or (), at or (), SWEEP_ACTIONS, full=full)
    start = functools.partial(sweeping.sweep, scope=scope, jobs=jobs)
    _search_each_case(options, start, seed, as_json, out, verbose)


@common.with_scenario_options()
def hunt(
    options: common.ScenarioOptions,
    do: Annotated[list[str] | None, _actions(HUNT_ACTIONS)] = None,
    at: At = None,
    budget: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Time for each case.  [default: 60s]")
    ] = None,
    runs: Annotated[int | None, typer.Option(min=1, max=_MOST_RUNS, help="Runs for each case.")] = None,
    jobs: common.Jobs = 1,
    seed: common.Seed = None,
    as_json: common.AsJson = False,
    out: common.Out = common.OUT,
    verbose: common.Verbose = False,
) -> None:
    """Try schedules of several faults and small delays, and shrink those that fail."""
    # Without this, Hypothesis would leave its caches in the user's folder.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(out.resolve() / ".hypothesis"))
    from faultlab.search import hunt as hunting

    scope = scope_of(do or (), at or (), HUNT_ACTIONS)
    budget_s = None if runs else _HUNT_S
    if budget is not None:
        budget_s = parse_budget(budget, "--for")
    start = functools.partial(hunting.hunt, scope=scope, jobs=jobs, budget_s=budget_s, runs=runs)
    _search_each_case(options, start, seed, as_json, out, verbose)


def _search_each_case(
    options: common.ScenarioOptions,
    start: Callable[..., Search],
    seed: int | None,
    as_json: bool,
    out: Path,
    verbose: bool,
) -> None:
    from faultlab.report.searches import announcement, publish_search, summary_json, title

    cases = [Case(scenario, out=out) for scenario in options.scenarios(is_search=True)]
    drawn_seed, summaries = choose_seed(), []
    for case in cases:
        search = start(case, seed=choose_seed(seed, case.scenario.seed, drawn_seed))
        try:
            run_with_progress(search, None if as_json else title(search), announcement)
        finally:
            publish_search(search)
            _print(search, as_json, verbose)
        summaries.append(summary_json(search))
        if search.interrupted:
            break
    if as_json:
        totals = {key: sum(summary[key] for summary in summaries) for key in ("runs", "failures")}
        common.print_json({"summary": totals, "cases": summaries})
    outcomes = [summary["verdict"] for summary in summaries]
    raise typer.Exit(common.INTERRUPTED if search.interrupted else common.exit_code(outcomes))


def _print(search: Search, as_json: bool, verbose: bool) -> None:
    from faultlab.report.searches import bug_json, describe_search, reasons

    common.warn(search.warnings())
    if not as_json:
        common.console.print(describe_search(search, verbose=verbose))
        return
    for reason in reasons(search):
        common.errors.print(printable(f"{search.name}: {reason}"))
    for bug in search.bugs:
        common.print_json(bug_json(bug))
