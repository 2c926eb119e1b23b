"""Implements `--fault-audit`, in which each question of each case is one test.

The tests are the same with and without xdist. A worker that has no test left becomes a spare worker: it runs
the test of a question that another worker owns, makes some of that question's runs, and reports nothing to
pytest. `faultlab.audit.sharing` describes how the runs are shared.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.audit.questions import questions_of
from faultlab.audit.sharing import OwnedAudit, Share, SpareAudit
from faultlab.plugin import desk, options
from faultlab.plugin.exchange import attachment_in, attachment_of, exchange_of
from faultlab.plugin.running import (
    IS_SPARE,
    end_as_ranks_did,
    name_of_case,
    place_of,
    record_warning,
    replay_command,
    warn,
)
from faultlab.report import audits
from faultlab.report.text import printable
from faultlab.runner.case import Case
from faultlab.scenario import Problem, Scenario

# The questions of one case share its fault-free runs. Each xdist worker makes its own.
_JOBS = pytest.StashKey[dict[str, AuditedJob]]()


class SpareWorker:
    """The hook that keeps an xdist worker busy after its last test."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            result = yield
            if not (session.shouldfail or session.shouldstop):
                _join_questions(session)
            return result
        finally:
            if line := desk.connect(session.config):
                line.close()


class IdleAcceptances:
    """The hooks that warn of an entry of `audit.accept` if no question of its case has matched it."""

    def __init__(self) -> None:
        self._idle: dict[str, dict[int, tuple[str, str, int]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := attachment_in(report).get("idle_acceptances"):
            case, entries = found
            idle = self._idle.setdefault(case, entries)
            self._idle[case] = {index: entry for index, entry in idle.items() if index in entries}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for entries in self._idle.values():
            for text, file, line in entries.values():
                record_warning(session.config.hook, text, file, line)


def _join_questions(session: pytest.Session) -> None:
    items = {item.nodeid: item for item in session.items}
    with contextlib.suppress(EOFError):  # The controller has ended.
        while (line := desk.connect(session.config)) and (test := line.ask("join")):
            items[test].stash[IS_SPARE] = True
            runtestprotocol(items[test], log=False)


class _Team:
    """Implements `faultlab.audit.sharing.Team` for one test, through the desk."""

    def __init__(self, item: pytest.Item, line: desk.Line, job_name: str) -> None:
        self._worker: dict[str, Any] = item.config.workerinput  # type: ignore[attr-defined]
        self._line, self._test, self._job_name = line, item.nodeid, job_name
        self._out, self._exchange = options.out_folder(item.config).resolve(), exchange_of(item.config)
        self.name: str = self._worker["workerid"]
        self.root = str(item.config.rootpath)

    def invite(self, job: AuditedJob) -> None:
        self._line.tell("invite", self._test, self._job_name, job.runs_at_once(self._worker["workercount"]))

    def offer(self, keys: list[str]) -> None:
        self._line.tell("offer", self._test, keys)

    def claim(self, key: str) -> bool:
        return bool(self._line.ask("claim", self._test, key))

    def collect(self) -> list[Share]:
        return list(self._line.ask("collect", self._test))

    def withdraw(self) -> None:
        self._line.tell("withdraw", self._test)

    def deliver(self, audit: SpareAudit) -> None:
        share, host = audit.share(), self._exchange.host
        packed = host and host.pack(_folders_of(audit))
        self._line.tell("deliver", self._test, host.moves.applied_to(share) if host else share, packed)

    def export_path(self, path: Path) -> str:
        """Return the path that a file will have below the controller's folder of runs."""
        host = self._exchange.host
        return str(Path(host.mirror if host else "", path.relative_to(self._out)))

    def import_path(self, name: str) -> Path:
        host = self._exchange.host
        return (host.controllers_out if host else self._out) / name


def ask(item: pytest.Item, case: Case, question: str) -> None:
    config, name = item.config, name_of_case(item, case)
    scenario = options.audit_flags(config).apply(case.scenario)
    if question not in (questions := questions_of(scenario)):  # Another case of the marked test asks it.
        pytest.skip("`audit.only` leaves this question out")
    jobs = config.stash.setdefault(_JOBS, {})
    is_first = name not in jobs
    if is_first or case.function:  # A marked test has new fixtures for each question.
        jobs[name] = _job(config, case, scenario)
        desk.take_turns_on_host(config, jobs[name], name)
    team = _Team(item, line, name) if (line := desk.connect(config)) else None
    if IS_SPARE in item.stash:
        assert team
        spare = SpareAudit(jobs[name], question, team)
        spare.on_trial = audits.publish_run
        spare.run(confirm=False)
        team.deliver(spare)
        return
    settings = scenario.audit
    keys: dict[str, Any] = {
        "budget_s": settings.budget_s,
        "share": 1 / len(questions),
        "strict": settings.strict,
    }
    audit = (
        OwnedAudit(jobs[name], question, team, **keys) if team else Audit(jobs[name], only=[question], **keys)
    )
    try:
        _run(item, audit)
    finally:
        if team:  # If the audit has raised, spare workers may still be waiting for its offer.
            team.withdraw()
    idle = audit.idle_acceptances()
    entries = {index: (problem.message, *place_of(item, problem)) for index, problem in idle.items()}
    attachment_of(item)["idle_acceptances"] = name, entries
    _judge_answer(item, audit, question, replay_command(item, case), is_first)


def _job(config: pytest.Config, case: Case, scenario: Scenario) -> AuditedJob:
    return AuditedJob(
        scenario,
        out=case.out,
        seed=options.seed_for(config, case.scenario.seed),
        function=case.function,
        scratch=options.scratch_folders(config),
    )


def _folders_of(audit: Audit) -> list[str]:
    """The runs of all audits of a job lie in the folder of its first."""
    return [str(folder) for folder in dict.fromkeys([audit.folder, audit.job.case.out])]


def _run(item: pytest.Item, audit: Audit) -> None:
    warned = audit.warnings()  # The tests of earlier questions have shown these.
    audit.on_trial = audits.publish_run
    try:
        audit.run()
    finally:
        audits.publish_audit(audit)
        for warning in audit.warnings():
            if warning not in warned:
                warn(item, Problem(options.with_own_flags(warning)))
        attachment_of(item)["folders"] += _folders_of(audit)
        item.user_properties.append(("faultlab_report", printable(str(audit.folder / audits.AUDIT_PAGE))))
        item.user_properties += [
            ("faultlab_reproducer", printable(str(bug.reproducer))) for bug in audit.bugs
        ]


def _judge_answer(item: pytest.Item, audit: Audit, question: str, replay: str, is_first: bool) -> None:
    """Give the test its outcome. If the job cannot be audited, one test fails and the others are skipped."""
    job = audit.job
    if job.learned:
        end_as_ranks_did(job.learned.run)
    if job.blocker and (job.blocker.code == "skip" or not is_first):
        pytest.skip(printable(job.blocker.message))
    answer = next(answer for answer in audit.answers() if answer.question == question)
    is_untested = answer.is_open or (audit.trials and answer.status == "not tested")
    if job.blocker or audit.outcome in ("fail", "error") or is_untested:
        report = audits.describe_audit(audit, replay=replay, verbose=options.is_verbose(item.config))
        pytest.fail(report.plain, pytrace=False)
    if answer.status == "not tested":
        pytest.skip(printable(f"not tested: {answer.detail}"))
    for bug in audit.bugs:
        text = f"{audits.label(bug)}: {bug.symptom.message}; replay: {audits.replay_command(bug, replay)}"
        if (why := audit.reason_to_accept(bug)) is not None:
            text = f"accepted[{bug.symptom.public_code}]: {bug.symptom.title}; reason: {why}"
        warn(item, Problem(text))
    for reason in answer.untested:
        warn(item, Problem(f"{question}: {reason}"))
