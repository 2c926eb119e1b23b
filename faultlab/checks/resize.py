"""Judges, for the `resume` check, a relaunch that has another world size and has finished."""

from __future__ import annotations

from collections.abc import Sequence

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import CHECKPOINT_LOST
from faultlab.checks.final_state import read_lines
from faultlab.checks.lost_checkpoints import IGNORED
from faultlab.checks.samples import describe_samples
from faultlab.findings import Checked, Finding, Note, Severity
from faultlab.history.model import Call
from faultlab.training import commits, lost_saves, resizing
from faultlab.training.files import title_of
from faultlab.training.model import Training
from faultlab.training.reference import not_compared
from faultlab.wording import counted, first_few

SAMPLES_AFTER_RESIZE = "samples-after-resize"
SAVE_WHOLE_TENSORS = (
    "Make the checkpoint independent of the number of ranks: save whole tensors, or use "
    "torch.distributed.checkpoint, which reshards as it loads."
)
_COUNT_SAMPLES = (
    "Save the position in the data as a number of samples, and not as a number of steps or batches."
)


def is_resized(training: Training) -> bool:
    """Return whether the last attempt has another number of ranks, and its tensors were summed up."""
    sizes = {len(attempt.processes) for attempt in training.attempts[-2:]}
    return len(sizes) > 1 and any(rank.state.wholes for launch in training.launches for rank in launch.ranks)


def load_of(training: Training) -> Call | None:
    """Return the last attempt's first read of tensors that an earlier one had saved after a step."""
    saved = {file for save in training.saves if save.step for file in save.files if file.is_serialized}
    loaded = saved.intersection(training.loaded_by(training.attempts[-1]))
    return next((read.call for read in training.reads if read.file in loaded), None)


def findings(facts: LaunchFacts, training: Training, fault_free: Training) -> Results:
    before, attempt = training.attempts[-2:]
    resized = f"with {counted(len(attempt.processes), 'rank')} in place of {len(before.processes)}"
    load = load_of(training)
    result = resizing.restored(training, load.t if load else 0)

    def finding(
        message: str, code: str, kind: str, hint: str, line: Call | None, severity: Severity = "failure"
    ) -> Finding:
        """`kind` is that of the same loss at one world size, so that an audit reports both as one bug."""
        return facts.finding(
            "resume", f"{resized}, the relaunch {message}", kind=kind, code=code,
            severity=severity, blame=(line.site, line.library) if line else (None, None),
            processes=facts.ranks, detail=read_lines(training), hint=hint,
        )  # fmt: skip

    if result is None and load and not any(attempt.taken.values()):
        message = "took the job for finished, and skipped all the samples that were left"
        yield finding(message, SAMPLES_AFTER_RESIZE, "samples", _COUNT_SAMPLES, None, "warning")
    if result is None:
        yield not_compared("no-steps", f"{resized}, the job took no optimizer step")
        return
    saves = [save for save in commits.saves_before(training, attempt) if save.is_whole and save.turn]
    if not (load or result.step):
        if saves:
            file = lost_saves.main_file(training, saves[-1].files)
            message = f"started over, although {title_of(saves[-1].paths[file])} was saved whole"
            yield finding(message, CHECKPOINT_LOST, IGNORED, SAVE_WHOLE_TENSORS, file.write)
        else:
            yield not_compared("no-saves", "the job had saved nothing before its world size changed")
        return
    if result.weights and not all(map(resizing.is_witnessed, training.loaded_by(attempt))):
        yield not_compared("not-comparable", "the job changes its weights between steps; kill it later")
        return
    if result.weights or (saves and result.step == 0):
        wrong = f": {_names(result.weights)}" if result.weights else ""
        message = f"went on with weights that are not those of its checkpoint{wrong}"
        yield finding(message, "state-not-restored", "state-not-restored: weights", SAVE_WHOLE_TENSORS, load)
        return
    resumed = f"resumed after step {result.step}"
    if result.optimizer:
        state = (
            "no optimizer state"
            if result.is_state_new
            else f"other optimizer state: {_names(result.optimizer)}"
        )
        yield finding(
            f"{resumed} with {state}",
            "state-not-restored",
            "state-not-restored: optimizer state",
            SAVE_WHOLE_TENSORS,
            load,
        )
    if result.unknown:
        why = f"{_names(result.unknown)} could not be compared at two world sizes"
        yield not_compared("not-comparable", why)
    elif not result.optimizer:
        yield Checked("the weights and the optimizer state at another world size")
    slips = resizing.slips(training, fault_free, result.step or 0)
    if slips is None:
        yield Note(
            "the samples were not compared at the new world size, as faultlab could not tell them apart"
        )
    elif slips.repeated or slips.skipped:
        parts = (("trained again on", slips.repeated), ("skipped", slips.skipped))
        told = (
            f"{verb} {describe_samples(found, by_index=slips.by_index)}" for verb, found in parts if found
        )
        message = f"{resumed}, and {'; it '.join(told)}"
        yield finding(message, SAMPLES_AFTER_RESIZE, "samples", _COUNT_SAMPLES, None, "warning")


def _names(names: Sequence[str]) -> str:
    return first_few([" of ".join(name.split("/")[::-1]) for name in names])
