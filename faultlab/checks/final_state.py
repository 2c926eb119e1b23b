"""A launch's final state against that of the fault-free runs, worked out once for all checks.

The words for a final state that differs.

What a recovery cost.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import ResumeCost, Untested
from faultlab.grouping import grouped
from faultlab.history.model import Process
from faultlab.protocol.points import COLLECTIVES, path_of
from faultlab.training import causes
from faultlab.training.files import Change, Read
from faultlab.training.model import Training, has_succeeded
from faultlab.training.reference import Comparison, Reference, not_compared, reference_from
from faultlab.wording import counted, describe_ranks

RELAUNCH_SKIPPED = Untested("relaunch-skipped", "`resumes` was not tested: the relaunch was skipped")
NOTHING_TO_RESUME = Untested(
    "nothing-to-resume", "`resumes` was not tested: the job finished without a restart"
)

_comparisons: weakref.WeakKeyDictionary[LaunchFacts, Comparison | Untested] = weakref.WeakKeyDictionary()


def comparison_of(facts: LaunchFacts) -> Comparison | Untested:
    """Of the job up to and including this launch; or else the doubt."""
    if facts not in _comparisons:
        _comparisons[facts] = _compare(facts)
    return _comparisons[facts]


def training_of(facts: LaunchFacts) -> Training:
    """Up to and including this launch, with the fault-free run if there is one."""
    comparison = comparison_of(facts)
    launches = [one.launch for one in (*facts.earlier, facts)]
    return Training(launches) if isinstance(comparison, Untested) else comparison.job


def _compare(facts: LaunchFacts) -> Comparison | Untested:
    reference = reference_from(facts.baselines, facts.first_of_series.launch.number)
    if isinstance(reference, Untested):
        return reference
    job = Training([one.launch for one in (*facts.earlier, facts)], reference.job)
    if not facts.scenario.copy_cwd and (path := _shared_checkpoint(job, reference)):
        return not_compared(
            "shared-checkpoint",
            f"a fault-free run loaded {path}, which another run had saved; "
            "keep checkpoints in ${workdir}, or set `copy_cwd: true`",
        )
    return reference.compare(job)


def _shared_checkpoint(job: Training, reference: Reference) -> str | None:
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
    if not (facts.expect.resumes and facts.ran_as_written) or facts.launch.clock.cut_short:
        return False
    if not has_succeeded(facts.launch):
        return True
    if isinstance(comparison := comparison_of(facts), Untested):
        return False
    return comparison.is_short if has_restarted(facts) else bool(comparison.differences)


CHECK_STEPS_FIRST = "Compare the loaded step count with the total before the first step, and not after it."
_MOST_DIFFERENCES = 2
_MOST_FILES = 8


def first_difference(comparison: Comparison) -> str:
    """Such as "Linear.weight on rank 0 first differs after step 3"."""
    job, reference = comparison.job, comparison.reference
    if comparison.went_past_end:
        extra = counted(job.steps - reference.job.steps, "more step")
        return f"it took {extra}, although it had finished after step {reference.job.steps}"
    if not comparison.is_short:
        if departure := causes.first_departure(job, reference.jobs):
            return f"{departure.tensor} on rank {departure.rank[1]} first differs after step {departure.step}"
        is_in_tensors = comparison.differences and comparison.differences[0].part.kind == "tensor"
        if is_in_tensors and (found := reference.first_differing_save(job)):
            step, difference = found
            writer = f", as {difference.file.write.process.name} saved it" if difference.file else ""
            return f"{difference.text.removesuffix(' differs')} first differs after step {step}{writer}"
    return comparison.differences[0].text


def kind_of(comparison: Comparison) -> str:
    """For a signature."""
    if comparison.went_past_end:
        return "steps after the end"
    kind = comparison.differences[0].part.kind
    return kind if kind in ("steps", "weights") else "checkpoint"


def difference_lines(comparison: Comparison) -> list[str]:
    lines = []
    for alike in grouped(comparison.differences, lambda one: one.part.kind)[:_MOST_DIFFERENCES]:
        more = f" (and {len(alike) - 1:,} more)" if len(alike) > 1 else ""
        lines.append(f"at the end: {alike[0].text}{more}")
    return lines


def read_lines(job: Training) -> list[str]:
    """The files that the last attempt read, each with who last changed it."""
    if len(job.attempts) < 2:
        return []
    attempt = job.attempts[-1]
    loaded = set(job.loaded_by(attempt))
    reads = [read for read in job.reads if read.file in loaded or (read.call.failure and read.gone)]
    by_path = grouped(sorted(reads, key=_plainness), lambda read: read.path)
    if not by_path:
        earlier = [f"before that, {change.text()}" for change in _last_changes(job)[-_MOST_FILES:]]
        return [f"{attempt.name} read no file that the job had written", *earlier]
    lines = [_read_line(alike) for alike in by_path[:_MOST_FILES]]
    return lines + (
        [f"and {counted(len(by_path) - _MOST_FILES, 'more file')}"] if by_path[_MOST_FILES:] else []
    )


def _plainness(read: Read) -> tuple[bool, bool]:
    """What is gone or incomplete comes first, and then what holds tensors."""
    return bool(read.file and not read.file.is_torn), not (read.file and read.file.is_serialized)


def _read_line(alike: list[Read]) -> str:
    read, readers = alike[0], describe_ranks(read.call.process for read in alike)
    if read.file is None:
        return f"{readers} did not find {read.path}: {read.gone.text() if read.gone else 'nobody wrote it'}"
    started = read.launch.number, read.call.t
    return f"{readers} read {read.path}: {read.file.history(until=started)}"


def _last_changes(job: Training) -> list[Change]:
    """Each rank's last change to a checkpoint before the last attempt, and its last removal of one."""
    latest = set(job.attempts[-1].processes.values())
    changes = (
        c for save in job.saves for file in save.files for c in file.changes if c.process not in latest
    )
    last = {(c.kind == "remove", c.process): c for c in sorted(changes, key=attrgetter("when"))}
    return sorted(last.values(), key=attrgetter("when"))


