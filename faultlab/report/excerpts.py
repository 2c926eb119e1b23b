"""Chooses the tracebacks, output and stacks that explain a run.

Ranks tend to fail alike, so texts that differ only in details such as ports are merged and shown once. Frames
that only started the program are dropped, and runs of frames inside torch or faultlab are folded.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, groupby
from pathlib import Path
from typing import NamedTuple

from faultlab.c10d.errors import (
    WORKER_FAILED_ERROR,
    comparable,
    is_native_frame,
    is_native_log,
    without_rank_prefix,
)
from faultlab.checks.printed_errors import printed_error
from faultlab.findings import Finding
from faultlab.history.model import Launch, Process
from faultlab.observe.sites import Code, expand_short_path, kind_of, package_of
from faultlab.protocol.events import Error
from faultlab.wording import without_ansi

_TAIL_LINES = 8  # The page and the run's folder have the rest of the output.
_TAIL_BYTES = 64_000  # This is enough to reach what came before a long traceback or C++ backtrace.
_FRAME = re.compile(r'  File "(.*)", line .*\n(?:    .*\n)*')
_FRAMES = re.compile(rf"^(?:{_FRAME.pattern})+", re.MULTILINE)
_HEADER = "Traceback (most recent call last):\n"


@dataclass
class Excerpt:
    """A text from the first of `processes`. The texts of the others differ only in ports and the like."""

    text: str
    processes: list[Process] = field(default_factory=list)


def distinct_tracebacks(processes: Iterable[Process]) -> list[Excerpt]:
    return _merged((process, _traceback(process.error)) for process in processes if process.error)


def relevant_tracebacks(launch: Launch, findings: Sequence[Finding]) -> list[Excerpt]:
    """Return the tracebacks to show. Injected and communication errors appear only if they failed a check."""
    named = _ended_wrongly(findings)
    crashed = [process for process in launch.processes if process.error and not process.error.origin]
    crashed = [process for process in crashed if process in named or not _only_reports_ranks(launch, process)]
    first = [process for process in crashed if process in named] or named
    chosen = dict.fromkeys([*first, *crashed])
    errors = {process: process.error or printed_error(process) for process in chosen}
    return _merged((process, _folded(_traceback(error))) for process, error in errors.items() if error)


def relevant_output(launch: Launch, findings: Sequence[Finding]) -> list[Excerpt]:
    """Return the last output of the processes that ended wrongly or are to blame, without tracebacks."""
    culprits = [process for finding in findings for process in finding.culprit_processes]
    helpers = [process for process in launch.processes if process.role != "rank"]
    crashed = [helper for helper in helpers if helper.exit and helper.exit.code and not helper.exit.ended_as]
    valueless = [
        process for finding in findings if finding.check == "values" for process in finding.processes
    ]
    chosen = [*culprits, *_ended_wrongly(findings), *valueless]
    chosen += [helper for helper in crashed if not _only_reports_ranks(launch, helper)]
    if not launch.ranks:
        chosen += helpers
    errors = [*(process.error for process in launch.processes), *map(printed_error, _ended_wrongly(findings))]
    known = {line.strip() for error in errors if error for line in without_ansi(error.traceback).split("\n")}
    quoted = {without_ansi(line).strip() for finding in findings for line in finding.detail}
    return _merged((process, _tail(process, known, quoted)) for process in dict.fromkeys(chosen))


def _only_reports_ranks(launch: Launch, process: Process) -> bool:
    """Return whether a process is a launcher whose error only reports the failure of its ranks."""
    failed = any(rank.exit and rank.exit.code != 0 for rank in launch.ranks)
    own_error = process.error and process.error.type != WORKER_FAILED_ERROR
    return process.role == "launcher" and failed and not own_error


def _ended_wrongly(findings: Sequence[Finding]) -> list[Process]:
    outcomes = [finding for finding in findings if finding.check == "outcome"]
    causes = [finding for finding in outcomes if not finding.consequence]
    return [process for finding in causes for process in (*finding.culprit_processes, *finding.processes)]


def _merged(texts: Iterable[tuple[Process, str]]) -> list[Excerpt]:
    excerpts: dict[str, Excerpt] = {}
    for process, text in texts:
        if text:
            excerpts.setdefault(comparable(text), Excerpt(text)).processes.append(process)
    return list(excerpts.values())


def _folded(traceback: str) -> str:
    """Shorten a traceback by folding torch's frames. The page shows the whole traceback."""
    text = _FRAMES.sub(lambda frames: _with_torch_folded(frames[0]), traceback)
    return "\n".join(line for line in text.split("\n") if not is_native_frame(line))


def _with_torch_folded(frames: str) -> str:
    """Keep only the last of three or more consecutive frames in torch."""
    parts = []
    for in_torch, run in groupby(_FRAME.finditer(frames), key=lambda frame: package_of(frame[1]) == "torch"):
        texts = [frame[0] for frame in run]
        if in_torch and len(texts) > 2:
            texts[:-1] = [f"  ({len(texts) - 1} frames in torch)\n"]
        parts += texts
    return "".join(parts)


def _traceback(error: Error) -> str:
    """Return an error's traceback without the frames that only started the program."""
    first, *parts = (error.traceback or f"{error.type}: {error.message}").split(_HEADER)
    return _HEADER.join([first, *map(_without_start_up, parts)]).rstrip()


def _without_start_up(frames: str) -> str:
    start = 0
    while (frame := _FRAME.match(frames, start)) and _is_start_up(frame[1]):
        start = frame.end()
    return frames[start:] if _FRAME.match(frames, start) else frames


