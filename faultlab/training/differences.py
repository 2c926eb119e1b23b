"""How one final state differs from another."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from faultlab.training.files import File, title_of
from faultlab.training.model import FinalState, RankKey
from faultlab.training.saves import is_log_number, is_log_tensor, pattern_of
from faultlab.wording import counted

Kind = Literal["steps", "weights", "file", "tensor", "number"]


class Part(NamedTuple):
    """A part of a final state that can be compared by itself."""

    kind: Kind
    owner: Hashable  # a rank, or a file of the expected state
    name: str = ""


class Difference(NamedTuple):
    part: Part
    text: str
    rank: RankKey | None = None
    file: File | None = None  # of the state that was found
    is_certain: bool = True  # False if the part could not be read


def parts_of(state: FinalState) -> Iterator[Part]:
    yield from (Part("steps", key) for key, count in state.turns.items() if count)
    yield from (Part("weights", key, name) for key, digests in state.weights.items() for name in digests)
    for file in state.checkpoint:
        yield from (part for part, _ in _entries(file, file))


def differences(expected: FinalState, found: FinalState) -> list[Difference]:
    """The steps come first, then the weights, then the last checkpoint."""
    return [
        *_steps(expected, found),
        *_weights(expected, found),
        *file_differences(expected.checkpoint, expected.files, found.files),
    ]


def _steps(expected: FinalState, found: FinalState) -> Iterator[Difference]:
    """With unequal shares, a resumed rank's own count is unknown, so the largest stands for all."""
    most = max(expected.turns.values(), default=0)
    is_even = set(expected.turns.values()) == {most}
    for key, wanted in expected.turns.items():
        done = found.turns.get(key) if is_even else None
        done = max(found.turns.values(), default=0) if done is None else done
        if wanted == most and done != wanted:
            name = expected.turn_name
            did = f"completed {name} {counted(done, 'time')}" if name else f"did {counted(done, 'step')}"
            yield Difference(Part("steps", key), f"rank {key[1]} {did}, and not {wanted:,}", key)


def _weights(expected: FinalState, found: FinalState) -> Iterator[Difference]:
    for key, wanted in expected.weights.items():
        held = found.weights.get(key)
        for name, digest in wanted.items() if held else ():
            if held and held.get(name) != digest:
                text = f"{name} on rank {key[1]} {'differs' if name in held else 'was never optimized'}"
                yield Difference(Part("weights", key, name), text, key)


def file_differences(
    wanted: Sequence[File], expected: Mapping[File, int], found: Mapping[File, int]
) -> Iterator[Difference]:
    """`expected` and `found` are all the files of each side, with the turn at which each was written."""
    unpaired, names = dict(found), {file.name for file in expected}
    earlier = {file.path for file in expected} - {file.path for file in wanted}
    for file in wanted:
        turn, whole = expected[file], Part("file", file)
        other = _counterpart(file, turn, names, unpaired)
        if other is None:
            yield Difference(whole, f"{file.path} is missing")
            continue
        is_older = unpaired.pop(other) < turn or (file.is_from_background and other.path in earlier)
        if other.is_torn and not file.is_torn:
            yield Difference(whole, f"{other.path} is incomplete", file=other)
        elif is_older and not (file.is_from_background and _is_same_save(file, other)):
            said = f"was not written at the last save; the newest is {other.path}, from an earlier step"
            yield Difference(whole, f"{file.path} {said}", file=other)
        elif file.was_renamed and not other.was_renamed and other.path != file.path:
            yield Difference(whole, f"{other.path} was never renamed to its final name", file=other)
        elif other.content is None:
            if file.content:
                yield Difference(
                    whole, f"{other.path} was not seen to be closed", file=other, is_certain=False
                )
        else:
            yield from _content(file, other)


def _counterpart(file: File, turn: int, names: set[str], candidates: Mapping[File, int]) -> File | None:
    """The newest file of the same name, in any folder. A name may also hold a time, or a count of saves."""
    rank = file.write.process.rank

    def fits(other: File) -> bool:
        is_own = other.write.process.rank == rank and candidates[other] >= turn and other.name not in names
        return other.name == file.name or (is_own and pattern_of(other.name) == pattern_of(file.name))

    def likeness(other: File) -> tuple[object, ...]:
        ends = [path.split(os.sep)[::-1] for path in (file.path, other.path)]
        shapes = [[pattern_of(part) for part in end] for end in ends]
        common = [len(os.path.commonprefix(sides)) for sides in (ends, shapes)]  # noqa: RUF071
        is_current = candidates[other] >= turn or (file.is_from_background and _is_same_save(file, other))
        return is_current, *common, other.write.process.rank == rank, other.changes[0].when

    return max(filter(fits, candidates), key=likeness, default=None)


def _is_same_save(file: File, other: File) -> bool:
    """The turn at which a background thread writes varies from run to run, so it cannot tell."""
    ours, theirs = file.content, other.content
    has_same_tensors = ours and theirs and ours.tensors and ours.tensors == theirs.tensors
    is_shard = ours and ours.format == "shard" and pattern_of(other.path) == pattern_of(file.path)
    return other.path == file.path or bool(has_same_tensors or is_shard)


def _entries(file: File, owner: File) -> Iterator[tuple[Part, str]]:
    if (content := file.content) and content.format not in ("marker", "other"):
        for name, text in content.tensors.items():
            if not is_log_tensor(name):
                yield Part("tensor", owner, name), text
        for name, text in content.numbers.items():
            if not is_log_number(file, name):
                yield Part("number", owner, name), text


def _content(file: File, other: File) -> Iterator[Difference]:
    held = dict(_entries(other, file))
    is_opaque = file.content is not None and file.content.format == "binary"
    for part, wanted in _entries(file, file):
        if (found := held.get(part)) == wanted:
            continue
        subject = f"{part.name} in {title_of(other.path)}" if part.name else f"the content of {other.path}"
        if is_opaque:
            text = f"{other.path} has other bytes, in a format that faultlab cannot read"
        elif found is None:
            text = f"{subject} is missing"
        elif part.kind == "number" and " " not in found:
            text = f"{subject} is {found}, and not {wanted}"
        else:
            text = f"{subject} differs"
        yield Difference(part, text, file=other, is_certain=not is_opaque)
