"""Applies the comparison in `training/` to a launch, and puts its outcome into words.

The checks `resume` and `completion` share this module. It also decides whether a job needs a relaunch, and
measures what resuming cost.
"""

from __future__ import annotations

import weakref
from math import inf
from operator import attrgetter

from faultlab.checks.analysis.blame import fault_activity
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import ResumeCost, Untested
from faultlab.grouping import grouped
from faultlab.history.model import Firing, Process
from faultlab.protocol.points import COLLECTIVES, path_of
from faultlab.training.differences import Difference, entry_name
from faultlab.training.files import Change, Read
from faultlab.training.model import Attempt, Training, has_succeeded
from faultlab.training.reference import Comparison, Reference, not_compared, reference_from
from faultlab.training.saves import is_cached
from faultlab.wording import counted, describe_ranks

RELAUNCH_SKIPPED = Untested("relaunch-skipped", "`resumes` was not tested: the relaunch was skipped")
NOTHING_TO_RESUME = Untested(
    "nothing-to-resume", "`resumes` was not tested: the job finished without a restart"
)
CHECK_STEPS_FIRST = "Compare the loaded step count with the total before the first step, and not after it."
# These keep the details of a finding short enough to read.
_MOST_DIFFERENCES = 2
_MOST_FILES = 8

_comparisons: weakref.WeakKeyDictionary[LaunchFacts, Comparison | Untested] = weakref.WeakKeyDictionary()


def comparison_of(facts: LaunchFacts) -> Comparison | Untested:
    """Compare the job, up to and including this launch, with its fault-free runs. The result is cached."""
    if facts not in _comparisons:
        _comparisons[facts] = _compare(facts)
    return _comparisons[facts]


def training_of(facts: LaunchFacts) -> Training:
    """Return the job up to and including this launch, even if it cannot be compared."""
    comparison = comparison_of(facts)
    if isinstance(comparison, Untested):
        return Training([each.launch for each in facts.so_far])
    return comparison.training


def _compare(facts: LaunchFacts) -> Comparison | Untested:
    reference = reference_from(facts.baselines, facts.first_of_series.launch.number)
    if isinstance(reference, Untested):
        return reference
    training = Training([each.launch for each in facts.so_far], reference.first, _compared_at_s(facts))
    if not facts.scenario.copy_cwd and (path := _shared_checkpoint(training, reference)):
        return not_compared(
            "shared-checkpoint",
            f"a fault-free run loaded {path}, which another run had saved; "
            "keep checkpoints in ${workdir}, or set `copy_cwd: true`",
        )
    stop = facts.scenario.stop_after
    return reference.compare(training, (stop and stop.of_at_least) or 0)


def _compared_at_s(facts: LaunchFacts) -> float:
    """Return when a stopped job came to its stop, if it then went on to show its reaction to a fault."""
    reached_s = facts.launch.stop_reached if facts.launch.stopped else None
    return reached_s if reached_s and all(rank.started < reached_s for rank in facts.launch.ranks) else inf


def claimed(facts: LaunchFacts) -> str:
    """Say how the job has shown that it takes its work for done."""
    return "trained on" if facts.launch.stopped else "reported success"


def at_the_end(training: Training) -> str:
    return "at the stop" if training.is_stopped else "at the end"


def _shared_checkpoint(training: Training, reference: Reference) -> str | None:
    """Return another run's checkpoint that a fault-free run loaded, so that it did not start from scratch."""
    files = (f for run in (training, *reference.runs) for save in run.saves if save.step for f in save.files)
    saved = {path for file in files for path in (file.path, path_of(file.write.op))}
    reads = (read for run in reference.runs for read in run.folder.reads)
    return next(
        (read.path for read in reads if read.path in saved and not (read.file or read.call.failure)), None
    )


def has_restarted(facts: LaunchFacts) -> bool:
    return any(process.attempt > 1 for process in facts.launch.ranks)


def needs_relaunch(facts: LaunchFacts) -> bool:
    """Return whether `resumes` finds the job unfinished, even if it exited 0, as after a pre-emption."""
    if not (facts.expect.resumes and facts.ran_as_written) or facts.launch.clock.cut_short:
        return False
    if not has_succeeded(facts.launch):
        return True
    comparison = comparison_of(facts)
    if isinstance(comparison, Untested):
        return False
    return comparison.is_short if has_restarted(facts) else bool(comparison.differences)


def is_last_chance(facts: LaunchFacts) -> bool:
    """Return whether a check that has seen nothing to test must say so now, as no relaunch will follow."""
    return facts.ran_as_written and (not facts.expect.resumes or has_succeeded(facts.launch))


def resume_cost(last: LaunchFacts) -> ResumeCost | None:
    """Return what resuming cost, or None unless a relaunch or a restart followed a harmful fault."""
    fault_s = _fault_s(last)
    if fault_s is None:
        return None
    working_s = _working_again_s(last)
    if working_s is None:
        return ResumeCost(None, None, None)
    comparison = comparison_of(last) if last.baselines and last.launch.records_state else None
    training = comparison.training if isinstance(comparison, Comparison) else None
    if not (training and training.attempts and training.has_loop):
        return ResumeCost(None, working_s - fault_s, None)
    return ResumeCost(training.steps_lost, working_s - fault_s, training.attempts[-1].steps_inherited)


def _newest_ranks(facts: LaunchFacts) -> list[Process]:
    newest = max((process.attempt for process in facts.launch.ranks), default=1)
    return [process for process in facts.launch.ranks if process.attempt == newest]


