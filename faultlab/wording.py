"""Phrases for ranks, calls, times and errors, so that all findings and reports name them alike."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence, Sized
from itertools import groupby

from faultlab.c10d.errors import CHECKPOINT_ERROR, quoted_checkpoint_errors, without_boilerplate
from faultlab.history.model import Call, Process, Wait
from faultlab.observe.sites import package_of
from faultlab.protocol.events import Error, Exit, Site
from faultlab.scenario import Fault

_LONGEST_QUOTE = 200  # characters; a program's text can be of any length, and a message is one sentence
_LONG_S = 300
_DAY_S = 24 * 3600
# This matches a terminal's control sequences, such as colours, its links and titles, and a change of font.
_ANSI = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-Z])")

FILE_VERBS = {"write": "wrote", "read": "read", "rename": "renamed", "remove": "removed", "mkdir": "made"}
# NCCL refuses a tensor on the CPU, and ReduceOp.BOR.
AGREE_ON_FLAG = (
    "Once a step, all_reduce the flag with ReduceOp.MAX, in a tensor on the model's device, so that all "
    "ranks save and leave together."
)


def describe_ranks(processes: Iterable[Process]) -> str:
    """Name the processes, as in "ranks 0, 2-7" or "rank 1 (attempt 2) and launcher 0"."""
    numbers: dict[str, set[int]] = {}
    others: dict[str, None] = {}
    for process in processes:
        if process.role == "rank" and process.rank is not None:
            numbers.setdefault(process.name.removeprefix(f"rank {process.rank}"), set()).add(process.rank)
        else:
            others[process.name] = None
    return listed([rank_numbers(ranks) + suffix for suffix, ranks in numbers.items()] + list(others))


def rank_numbers(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    spans = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)


def listed(parts: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(parts[:-1])} {last} {parts[-1]}" if len(parts) > 1 else "".join(parts)


def was(subjects: Sized) -> str:
    return "was" if len(subjects) == 1 else "were"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def measured(seconds: float) -> str:
    return f"{seconds:.3f} s" if seconds < 1 else f"{seconds:.2f} s"


def roughly(seconds: float) -> str:
    """Give a long time in whole minutes, and any other in whole seconds."""
    return limit(round(seconds / 60) * 60 if seconds > _LONG_S else round(seconds))


def limit(seconds: float) -> str:
    """Format a duration that the user set, as the user would have typed it."""
    if seconds >= 2 * _DAY_S and seconds % _DAY_S == 0:
        return f"{seconds / _DAY_S:,.10g} days"
    if seconds >= 120 and seconds % 60 == 0:
        return f"{seconds / 60:g} min"
    return f"{seconds * 1000:g} ms" if 0 < seconds < 1 else f"{seconds:g} s"


def source_text(site: Site | None, library: Site | None = None) -> str:
    """Format a source line, as in "train.py:31 (transformers, trainer.py:2500)"."""
    return f"{site} ({package_of(library.file)}, {library})" if site and library else str(site or "")


def at(site: Site | None, library: Site | None = None) -> str:
    return f" at {source_text(site, library)}" if site else ""


def call_name(call: Call) -> str:
    if call.op.startswith("store.") and call.detail.get("keys"):
        return f"{call.op} of {quoted(call.detail['keys'][0])}"
    return call.op if call.op in ("start", "exit") else f"{call.op} #{call.nth}"


def call_at(call: Call) -> str:
    return call_name(call) + at(call.site, call.library)


def without_ansi(text: str) -> str:
    return _ANSI.sub("", text)


def first_line(text: str) -> str:
    """Return the first line of an error message, without the position in gloo's source."""
    return clipped(without_boilerplate(without_ansi(text).strip().partition("\n")[0]))


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def quoted(value: object) -> str:
    return clipped(repr(value))


def error_text(error: Error) -> str:
    """Give an error's type and first line. If that line ends in a colon, the next one has the cause."""
    if inner := inner_errors(error):
        return f"{error.type}: " + listed(list(dict.fromkeys(map(error_text, inner))))
    message = re.sub(r"\A(.*:)[^\S\n]*\n\s*", r"\1 ", without_ansi(error.message).strip())
    return f"{error.type}: {first_line(message).rstrip()}" if message else error.type


def exit_text(end: Exit) -> str:
    if end.signal:
        return f"died of {end.signal}"
    return "ended" if end.code is None else f"exited {end.code}"


def cap_text(wait: Wait) -> str:
    """Say that a wait's timeout is faultlab's and not the program's, or else return an empty string."""
    if wait.timeout_s and wait.asked_s and wait.asked_s > wait.timeout_s:
        return f"faultlab's comm_timeout, in place of the program's {limit(wait.asked_s)}"
    # faultlab itself calls init_process_group for a function, so that call has no source line.
    call = wait.call.parent or wait.call
    maker = call.member.call if call.member else call
    inherits = not call.member or call.member.asked_s == wait.asked_s
    if wait.timeout_s and maker and maker.op == "init" and maker.site is None and inherits:
        return "faultlab's comm_timeout; the program has set none"
    return ""


def cap_note(wait: Wait) -> str:
    """Return `cap_text` with the timeout, in parentheses, for a message in which that timeout ran out."""
    return f" (the timeout of {limit(wait.timeout_s or 0)} is {cap})" if (cap := cap_text(wait)) else ""


def timeout_text(wait: Wait) -> str:
    """Describe a wait's timeout in parentheses, or return an empty string if it is unknown."""
    if not wait.asked_s:
        return ""
    cap = cap_text(wait)
    return f" (its timeout: {limit(wait.timeout_s or wait.asked_s)}{cap and ', which is '}{cap})"


def wait_text(wait: Wait) -> str:
    ending = {
        "completed": "completed in the end",
        "aborted": "was aborted in the end",
        "raised": f"raised in the end: {first_line(wait.error or '')}",
        "pending": "never returned",
    }[wait.ended]
    return f"{call_at(wait.call)} on {wait.process.name} {ending}{timeout_text(wait)}"


def with_keys(wording: str, fault: Fault) -> str:
    """Fill the fault's keys into an action's wording. The caller fills in `{was}`."""
    keys = {key.name: getattr(fault, key.name) for key in fault.action.keys}
    durations = {key.name for key in fault.action.keys if key.type in ("duration", "period")}
    return wording.format(was="{was}", **keys | {name: limit(keys[name] or 0) for name in durations})


def first_few(names: Iterable[str], most: int = 3) -> str:
    """List the first names in alphabetical order, and say how many more there are."""
    names = sorted(names)
    return listed([*names[:most], f"{len(names) - most} more"] if len(names) > most else names)


def inner_errors(error: Error) -> list[Error]:
    """Return the errors inside a CheckpointException, which all ranks raise if one fails to save or load.

    If the history does not list them, they are parsed from the exception's message.
    """
    if error.type != CHECKPOINT_ERROR:
        return []
    if error.members:
        return list(error.members)
    return [Error(kind, message) for kind, message in quoted_checkpoint_errors(error.message)]
