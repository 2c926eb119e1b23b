"""The command `faultlab audit`. It imports its own code late, so that the other commands start fast."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated

import typer

from faultlab.cli import common
from faultlab.cli.progress import run_with_progress
from faultlab.runner.case import choose_seed
from faultlab.search.scope import parse_budget

if TYPE_CHECKING:
    from faultlab.audit.audit import Audit

_MOST_JOBS_UNASKED = 8


@common.with_scenario_options()
def audit(
    options: common.ScenarioOptions,
    resume: Annotated[
        str | None, typer.Option(metavar="ARGS", help="Arguments that make the job resume from a checkpoint.")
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
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 for a warning too.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", min=1, max=256, help="Runs at the same time.  [default: one a core, up to 8]"
        ),
    ] = None,
    seed: common.Seed = None,
    as_json: common.AsJson = False,
    out: common.Out = common.OUT,
) -> None:
    """Find a job's bugs with no scenario: learn what it does, and try the faults that end real jobs."""
    from faultlab.audit.audit import Audit
    from faultlab.audit.job import AuditedJob
    from faultlab.audit.questions import questions_in
    from faultlab.report.audits import summary_json

    questions = questions_in(only or ())
    budget_s = None if budget is None else parse_budget(budget)
    jobs = jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS_UNASKED)
    audited_jobs = [
        AuditedJob(scenario, out=out, seed=choose_seed(seed, scenario.seed), resume_args=resume)
        for scenario in options.scenarios(is_search=True)
    ]
    audits = []
    for job in audited_jobs:
        audits.append(Audit(job, only=questions, jobs=jobs, budget_s=budget_s, strict=strict))
        _run(audits[-1], as_json)
        if audits[-1].interrupted:
            break
    if as_json:
        common.print_json(summary_json(audits))
    outcomes = [finished.outcome for finished in audits]
    raise typer.Exit(common.INTERRUPTED if audits[-1].interrupted else common.exit_code(outcomes))


def _run(audit: Audit, as_json: bool) -> None:
    from faultlab.report import audits
    from faultlab.report.terminal.audits import announcement, describe_audit

    audit.on_trial = audits.publish_run
    try:
        run_with_progress(audit, None if as_json else f"audit of {audit.name}", announcement)
    finally:
        audits.publish_audit(audit)
        common.warn(audit.warnings())
        if as_json:
            for bug in audit.bugs:
                common.print_json(audits.bug_json(audit, bug))
        else:
            common.console.print(describe_audit(audit))