def _fault_s(last: LaunchFacts) -> float | None:
    """Return the time of the fault on the last launch's clock, as if that launch had begun without delay."""
    if has_restarted(last) and (harm := last.latest_harm(min(p.started for p in _newest_ranks(last)))):
        return harm.t
    if last.earlier and (harm := last.earlier[-1].latest_harm()):
        return harm.t - last.earlier[-1].launch.end
    return None


def _working_again_s(facts: LaunchFacts) -> float | None:
    """Return when the last attempt completed its first step, or finished with no step left to take."""
    ranks, succeeded = _newest_ranks(facts), has_succeeded(facts.launch)
    for ops in ({"step"}, COLLECTIVES if succeeded else ()):
        firsts = [
            next((c.done for c in p.calls if c.op in ops and c.done and not c.parent), 0) for p in ranks
        ]
        if any(firsts):
            return max(firsts)
    return facts.launch.end if succeeded else None


def blame_fault(facts: LaunchFacts, harm: Firing | None) -> tuple[list[Process], str]:
    """Return the processes that a fault hit, and a clause about it with which to begin a message."""
    victims = facts.all_targets(harm) if harm else []
    return victims, f"{fault_activity(facts, harm, victims[0]).of(victims)}; " if harm and victims else ""


def how_it_resumed(training: Training, attempt: Attempt | None = None) -> str:
    """Say where an attempt resumed, which by default is the last."""
    attempt = attempt or training.attempts[-1]
    if not training.has_loop:
        return f"{attempt.name} finished"
    if attempt.resumed_from:
        return f"{attempt.name} resumed after step {attempt.steps_inherited}"
    return f"{attempt.name} started over"


def first_difference(comparison: Comparison) -> str:
    """Describe the earliest difference, as in "Linear.weight on rank 0 first differs after step 3"."""
    training, reference = comparison.training, comparison.reference
    if comparison.went_past_end:
        extra = counted(training.steps - reference.first.steps, "more step")
        return f"it took {extra}, although it had finished after step {reference.first.steps}"
    if comparison.is_short and comparison.differences:
        return comparison.differences[0].text
    if (departure := comparison.trajectory.departure) and departure.tensor:
        return f"{departure.tensor} on rank {departure.rank[1]} first differs after step {departure.step}"
    return saved_difference(comparison, comparison.differences[0])


def saved_difference(comparison: Comparison, difference: Difference) -> str:
    """Describe a difference in the final state by the first save that has it."""
    if difference.part.kind == "tensor" and (
        found := comparison.reference.first_differing_save(comparison.training, difference.part.name)
    ):
        step, (part, _, file, _) = found
        assert file
        return f"{entry_name(part, file)} first differs after step {step}, as {file.writer.name} saved it"
    return difference.text


def signature_kind(comparison: Comparison) -> str:
    """Return the kind of difference, for a finding's signature."""
    if comparison.went_past_end:
        return "steps after the end"
    kind = comparison.differences[0].part.kind
    return kind if kind in ("steps", "weights") else "checkpoint"


def differing_ranks(facts: LaunchFacts, comparison: Comparison) -> list[Process]:
    """Return the ranks of this launch whose state differs, or all ranks if no difference names one."""
    numbers = {found.part.rank[1] for found in comparison.differences if found.part.rank}
    numbers |= {found.file.writer.rank or 0 for found in comparison.differences if found.file}
    return [process for process in facts.ranks if process.rank in numbers] or facts.ranks


def difference_lines(comparison: Comparison) -> list[str]:
    """Return a line for each kind of difference in the final state."""
    lines = []
    for alike in grouped(comparison.differences, lambda found: found.part.kind)[:_MOST_DIFFERENCES]:
        more = f" (and {len(alike) - 1:,} more)" if len(alike) > 1 else ""
        lines.append(f"{at_the_end(comparison.training)}: {alike[0].text}{more}")
    return lines


def read_lines(training: Training) -> list[str]:
    """Return a line for each file that the last attempt loaded or missed, which says who last changed it."""
    if len(training.attempts) < 2:
        return []
    attempt = training.attempts[-1]
    loaded = {file for file in training.loaded_by(attempt) if not is_cached(file)}
    reads = [read for read in training.reads if read.file in loaded or (read.call.failure and read.gone)]
    if not reads:
        earlier = [f"before that, {change.text()}" for change in last_changes(training)[-_MOST_FILES:]]
        return [f"{attempt.name} read no file that the job had written", *earlier]
    by_path = grouped(sorted(reads, key=_most_telling_first), lambda read: read.path)
    lines = [_read_line(alike) for alike in by_path[:_MOST_FILES]]
    if len(by_path) > _MOST_FILES:
        lines.append(f"and {counted(len(by_path) - _MOST_FILES, 'more file')}")
    return lines


def _most_telling_first(read: Read) -> tuple[bool, bool]:
    """Sort files that are gone or incomplete first, and then those that hold tensors."""
    return bool(read.file and not read.file.is_torn), not (read.file and read.file.is_serialized)


def _read_line(alike: list[Read]) -> str:
    read, readers = alike[0], describe_ranks(read.call.process for read in alike)
    if read.file is None:
        return f"{readers} did not find {read.path}: {read.gone.text() if read.gone else 'nobody wrote it'}"
    return f"{readers} read {read.path}: {read.file.history(until=(read.launch.number, read.call.t))}"


def last_changes(training: Training) -> list[Change]:
    """Return each rank's last change to a checkpoint before the last attempt, and its last removal of one."""
    last_ranks = set(training.attempts[-1].processes.values())
    files = (file for save in training.saves for file in save.files)
    changes = (change for file in files for change in file.changes if change.process not in last_ranks)
    last = {(c.kind == "remove", c.process): c for c in sorted(changes, key=attrgetter("when"))}
    return sorted(last.values(), key=attrgetter("when"))
