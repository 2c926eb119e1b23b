"""Chooses the checkpoint that an operator would resume a job from.

A job may save several kinds of files: its whole training state, its best model, an export. A run with no
fault shows which kind is for resuming, whether a checkpoint is a file or a folder, and which number in its
name counts the saves. The newest whole save of that kind is chosen *even if it was damaged later*: a job that
overwrites or removes its only checkpoint leaves the operator nothing else to name.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from faultlab.grouping import by_key
from faultlab.sandbox.paths import is_within
from faultlab.training.commits import BegunSave, begun_saves, is_complete
from faultlab.training.files import File
from faultlab.training.model import Training
from faultlab.training.saves import is_numbered, pattern_of


class Checkpoint(NamedTuple):
    path: str  # the file, or the folder of a save that has many
    number: int | None  # the number in its name
    file: File  # the file that holds most of the state
    save: BegunSave

    @property
    def file_path(self) -> str:
        return self.save.paths[self.file]

    @property
    def step(self) -> int:
        return self.save.step if self.number is None else self.number

    @property
    def digits(self) -> str:
        """The step as the checkpoint's name spells it, which may be with leading zeros."""
        spelled = (digits for digits in reversed(_digits_in(self.path)) if int(digits) == self.number)
        return max(spelled, key=len, default=str(self.step))

    @property
    def run(self) -> str:
        """The name of the nearest folder above it that is dated or numbered, or else of its own folder."""
        folders = os.path.dirname(self.path).split(os.sep)
        return next(filter(is_numbered, reversed(folders)), folders[-1])

    @property
    def optimizer_elsewhere(self) -> str | None:
        """The path of the optimizer's state, if the job saves that beside the checkpoint."""
        paths = [self.save.paths[file] for file in self.save.files if holds_optimizer(file)]
        return None if any(is_within(path, self.path) for path in paths) else min(paths, default=None)


class _Saved(NamedTuple):
    save: BegunSave
    file: File

    @property
    def path(self) -> str:
        return self.save.paths[self.file]


def checkpoints_of(training: Training) -> list[Checkpoint]:
    """Return the checkpoints that a run with no fault has saved for resuming, in order."""
    kinds = _kinds(training)
    series = kinds[0] if kinds else []
    return [_checkpoint(training, each, series) for each in series]


def saves_one_kind(training: Training) -> bool:
    """Return whether all tensors that the job saves while it trains are in files of one kind."""
    return sum(series[-1].file.is_serialized for series in _kinds(training)) == 1


def newest_checkpoint(training: Training) -> Checkpoint | None:
    """Return the newest checkpoint that the job has saved whole, if there is one."""
    reference = training.uninterrupted or training
    usual, own = _kinds(reference), _kinds(training)
    if not own:
        return None
    series = (usual or own)[0]
    kind = pattern_of(series[0].path)
    begun = [each for each in _saved_files(training) if pattern_of(each.path) == kind]
    depth = _depth(reference, series)
    whole = [
        each
        for each in begun
        if _is_whole(training, each.save) or (depth and _parts(series[-1], depth) <= _parts(each, depth))
    ]
    newest = _newest_of(training, whole, begun)
    if newest is None or _is_in_place(training, newest):
        # The job may also save under another name, as when it is told to stop or when an epoch ends.
        covered = {each.save.turn for each in series} | {reference.turns if training.uninterrupted else -1}
        known = {pattern_of(others[0].path) for others in usual}
        for others in own:
            last = others[-1]
            is_newer = newest is None or last.save.turn > newest.save.turn
            is_extra = last.save.turn not in covered or pattern_of(last.path) not in known
            is_as_good = _worth(training, last) >= _worth(reference, series[-1])
            if is_newer and is_extra and is_as_good and _is_in_place(training, last):
                return _checkpoint(training, last, others)
    return _checkpoint(reference, newest, series) if newest else None


def _parts(saved: _Saved, depth: int) -> Counter[str]:
    """Count the complete files in a checkpoint's folder. With all of them, it is whole whatever follows."""
    folder = _above(saved.path, depth)
    paths = (path for file, path in saved.save.paths.items() if is_complete(file))
    return Counter(pattern_of(path) for path in paths if is_within(path, folder))


def _newest_of(training: Training, whole: list[_Saved], begun: list[_Saved]) -> _Saved | None:
    if not whole or _is_in_place(training, whole[-1]):
        return whole[-1] if whole else None
    # A job may remove an old checkpoint once the new one is written, and then go on to write other files.
    later = (each for each in begun[begun.index(whole[-1]) + 1 :] if each.path != whole[-1].path)
    return next((each for each in later if _is_in_place(training, each)), whole[-1])


def _is_whole(training: Training, save: BegunSave) -> bool:
    """With no fault-free run to compare with, a save also counts if its writers have reached another step."""
    if save.is_whole or training.uninterrupted or save.is_in_background:
        return save.is_whole
    return all(
        is_complete(file) and any(call.op == "step" and call.t > file.write.t for call in file.writer.calls)
        for file in save.files
    )


