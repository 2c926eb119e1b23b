"""`--fault-audit`: each question of an audit as a test."""

from __future__ import annotations

import shlex

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.subject import Subject
from faultlab.plugin import options
from faultlab.plugin.exchange import attachment_of
from faultlab.plugin.running import end_as_ranks_did, warn
from faultlab.report import audits
from faultlab.report.terminal.audits import describe_audit
from faultlab.report.text import printable
from faultlab.runner.case import Case
from faultlab.scenario import Problem

# The questions of one case share its fault-free runs. Each xdist worker makes its own.
_SUBJECTS = pytest.StashKey[dict[tuple[str, str], Subject]]()


def ask(item: pytest.Item, case: Case, question: str) -> None:
    subjects, key = (
        item.config.stash.setdefault(_SUBJECTS, {}),
        (item.nodeid.partition("[")[0], case.scenario.name),
    )
    is_first = key not in subjects
    if is_first or case.function:  # a marked test has new fixtures for each question
        subjects[key] = _subject(item.config, case)
    audit = Audit(subjects[key], only=[question])
    warned = subjects[key].warnings()  # in the tests of earlier questions
    audit.on_run = audits.publish_run
    try:
        audit.run()
    finally:
        audits.publish_audit(audit)
        for warning in audit.subject.warnings():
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


def _subject(config: pytest.Config, case: Case) -> Subject:
    return Subject(
        case.scenario,
        out=case.out,
        seed=options.seed_for(config, case.scenario.seed),
        function=case.function,
        resume_args=config.getoption("fault_resume"),
        scratch=options.scratch_folders(config),
    )


def _judge(item: pytest.Item, audit: Audit, question: str, replay: str, is_first: bool) -> None:
    """What keeps a job from being audited fails one test. A question that does not apply to it is skipped."""
    subject = audit.subject
    if subject.learned:
        end_as_ranks_did(subject.learned.run)
    if subject.obstacle and (subject.profiler.is_skipped or not is_first):
        pytest.skip(printable(subject.obstacle))
    answer = next(answer for answer in audit.answers() if answer.question == question)
    if (
        subject.obstacle
        or audit.outcome in ("fail", "error")
        or (audit.results and answer.status == "not tested")
    ):
        pytest.fail(describe_audit(audit, replay=replay).plain, pytrace=False)
    if answer.status == "not tested":
        pytest.skip(printable(f"not tested: {answer.detail}"))
    for bug in audit.bugs:
        warn(
            item, Problem(f"{question}: {bug.symptom.message}; replay: {audits.replay_command(bug, replay)}")
        )
    for gap in answer.gaps:
        warn(item, Problem(f"{question}: {gap}"))
