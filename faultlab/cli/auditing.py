"""`faultlab audit`"""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Annotated

import typer

from faultlab.cli import common
from faultlab.cli.progress import Bar
from faultlab.runner.case import choose_seed
from faultlab.search.scope import parse_budget

if TYPE_CHECKING:
    from faultlab.audit.audit import Audit

_MOST_JOBS_UNASKED = 8


def audit(
    words: common.Words,
    ranks: common.Ranks = None,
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
    time_limit: common.TimeLimit = None,
    clock: common.Clock = None,
    gpus: common.Gpus = None,
    start_method: common.StartMethod = None,
    allow_write: common.AllowWrite = None,
    allow_network: common.AllowNetwork = None,
    no_sandbox: common.NoSandbox = False,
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
    from faultlab.audit.questions import questions_in
    from faultlab.audit.subject import Subject
    from faultlab.report.audits import summary_json

    questions = questions_in(only or ())
    budget_s = None if budget is None else parse_budget(budget)
    jobs = jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS_UNASKED)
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
    subjects = [
        Subject(one, out=out, seed=choose_seed(seed, one.seed), resume_args=resume) for one in scenarios
    ]
    audits = []
    for subject in subjects:
        audits.append(Audit(subject, only=questions, jobs=jobs, budget_s=budget_s, strict=strict))
        _run(audits[-1], as_json)
        if audits[-1].interrupted:
            break
    if as_json:
        common.print_json(summary_json(audits))
    raise typer.Exit(
        common.INTERRUPTED if audits[-1].interrupted else common.exit_code([one.outcome for one in audits])
    )


def _run(audit: Audit, as_json: bool) -> None:
    from faultlab.report import audits
    from faultlab.report.terminal.audits import announcement, describe_audit

    try:
        with (
            contextlib.suppress(KeyboardInterrupt),
            Bar(None if as_json else f"audit of {audit.name}") as bar,
        ):
            audit.progress, audit.on_run = bar.advance, audits.publish_run
            audit.on_bug = lambda bug: bar.say(announcement(bug))
            audit.run()
    finally:
        audits.publish_audit(audit)
        common.warn(audit.subject.warnings())
        if as_json:
            for bug in audit.bugs:
                common.print_json(bug.to_json())
        else:
            common.console.print(describe_audit(audit))