def _is_in_place(training: Training, saved: _Saved) -> bool:
    return is_complete(saved.file) and training.folder.present.get(saved.path) is saved.file


def _saved_files(training: Training) -> Iterator[_Saved]:
    """Yield the lowest rank's file of each kind in each save."""
    for save in begun_saves(training):
        for alike in by_key(save.files, save.kind_of).values():
            yield _Saved(save, min(alike, key=save.paths.__getitem__))


def _kinds(training: Training) -> list[list[_Saved]]:
    """Return the whole saves of each kind of file. The kind that is most likely for resuming comes first."""
    whole = (each for each in _saved_files(training) if _is_whole(training, each.save))
    kinds = [
        series
        for series in by_key(whole, lambda each: pattern_of(each.path)).values()
        if series[-1].save.turn  # What is saved only before the first step is data.
    ]

    def merit(series: list[_Saved]) -> tuple[object, ...]:
        content = series[-1].file.content
        entries = len(content.tensors) + len(content.numbers) if content else 0
        return _worth(training, series[-1]), len(series), entries, len({each.path for each in series})

    return sorted(kinds, key=merit, reverse=True)


def _worth(training: Training, saved: _Saved) -> tuple[int, ...]:
    """Say how much of the training state a file has, together with the files that are saved beside it."""
    save, file = saved
    folder = os.path.dirname(saved.path)
    parts = [file] + [
        other
        for other in save.files
        if os.path.dirname(save.paths[other]) == folder and not training.holds_weights(other)
    ]
    return (
        training.holds_weights(file),
        file.is_serialized,
        any(map(holds_optimizer, parts)),
        # Each model may have a folder of its own, below the one with the optimizer.
        any(holds_optimizer(o) and is_within(saved.path, os.path.dirname(save.paths[o])) for o in save.files),
        holds_optimizer(file),
        bool(file.content and file.content.numbers),
        # In a short run the best model may be saved as often as the last, and then only its name tells.
        -saved.path.lower().count("best"),
    )


def holds_optimizer(file: File) -> bool:
    return file.content is not None and any("param_groups" in name for name in file.content.numbers)


def _checkpoint(reference: Training, saved: _Saved, series: list[_Saved]) -> Checkpoint:
    """Describe a saved file as a checkpoint. `series` are the saves of its kind in the `reference`."""
    depth = _depth(reference, series)
    return Checkpoint(_above(saved.path, depth), _number(saved, series), saved.file, saved.save)


def _above(path: str, depth: int) -> str:
    for _ in range(depth):
        path = os.path.dirname(path)
    return path


def _depth(reference: Training, series: list[_Saved]) -> int:
    """Return how far above its main file a checkpoint's folder is, or 0 if the checkpoint is that file."""
    save, file = last = series[-1]
    folders = [_above(last.path, depth) for depth in range(1, last.path.strip(os.sep).count(os.sep) + 1)]

    def files_in(folder: str) -> list[File]:
        return [other for other, path in save.paths.items() if is_within(path, folder)]

    def is_for_one_save(folder: str) -> bool:
        if len(series) > 1:
            return not is_within(series[-2].path, folder)
        older = (other for other in reference.folder.written if reference.turn_of(other) < save.turn)
        is_new = not any(is_within(other.path, folder) for other in older)
        return is_new and is_numbered(folder) and folder == folders[0]

    if own := list(filter(is_for_one_save, folders)):
        return folders.index(own[-1]) + 1 if len(files_in(own[-1])) > 1 else 0
    if not folders or len({each.path for each in series}) > 1:
        return 0
    others = files_in(folders[0])
    is_sharded = any(other.content and other.content.format == "shard" for other in others) or any(
        other.writer is not file.writer and save.kind_of(other) == save.kind_of(file) for other in others
    )
    is_split = not holds_optimizer(file) and any(map(holds_optimizer, others))
    return int(is_sharded or is_split)


def _number(saved: _Saved, series: list[_Saved]) -> int | None:
    """Return the number in a path that grows from save to save. Of several, prefer the step."""
    rows, own = [_numbers_in(each.path) for each in series], _numbers_in(saved.path)
    columns = range(-min(map(len, (*rows, own))), 0)
    if len(series) > 1:
        counts = [i for i in columns if all(one[i] < other[i] for one, other in pairwise(rows))]
    else:
        named = len(_numbers_in(os.sep.join(saved.path.split(os.sep)[-2:])))
        counts = [i for i in columns if i >= -named and 0 < rows[0][i] <= series[0].save.step]
    steps = [i for i in counts if rows[-1][i] == series[-1].save.step]
    return own[(steps or counts)[0]] if counts else None


def _numbers_in(path: str) -> list[int]:
    return list(map(int, _digits_in(path)))


def _digits_in(path: str) -> list[str]:
    return re.findall(r"[0-9]{1,18}", path)
