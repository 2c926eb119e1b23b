"""A launch's final state against that of the fault-free runs, worked out once for all checks."""

from __future__ import annotations

import weakref

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import Untested
from faultlab.protocol.points import path_of
from faultlab.training.job import Job, has_succeeded
from faultlab.training.reference import NOT_COMPARABLE, Comparison, Reference, reference_from

RELAUNCH_SKIPPED = Untested("relaunch-skipped", "`resumes` was not tested: the relaunch was skipped")
NOTHING_TO_RESUME = Untested(
    "nothing-to-resume", "`resumes` was not tested: the job finished without a restart"
)

_comparisons: weakref.WeakKeyDictionary[LaunchFacts, Comparison | str] = weakref.WeakKeyDictionary()


def comparison_of(facts: LaunchFacts) -> Comparison | str:
    """Of the job up to and including this launch; or else the doubt."""
    if facts not in _comparisons:
        _comparisons[facts] = _compare(facts)
    return _comparisons[facts]


def job_of(facts: LaunchFacts) -> Job:
    """Up to and including this launch, with the fault-free run if there is one."""
    comparison = comparison_of(facts)
    launches = [one.launch for one in (*facts.earlier, facts)]
    return Job(launches) if isinstance(comparison, str) else comparison.job


def _compare(facts: LaunchFacts) -> Comparison | str:
    reference = reference_from(facts.baselines, facts.first_of_series.launch.number)
    if isinstance(reference, str):
        return reference
    job = Job([one.launch for one in (*facts.earlier, facts)], reference.job)
    if not facts.scenario.copy_cwd and (path := _shared_checkpoint(job, reference)):
        return (
            f"{NOT_COMPARABLE}: a fault-free run loaded {path}, which another run had saved; "
            "keep checkpoints in ${workdir}, or set `copy_cwd: true`"
        )
    return reference.compare(job)


def _shared_checkpoint(job: Job, reference: Reference) -> str | None:
    """A fault-free run that finds another's checkpoint is no uninterrupted run."""
    saved = {
        path
        for one in (job, *reference.jobs)
        for save in one.saves
        for file in save.files
        for path in (file.path, path_of(file.write.op))
        if save.step
    }
    reads = (read for one in reference.jobs for read in one.folder.reads)
    return next((r.path for r in reads if r.path in saved and not (r.file or r.call.failure)), None)


def has_restarted(facts: LaunchFacts) -> bool:
    return any(process.attempt > 1 for process in facts.launch.ranks)


def needs_relaunch(facts: LaunchFacts) -> bool:
    """Whether `resumes` finds the job unfinished. One that saves and exits 0 at a pre-emption is."""
    if not (facts.expect.resumes and facts.played_out) or facts.launch.clock.cut_short:
        return False
    if not has_succeeded(facts.launch):
        return True
    if isinstance(comparison := comparison_of(facts), str):
        return False
    return comparison.is_short if has_restarted(facts) else bool(comparison.differences)
