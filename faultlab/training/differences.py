"""Lists how one final state differs from another.

A state is compared part by part, so that `reference.py` can drop the parts on which even fault-free runs
disagree. Checkpoints are compared by the tensors and numbers in them. Their paths may hold a time or a
counter, so each expected file is first paired with the most similar file of the other state.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

from faultlab.training.files import File, title_of
from faultlab.training.model import FinalState, RankKey
from faultlab.training.saves import pattern_of, role_of
from faultlab.training.sizes import relative_distance, size_text
from faultlab.wording import counted

# These are the states of torch's generators for the CPU and for a GPU, of NumPy's, and of Python's.
TORCHS_STATE, _NUMPYS_STATE = "uint8[5056]", "uint32[624]"
_RANDOM_STATES = (TORCHS_STATE, "uint8[16]", "uint8[816]", _NUMPYS_STATE, "625 numbers ")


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
    problem: Literal["differs", "missing", "stale", "torn", "unreadable"] = "differs"


def parts_of(state: FinalState) -> Iterator[Part]:
    yield from (Part("steps", key) for key, count in state.turns.items() if count)
    yield from (Part("weights", key, name=name) for key, digests in state.weights.items() for name in digests)
    for file in (*state.checkpoint, *state.other_results):
        yield from parts_in(file)


def parts_in(file: File) -> Iterator[Part]:
    return (part for part, _ in _entries(file, file))


def differences(expected: FinalState, found: FinalState) -> list[Difference]:
    """Return the differences in the steps, the weights, the last checkpoint, and the other files."""
    return [
        *_step_differences(expected, found),
        *_weight_differences(expected, found),
        *file_differences(expected.checkpoint, expected.files, found.files),
        *_result_differences(expected, found),
    ]


def _result_differences(expected: FinalState, found: FinalState) -> Iterator[Difference]:
    """Compare the other files. One that a later file supersedes need not be there, as it may be pruned."""
    newest = {pattern_of(file.path): turn for file, turn in sorted(expected.files.items(), key=itemgetter(1))}
    paths = {file.path: file for file in found.files}
    for file in expected.other_results:
        turn = expected.files[file]
        if other := paths.get(file.path):
            yield from file_differences([file], {file: turn}, {other: found.files[other]})
        elif turn == newest[pattern_of(file.path)]:
            alike = {f: t for f, t in found.files.items() if pattern_of(f.path) == pattern_of(file.path)}
            yield from file_differences([file], {file: turn}, alike)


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
            yield Difference(whole, f"{file.path} is missing", problem="missing")
            continue
        is_older = unpaired.pop(other) < turn or (file.is_from_background and other.path in earlier_paths)
        if other.is_torn and not file.is_torn:
            yield Difference(whole, f"{other.path} is incomplete", other, "torn")
        elif is_older and not _is_same_background_save(file, other):
            newest = f"the newest is {other.path}, from an earlier step"
            newest = "it is from an earlier step" if other.path == file.path else newest
            yield Difference(whole, f"{file.path} was not written at the last save; {newest}", other, "stale")
        elif file.was_renamed and not other.was_renamed and other.path != file.path:
            yield Difference(whole, f"{other.path} was never renamed to its final name", other, "torn")
        elif other.content:
            yield from _content_differences(file, other)
        elif file.content:
            yield Difference(whole, f"{other.path} was not seen to be closed", other, "unreadable")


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
    """Yield a file's tensors and numbers as parts of the `expected` file. An unknown one has no value."""
    if file.content and file.content.format not in ("marker", "other"):
        numbers = dict.fromkeys(file.content.unreadable, "") | file.content.numbers
        yield from ((Part("tensor", file=expected, name=n), v) for n, v in file.content.tensors.items())
        yield from ((Part("number", file=expected, name=n), v) for n, v in numbers.items())


def _content_differences(file: File, other: File) -> Iterator[Difference]:
    if not file.content:
        return
    held, unreadable = dict(_entries(other, file)), set(file.content.unreadable)
    for part, wanted in _entries(file, file):
        found = held.get(part)
        if file.content.format == "binary" and found != wanted:
            text = f"{other.path} has other bytes, in a format that faultlab cannot read"
            yield Difference(part, text, other, "unreadable")
        elif part.name in unreadable and not (wanted and found == wanted):
            yield Difference(part, f"faultlab cannot read {entry_name(part, other)}", other, "unreadable")
        elif found != wanted:
            yield Difference(part, f"{entry_name(part, other)} {_how(part, other, found, wanted)}", other)


def _how(part: Part, other: File, found: str | None, wanted: str) -> str:
    if found is None:
        return "is missing"
    if part.kind == "number" and " " not in found + wanted:  # A long list has only a digest to show.
        return f"is {found}, and not {wanted}"
    sketches = [
        file.content.sketches.get(part.name) if file and file.content else None for file in (other, part.file)
    ]
    if sketches[0] and sketches[1] and (size := relative_distance(sketches[0], sketches[1])):
        return f"differs by {size_text(size)}"
    return "differs"


def is_unknown(part: Part) -> bool:
    """Return whether an entry could not be read, and not even its bytes are known."""
    content = part.file.content if part.file else None
    return content is not None and part.name in content.unreadable and part.name not in content.numbers


def is_random_state(part: Part) -> bool:
    """Return whether an entry is the state of a generator, by its size, or a number that comes with one."""
    content = part.file.content if part.file else None
    if content is None:
        return False
    if (content.tensors.get(part.name) or content.numbers.get(part.name, "")).startswith(_RANDOM_STATES):
        return True
    parent, _, last = part.name.rpartition(".")
    siblings = (content.tensors.get(f"{parent}.{key}".lstrip("."), "") for key in ("1", "key"))
    is_numpys = part.kind == "number" and any(text.startswith(_NUMPYS_STATE) for text in siblings)
    return is_numpys and (last.isdigit() or last == "pos")


def thing_of(file: File, entry: str) -> str:
    """Name what an entry belongs to: its key in a checkpoint, or its file if that is a bare state_dict."""
    key = re.split(r"\.| from ", entry)[0]
    has_keys = file.content is not None and (bool(file.content.numbers) or file.name == ".metadata")
    if key and has_keys:
        return f"item {key}" if key.isdigit() else key
    return re.sub(r"\d+", "N", file.name)


def entry_name(part: Part, file: File) -> str:
    """Name a tensor or a number in a file, as in "weight in model.pt"."""
    return f"{part.name} in {title_of(file.path)}" if part.name else f"the content of {file.path}"
