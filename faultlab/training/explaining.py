"""The words for a final state that differs."""

from __future__ import annotations

from operator import attrgetter

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.grouping import grouped
from faultlab.history.model import Process
from faultlab.training import causes
from faultlab.training.files import Change, Read
from faultlab.training.job import Job
from faultlab.training.reference import Comparison
from faultlab.wording import counted, describe_ranks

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


def read_lines(job: Job) -> list[str]:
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


def _last_changes(job: Job) -> list[Change]:
    """Each rank's last change to a checkpoint before the last attempt, and its last removal of one."""
    latest = set(job.attempts[-1].processes.values())
    changes = (
        c for save in job.saves for file in save.files for c in file.changes if c.process not in latest
    )
    last = {(c.kind == "remove", c.process): c for c in sorted(changes, key=attrgetter("when"))}
    return sorted(last.values(), key=attrgetter("when"))


def removers(job: Job) -> list[Process]:
    """Who last removed a checkpoint before the last attempt."""
    return [change.process for change in _last_changes(job) if change.kind == "remove"][-1:]


def ranks_in(facts: LaunchFacts, comparison: Comparison) -> list[Process]:
    """Of this launch, those whose state differs."""
    numbers = {one.rank[1] for one in comparison.differences if one.rank}
    numbers |= {one.file.write.process.rank or 0 for one in comparison.differences if one.file}
    return [process for process in facts.ranks if process.rank in numbers] or facts.ranks
