"""Gives a symptom its line to change, where the history shows what happened and only the source shows where.

Such a line is a statement that makes no observed call: an assignment, a test, a `return` or a sort.
"""

from __future__ import annotations

from collections.abc import Iterable

from faultlab.audit import evidence, statements, symptoms
from faultlab.audit.profile import Profile
from faultlab.audit.statements import Source
from faultlab.audit.stop_flags import StopFlag
from faultlab.checks import lost_state, samples
from faultlab.checks.analysis.stray_calls import stack_of
from faultlab.findings import Finding
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.protocol.variables import last_part
from faultlab.runner.result import Run
from faultlab.search.experiments import Symptom
from faultlab.training.model import Training


def with_line(profile: Profile, run: Run, symptom: Symptom) -> Symptom:
    site = None if symptom.cause else _of_sigterm(profile, run, symptom)
    if symptom.findings and not (symptom.cause or site):
        site = _of_finding(profile, run, symptom.findings[0])
    return evidence.blaming(symptom, site) if site else symptom


def _of_sigterm(profile: Profile, run: Run, symptom: Symptom) -> Site | None:
    if symptom.code not in (
        "ranks-disagree-on-sigterm",
        "grace-exceeded",
        "false-success",
        "exit-0-after-saving",
    ):
        return None
    launch = symptoms.faulty_launch(run)
    faults = run.scenario.launches()[launch.number - 1].faults
    if not launch.firings or (fault := faults[launch.firings[0].index]).do != "preempt":
        return None
    handlers = (each for rank in profile.launch.ranks for each in rank.signal_handlers)
    installs = _in_source(profile.run, (each.site for each in handlers if each.signal == fault.signal))
    flag = StopFlag(_source(profile, run), installs)
    if symptom.code == "ranks-disagree-on-sigterm":
        return flag.test_without_agreement()
    if symptom.code == "grace-exceeded":
        return flag.sleep_beyond(fault.grace)
    return None if evidence.dropped_status(launch) else flag.exit_with_0()


def _of_finding(profile: Profile, run: Run, finding: Finding) -> Site | None:
    if finding.code == "leaked-process":
        leaks = run.history.launches[finding.launch - 1].leaks
        return statements.process_start(_source(profile, run), [leak.command for leak in leaks])
    if finding.code == "ranks-share-samples":
        source = _source(profile, run)
        return source.only(source.calls_of("DistributedSampler"))
    if finding.clue == "rates differ":
        return statements.rate_assignment(_source(profile, run))
    if finding.clue == "sorted as text":
        return statements.choice_by_text(_source(profile, run))
    if not (profile.reference and finding.code in ("samples", "state-not-restored")):
        return None
    training = Training(run.history.launches, profile.reference.first)
    if finding.code == "samples":
        if not samples.skips_in_later_pass(training, profile.reference.runs):
            return None
        fetches = _in_source(profile.run, {call.site for call in profile.launch.calls if call.op == "batch"})
        return statements.batch_dropping(_source(profile, run), fetches)
    loss = lost_state.loss_behind(finding, profile.reference.compare(training))
    if not (loss and loss.overwritten):
        return None
    name, text = loss.overwritten
    return statements.reset(_source(profile, run), last_part(name), text)


def _in_source(run: Run, sites: Iterable[Site | None]) -> list[Site]:
    return evidence.in_users_folder(run, [site for site in sites if site and is_users(site.file)])


def _source(profile: Profile, run: Run) -> Source:
    """Return the files from which the job has made a call, with no fault or in this run."""
    files = []
    for each in (profile.run, run):
        ranks = [rank for launch in each.history.launches for rank in launch.ranks]
        calls = {call.form: call for rank in ranks for call in rank.calls}.values()
        sites = {site for call in calls for site in stack_of(call)}
        handlers = [handler.site for rank in ranks for handler in rank.signal_handlers]
        files += [site.file for site in _in_source(each, [*sites, *handlers])]
    return Source(sorted(files))
