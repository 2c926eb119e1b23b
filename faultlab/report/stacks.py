"""Reads faulthandler's and py-spy's stack dumps, folds what is not the user's, and merges equal stacks."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import dropwhile, groupby
from pathlib import Path
from typing import NamedTuple

from faultlab.history.model import Process
from faultlab.observe.sites import Code, kind_of, package_of, unshortened

_THREAD = re.compile(r"(?:Current thread|Thread|Stack) .*")
_FAULTHANDLER_FRAME = re.compile(r'  File "(?P<file>.*)", line (?P<line>\d+|\?+) in (?P<function>.*)')
_PY_SPY_FRAME = re.compile(r"    (?P<function>\S+) \((?P<file>.*?)(?::(?P<line>\d+))?\)")
_FOLDED = ("faultlab", "torch")


class Frame(NamedTuple):
    file: str
    line: str
    function: str


class Line(NamedTuple):
    """A frame, or several that were folded."""

    text: str
    folded: bool


@dataclass
class Stack:
    """What one thread of each of these processes was doing, innermost line first."""

    lines: tuple[Line, ...]
    main: bool
    processes: list[Process] = field(default_factory=list)


def merged_stacks(processes: Iterable[Process]) -> list[Stack]:
    """Every distinct stack once, the main threads first."""
    stacks: dict[tuple[bool, tuple[Line, ...]], Stack] = {}
    for process in processes:
        for index, frames in enumerate(_threads(process.stacks)):
            main = index == 0
            if not main and _is_control_thread(frames):
                continue
            lines = _fold(frames)
            stack = stacks.setdefault((main, lines), Stack(lines, main))
            if process not in stack.processes[-1:]:
                stack.processes.append(process)
    return sorted(stacks.values(), key=lambda stack: not stack.main)


def is_start_up(file: str) -> bool:
    """Whether a frame in `file` that lies outside all of the program's frames only started it."""
    return kind_of(file) is Code.STANDARD or package_of(file) in ("faultlab", "dill")


def _threads(dump: str) -> list[list[Frame]]:
    """The threads of the latest dump in the text, the main one first."""
    threads: list[tuple[str, list[Frame]]] = []
    for line in dump.split("\n"):
        if _THREAD.fullmatch(line):
            if any(header == line for header, _ in threads):
                threads.clear()
            threads.append((line, []))
        elif threads and (match := _FAULTHANDLER_FRAME.fullmatch(line) or _PY_SPY_FRAME.fullmatch(line)):
            function = re.sub(r"^[\w.<>]+\.", "", match["function"])  # only py-spy gives the class
            file = unshortened(match["file"]) if match.re is _PY_SPY_FRAME else match["file"]
            threads[-1][1].append(Frame(file, match["line"] or "?", function))
    if "(most recent call first)" in dump:
        threads.reverse()  # faulthandler lists the newest thread first
    threads.sort(key=lambda thread: not thread[0].endswith('"MainThread"'))
    return [frames for _, frames in threads if frames]


def _is_control_thread(frames: list[Frame]) -> bool:
    files = [f.file for f in frames if kind_of(f.file) is not Code.STANDARD or f.file == "<string>"]
    return set(map(package_of, files)) == {"faultlab"}


def _fold(frames: list[Frame]) -> tuple[Line, ...]:
    program = list(dropwhile(lambda frame: is_start_up(frame.file), reversed(frames)))[::-1]
    lines: list[Line] = []
    for folded, run in groupby(program or frames, key=lambda frame: package_of(frame.file) in _FOLDED):
        if folded:
            lines.append(Line(_summary(list(run)), True))
        else:
            lines += (Line(f"{Path(f.file).name}:{f.line} in {f.function}", False) for f in run)
    # Innermost, faultlab's frames only pass the program's call on. They would read as if it were stuck.
    return tuple(lines[1:] if len(lines) > 1 and lines[0].text == "(faultlab)" else lines)


def _summary(run: list[Frame]) -> str:
    """Names the function of torch that was called, not the wrappers around it."""
    names = [frame.function for frame in reversed(run) if package_of(frame.file) == "torch"]
    public = (name for name in names if not re.match(r"_|wrap|inner|decorate|<", name))
    held = any(frame.function == "_fire" and package_of(frame.file) == "faultlab" for frame in run)
    parts = ["held by a fault"] if held else []
    if names:
        parts.append(f"torch: {next(public, names[0])}")
    return f"({', in '.join(parts) or 'faultlab'})"
