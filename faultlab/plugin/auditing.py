"""Implements `--fault-audit`, which makes each question of an audit a test."""

from __future__ import annotations

import shlex

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.plugin import options
from faultlab.plugin.exchange import attachment_of
from faultlab.plugin.running import end_as_ranks_did, warn
from faultlab.report import audits
from faultlab.report.terminal.audits import describe_audit
from faultlab.report.text import printable
from faultlab.runner.case import Case
from faultlab.scenario import Problem

# The questions of one case share its fault-free runs. Each xdist worker makes its own.
_JOBS = pytest.StashKey[dict[tuple[str, str], AuditedJob]]()


def ask(item: pytest.Item, case: Case, question: str) -> None:
    jobs = item.config.stash.setdefault(_JOBS, {})
    key = item.nodeid.partition("[")[0], case.scenario.name
    is_first = key not in jobs
    if is_first or case.function:  # A marked test has new fixtures for each question.
        jobs[key] = _job(item.config, case)
    audit = Audit(jobs[key], only=[question])
    warned = audit.warnings()  # The tests of earlier questions have shown these.
    audit.on_trial = audits.publish_run
    try:
        audit.run()
    finally:
        audits.publish_audit(audit)
        for warning in audit.warnings():
            if warning not in warned:
                warn(item, Problem(options.with_own_flags(warning)))
        attachment_of(item)["folders"].append(str(audit.folder))
        item.user_properties.append(("faultlab_report", printable(str(audit.folder / audits.AUDIT_PAGE))))
        item.user_properties += [
            ("faultlab_reproducer", printable(str(bug.reproducer))) for bug in audit.bugs
        ]
    nodeid = shlex.quote(item.nodeid.partition("[")[0])
    _judge(
        item,
        audit,
        question,
        f"pytest {nodeid} --fault-scenario" if case.function else "faultlab run",
        is_first,
    )


def _job(config: pytest.Config, case: Case) -> AuditedJob:
    return AuditedJob(
        case.scenario,
        out=case.out,
        seed=options.seed_for(config, case.scenario.seed),
        function=case.function,
        resume_args=config.getoption("fault_resume"),
        scratch=options.scratch_folders(config),
    )


def _judge(item: pytest.Item, audit: Audit, question: str, replay: str, is_first: bool) -> None:
    """Give the test its outcome. If the job cannot be audited, one test fails and the others are skipped."""
    job = audit.job
    if job.learned:
        end_as_ranks_did(job.learned.run)
    if job.blocker and (job.blocker.code == "skip" or not is_first):
        pytest.skip(printable(job.blocker.message))
    answer = next(answer for answer in audit.answers() if answer.question == question)
    if job.blocker or audit.outcome in ("fail", "error") or (audit.trials and answer.status == "not tested"):
        pytest.fail(describe_audit(audit, replay=replay).plain, pytrace=False)
    if answer.status == "not tested":
        pytest.skip(printable(f"not tested: {answer.detail}"))
    for bug in audit.bugs:
        warn(
            item, Problem(f"{question}: {bug.symptom.message}; replay: {audits.replay_command(bug, replay)}")
        )
    for reason in answer.untested:
        warn(item, Problem(f"{question}: {reason}"))
