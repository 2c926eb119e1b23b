"""Tells from a trial run what a relaunch did with the checkpoint: resumed from it, or used it otherwise."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from itertools import pairwise

from faultlab.protocol.variables import TENSOR_KINDS
from faultlab.training.checkpoints import holds_optimizer, newest_checkpoint, saves_one_kind
from faultlab.training.commits import first_turn_of
from faultlab.training.files import File
from faultlab.training.model import Attempt, Training
from faultlab.training.steps import count_turns


class Use(enum.Enum):
    """What a relaunch did. Each value continues a sentence that begins with its arguments."""

    RESUMES = "resumed"
    RESUMES_OLDER = "resumed from an older checkpoint"
    RESTARTS = "loaded the optimizer too, but began at the first step"
    STARTS_ANEW = "read the checkpoint, but began a new training"
    TAKES_NO_STEP = "read the checkpoint, but took no step"
    CRASHES = "read the checkpoint, and failed"
    IGNORES = "read no checkpoint"
    REFUSES = "failed, and read no checkpoint"

    @property
    def reads(self) -> bool:
        return self not in (Use.IGNORES, Use.REFUSES)


def use_in(training: Training) -> Use:
    """Return what the last launch did. The run must come with an uninterrupted one."""
    attempt = _relaunched(training)
    if attempt is None:
        return Use.REFUSES
    turns = max(map(count_turns, attempt.taken.values()))
    loaded = list(_loaded(training, attempt))
    if not loaded:
        return Use.IGNORES if training.succeeded or (turns and attempt.launch.firings) else Use.REFUSES
    if not turns:
        return Use.TAKES_NO_STEP if training.succeeded else Use.CRASHES
    turn = max(map(training.turn_of, loaded))
    if _goes_on_from(training, attempt, turn):
        newest = newest_checkpoint(Training(training.launches[:-1], training.uninterrupted))
        return Use.RESUMES_OLDER if newest and turn < training.turn_of(newest.file) else Use.RESUMES
    return Use.RESTARTS if _loads_optimizer(attempt) else Use.STARTS_ANEW


def has_read_whole_state(training: Training) -> bool:
    """Return whether the last launch read a file that leaves no doubt that it was given the right one."""
    attempt = _relaunched(training)
    loaded = list(_loaded(training, attempt)) if attempt else []
    if loaded and training.uninterrupted and saves_one_kind(training.uninterrupted):
        return True
    return any(holds_optimizer(file) and training.holds_weights(file) for file in loaded)


def _relaunched(training: Training) -> Attempt | None:
    return next((each for each in training.attempts if each.launch is training.launches[-1]), None)


def _loads_optimizer(attempt: Attempt) -> bool:
    ranks = attempt.processes.values()
    return any(call.what == "optimizer" for rank in ranks for call in rank.state.restores)


def _loaded(training: Training, attempt: Attempt) -> Iterator[File]:
    """Yield the files that the job saved while it trained, and that an attempt opened as it started."""
    saved, (_, until_s) = training.saved_files, first_turn_of(attempt)
    for read in training.folder.reads:
        file = read.file
        if file and read.launch is attempt.launch and file.launch is not attempt.launch:
            # An option that takes a folder also looks below a file, where there is nothing to read.
            is_opened = read.call.failure != "ENOTDIR"
            is_in_time = read.call.t <= until_s or attempt.resumed_from > 0
            if is_opened and is_in_time and (file in saved or file.mode == "link") and training.turn_of(file):
                yield file


def _goes_on_from(training: Training, attempt: Attempt, turn: int) -> bool:
    """Return whether an attempt went on counting where the job had been after this turn.

    The job's own counters show that best. If none is seen, the number of steps that were left has to. In
    a job that faultlab stops, that number says nothing, and only a restored optimizer tells.
    """
    usual = training.uninterrupted
    assert usual
    key = min(attempt.processes)
    found, earlier = attempt.variables(key).at(0), usual.attempts[0].variables(key)
    verdicts = []
    for name, now in found.items():
        texts = [value.text for value in earlier.values(name) if value.kind not in TENSOR_KINDS]
        if len(texts) > turn and all(text.isdigit() for text in texts) and texts[turn] != texts[0]:
            rises = {int(other) - int(one) for one, other in pairwise(texts)} - {0}
            if len(rises) == 1 and min(rises) > 0 and now.text.isdigit():
                verdicts.append(int(now.text) > int(texts[0]))
    if verdicts:
        return any(verdicts)
    if usual.is_stopped:
        return _loads_optimizer(attempt)
    return training.succeeded and max(map(count_turns, attempt.taken.values())) == usual.turns - turn
