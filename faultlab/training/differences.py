"""Lists how one final state differs from another.

A state is compared part by part, so that `reference.py` can drop the parts on which even fault-free runs
disagree. Checkpoints are compared by the tensors and numbers in them. Their paths may hold a time or a
counter, so each expected file is first paired with the most similar file of the other state.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from faultlab.training.files import File, title_of
from faultlab.training.model import FinalState, RankKey
from faultlab.training.saves import is_log_number, is_log_tensor, pattern_of, role_of
from faultlab.wording import counted


class Part(NamedTuple):
    """A part of the expected final state that can be compared by itself."""

    kind: Literal["steps", "weights", "file", "tensor", "number"]
    rank: RankKey | None = None  # for steps and weights
    file: File | None = None  # for a whole file, and for the tensors and numbers in it
    name: str = ""  # of the parameter, tensor or number


class Difference(NamedTuple):
    part: Part
    text: str
    file: File | None = None  # the file that was found in place of `part.file`
    is_certain: bool = True  # False if faultlab could not read the part


def parts_of(state: FinalState) -> Iterator[Part]:
    yield from (Part("steps", key) for key, count in state.turns.items() if count)
    yield from (Part("weights", key, name=name) for key, digests in state.weights.items() for name in digests)
    for file in state.checkpoint:
        yield from (part for part, _ in _entries(file, file))


def differences(expected: FinalState, found: FinalState) -> list[Difference]:
    """Return the differences in the steps, then in the weights, and then in the last checkpoint."""
    return [
        *_step_differences(expected, found),
        *_weight_differences(expected, found),
        *file_differences(expected.checkpoint, expected.files, found.files),
    ]


def _step_differences(expected: FinalState, found: FinalState) -> Iterator[Difference]:
    # If ranks have unequal shares of the work, a resumed rank's own count is unknown. The largest is used.
    most, most_found = (max(state.turns.values(), default=0) for state in (expected, found))
    is_even = set(expected.turns.values()) == {most}
    for key, wanted in expected.turns.items():
        done = found.turns.get(key, most_found) if is_even else most_found
        if wanted == most and done != wanted:
            name = expected.turn_name
            did = f"completed {name} {counted(done, 'time')}" if name else f"did {counted(done, 'step')}"
            yield Difference(Part("steps", key), f"rank {key[1]} {did}, and not {wanted:,}")


def _weight_differences(expected: FinalState, found: FinalState) -> Iterator[Difference]:
    for key, wanted in expected.weights.items():
        held = found.weights.get(key)
        for name, digest in wanted.items():
            if held and held.get(name) != digest:
                text = f"{name} on rank {key[1]} {'differs' if name in held else 'was never optimized'}"
                yield Difference(Part("weights", key, name=name), text)


def file_differences(
    wanted: Sequence[File], expected: Mapping[File, int], found: Mapping[File, int]
) -> Iterator[Difference]:
    """Compare the `wanted` files with their counterparts among those that were `found`.

    `expected` and `found` hold all files of each side, each with the turn in which it was written.
    """
    unpaired, names = dict(found), {file.name for file in expected}
    earlier_paths = {file.path for file in expected} - {file.path for file in wanted}
    for file in wanted:
        turn, whole = expected[file], Part("file", file=file)
        other = _counterpart(file, turn, names, unpaired)
        if other is None:
            yield Difference(whole, f"{file.path} is missing")
            continue
        is_older = unpaired.pop(other) < turn or (file.is_from_background and other.path in earlier_paths)
        if other.is_torn and not file.is_torn:
            yield Difference(whole, f"{other.path} is incomplete", other)
        elif is_older and not _is_same_background_save(file, other):
            newest = f"the newest is {other.path}, from an earlier step"
            yield Difference(whole, f"{file.path} was not written at the last save; {newest}", other)
        elif file.was_renamed and not other.was_renamed and other.path != file.path:
            yield Difference(whole, f"{other.path} was never renamed to its final name", other)
        elif other.content:
            yield from _content_differences(file, other)
        elif file.content:
            yield Difference(whole, f"{other.path} was not seen to be closed", other, is_certain=False)


def _counterpart(
    file: File, turn: int, expected_names: set[str], candidates: Mapping[File, int]
) -> File | None:
    """Return the candidate that best matches a file which was written in `turn`.

    It has the same name, in any folder, or a name that differs only in its numbers. A candidate that is up
    to date is best, then the one whose path is most alike, then the same rank's, and then the newest.
    """

    def fits(other: File) -> bool:
        is_unclaimed = candidates[other] >= turn and other.name not in expected_names
        return other.name == file.name or (is_unclaimed and role_of(other) == role_of(file))

    def likeness(other: File) -> tuple[object, ...]:
        backwards = [path.split(os.sep)[::-1] for path in (file.path, other.path)]
        patterns = [[pattern_of(name) for name in names] for names in backwards]
        in_common = [len(os.path.commonprefix(sides)) for sides in (backwards, patterns)]  # noqa: RUF071
        is_current = candidates[other] >= turn or _is_same_background_save(file, other)
        return is_current, *in_common, other.writer.rank == file.writer.rank, other.changes[0].when

    return max(filter(fits, candidates), key=likeness, default=None)


def _is_same_background_save(file: File, other: File) -> bool:
    """Match a background save by path or content, as the turn in which it is written varies between runs."""
    if not file.is_from_background:
        return False
    ours, theirs = file.content, other.content
    has_same_tensors = ours and theirs and ours.tensors and ours.tensors == theirs.tensors
    is_same_shard = ours and ours.format == "shard" and pattern_of(other.path) == pattern_of(file.path)
    return other.path == file.path or bool(has_same_tensors or is_same_shard)


def _entries(file: File, expected: File) -> Iterator[tuple[Part, str]]:
    """Yield a file's tensors and numbers, without its logs, as parts of the `expected` file."""
    if file.content and file.content.format not in ("marker", "other"):
        for name, value in file.content.tensors.items():
            if not is_log_tensor(name):
                yield Part("tensor", file=expected, name=name), value
        for name, value in file.content.numbers.items():
            if not is_log_number(file, name):
                yield Part("number", file=expected, name=name), value


def _content_differences(file: File, other: File) -> Iterator[Difference]:
    held = dict(_entries(other, file))
    is_opaque = file.content is not None and file.content.format == "binary"
    for part, wanted in _entries(file, file):
        found = held.get(part)
        if found == wanted:
            continue
        if is_opaque:
            text = f"{other.path} has other bytes, in a format that faultlab cannot read"
        elif found is None:
            text = f"{entry_name(part, other)} is missing"
        elif part.kind == "number" and " " not in found:  # A long list of numbers has only a digest to show.
            text = f"{entry_name(part, other)} is {found}, and not {wanted}"
        else:
            text = f"{entry_name(part, other)} differs"
        yield Difference(part, text, other, is_certain=not is_opaque)


def entry_name(part: Part, file: File) -> str:
    """Name a tensor or a number in a file, as in "weight in model.pt"."""
    return f"{part.name} in {title_of(file.path)}" if part.name else f"the content of {file.path}"