def _tail(process: Process, known: set[str], quoted: set[str]) -> str:
    """Return the last lines of stdout and stderr together. A progress bar keeps only its last state."""
    streams = []
    for text in map(without_ansi, process.output.tails(_TAIL_BYTES)):
        lines = (without_rank_prefix(line.rstrip().rpartition("\r")[2]) for line in text.split("\n"))
        streams.append(_without_noise([line for line in lines if line and line.strip() not in known]))
    stdout, stderr = streams
    if stderr and stderr[-1].strip() in quoted:  # A finding already shows this output.
        stderr = []
    stderr = stderr[-max(_TAIL_LINES - len(stdout), _TAIL_LINES - 2) :]
    return "\n".join([*stdout, *stderr][-_TAIL_LINES:])


def _without_noise(lines: list[str]) -> list[str]:
    """Drop C++ backtraces, and all but the last of the C++ log lines that say the same."""
    latest = {comparable(line): index for index, line in enumerate(lines)}
    return [
        line
        for index, line in enumerate(lines)
        if not is_native_frame(line) and (latest[comparable(line)] == index or not is_native_log(line))
    ]


_THREAD = re.compile(r"(?:Current thread|Thread|Stack) .*")
_FAULTHANDLER_FRAME = re.compile(r'  File "(?P<file>.*)", line (?P<line>\d+|\?+) in (?P<function>.*)')
_PY_SPY_FRAME = re.compile(r"    (?P<function>\S+) \((?P<file>.*?)(?::(?P<line>\d+))?\)")
_FOLDED = ("faultlab", "torch")


class Frame(NamedTuple):
    file: str
    line: str
    function: str


class Line(NamedTuple):
    """A line of a stack, which shows one frame or several that were folded."""

    text: str
    folded: bool


@dataclass
class Stack:
    """What one thread of each of these processes was doing, innermost line first."""

    lines: tuple[Line, ...]
    main: bool
    processes: list[Process] = field(default_factory=list)


def merged_stacks(processes: Iterable[Process]) -> list[Stack]:
    """Parse the stack dumps of faulthandler or py-spy. Return each distinct stack, main threads first."""
    stacks: dict[tuple[bool, tuple[Line, ...]], Stack] = {}
    for process in processes:
        for index, frames in enumerate(_threads(process.stacks)):
            main = index == 0
            if not main and _is_control_thread(frames):
                continue
            lines = _stack_lines(frames)
            stack = stacks.setdefault((main, lines), Stack(lines, main))
            if process not in stack.processes[-1:]:
                stack.processes.append(process)
    return sorted(stacks.values(), key=lambda stack: not stack.main)


def _is_start_up(file: str) -> bool:
    """Return whether a frame in `file` only started the program, if it is outside the program's frames."""
    return kind_of(file) is Code.STANDARD or package_of(file) in ("faultlab", "dill")


def _threads(dump: str) -> list[list[Frame]]:
    """Return the frames of each thread in the latest dump in the text, the main thread first."""
    threads: list[tuple[str, list[Frame]]] = []
    for line in dump.split("\n"):
        if _THREAD.fullmatch(line):
            if any(header == line for header, _ in threads):
                threads.clear()
            threads.append((line, []))
        elif threads and (match := _FAULTHANDLER_FRAME.fullmatch(line) or _PY_SPY_FRAME.fullmatch(line)):
            function = re.sub(r"^[\w.<>]+\.", "", match["function"])  # Only py-spy gives the class.
            file = expand_short_path(match["file"]) if match.re is _PY_SPY_FRAME else match["file"]
            threads[-1][1].append(Frame(file, match["line"] or "?", function))
    if "(most recent call first)" in dump:
        threads.reverse()  # faulthandler lists the newest thread first.
    threads.sort(key=lambda thread: not thread[0].endswith('"MainThread"'))
    return [frames for _, frames in threads if frames]


def _is_control_thread(frames: list[Frame]) -> bool:
    files = [f.file for f in frames if kind_of(f.file) is not Code.STANDARD or f.file == "<string>"]
    return set(map(package_of, files)) == {"faultlab"}


def _stack_lines(frames: list[Frame]) -> tuple[Line, ...]:
    program = list(dropwhile(lambda frame: _is_start_up(frame.file), reversed(frames)))[::-1]
    lines: list[Line] = []
    for folded, run in groupby(program or frames, key=lambda frame: package_of(frame.file) in _FOLDED):
        if folded:
            lines.append(Line(_folded_frames(list(run)), True))
        else:
            lines += (Line(f"{Path(f.file).name}:{f.line} in {f.function}", False) for f in run)
    # An innermost line for faultlab only passes a call on, and would suggest that faultlab is stuck.
    return tuple(lines[1:] if len(lines) > 1 and lines[0].text == "(faultlab)" else lines)


def _folded_frames(run: list[Frame]) -> str:
    """Summarize folded frames by the function of torch that was called, not by the wrappers around it."""
    names = [frame.function for frame in reversed(run) if package_of(frame.file) == "torch"]
    public = (name for name in names if not re.match(r"_|wrap|inner|decorate|<", name))
    held = any(frame.function == "_fire" and package_of(frame.file) == "faultlab" for frame in run)
    parts = ["held by a fault"] if held else []
    if names:
        parts.append(f"torch: {next(public, names[0])}")
    return f"({', in '.join(parts) or 'faultlab'})"