def removers(job: Training) -> list[Process]:
    """Who last removed a checkpoint before the last attempt."""
    return [change.process for change in _last_changes(job) if change.kind == "remove"][-1:]


def ranks_in(facts: LaunchFacts, comparison: Comparison) -> list[Process]:
    """Of this launch, those whose state differs."""
    numbers = {one.rank[1] for one in comparison.differences if one.rank}
    numbers |= {one.file.write.process.rank or 0 for one in comparison.differences if one.file}
    return [process for process in facts.ranks if process.rank in numbers] or facts.ranks


def steps_lost(job: Training) -> int:
    """Of those that every rank had completed. One that only some had is not lost, as it was never whole."""
    return sum(min(attempt.lost.values()) for attempt in job.attempts[1:])


def resume_cost(all_facts: Sequence[LaunchFacts]) -> ResumeCost | None:
    """None unless a relaunch or a restart followed a harmful fault."""
    if not all_facts or (fault_s := _fault_s(all_facts)) is None:
        return None
    last = all_facts[-1]
    working_s = _working_again_s(last)
    seconds = None if working_s is None else working_s - fault_s
    comparison = comparison_of(last) if last.baselines and last.launch.records_state else None
    if (
        not isinstance(comparison, Comparison)
        or seconds is None
        or not (comparison.job.attempts and comparison.job.has_loop)
    ):
        return ResumeCost(None, seconds, None)
    inherited = comparison.job.attempts[-1].inherited
    return ResumeCost(steps_lost(comparison.job), seconds, max(map(len, inherited.values())))


def _newest_ranks(facts: LaunchFacts) -> list[Process]:
    newest = max((process.attempt for process in facts.launch.ranks), default=1)
    return [process for process in facts.launch.ranks if process.attempt == newest]


def _fault_s(all_facts: Sequence[LaunchFacts]) -> float | None:
    """In the last launch's time, as if that had begun as soon as the one before was over."""
    last = all_facts[-1]
    if has_restarted(last) and (harm := last.latest_harm(min(p.started for p in _newest_ranks(last)))):
        return harm.t
    if len(all_facts) > 1 and (harm := all_facts[-2].latest_harm()):
        return harm.t - all_facts[-2].launch.end
    return None


def _working_again_s(facts: LaunchFacts) -> float | None:
    """When the last attempt completed its first step, or finished with none left to do."""
    ranks, succeeded = _newest_ranks(facts), has_succeeded(facts.launch)
    for ops in ({"step"}, COLLECTIVES if succeeded else ()):
        firsts = [
            next((c.done for c in p.calls if c.op in ops and c.done and not c.parent), None) for p in ranks
        ]
        if any(firsts):
            return max(filter(None, firsts))
    return facts.launch.end if succeeded else None
