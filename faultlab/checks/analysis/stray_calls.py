"""Finds the call that put the members of a group out of step: one that only some of them make.

When two ranks issue different collectives, either call could be the wrong one. A call is suspect if its stack
has a line that the other ranks never passed. That alone proves little, since a rank that ran out of batches
also gets to new lines while its peers are still training. So a suspect is certain only with further evidence.

The stray call can lie before the first clash, because a collective pairs with any other of its kind and
shape. So the search covers the last training step, and goes on for as long as the ranks' lines differ.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from math import inf
from typing import NamedTuple

from faultlab.history.model import Call, Process
from faultlab.protocol.events import Site
from faultlab.protocol.points import COLLECTIVES

Row = Sequence[Call]  # the collectives that the members issued at one position
_MOST_ROWS = 1024  # This bounds the search in a job whose ranks run different code by design.


class Stray(NamedTuple):
    calls: list[Call]  # one for each rank that made it
    line: Site  # the innermost line that the other ranks never passed
    is_certain: bool  # Otherwise these ranks may only have left a loop before the others.

    @property
    def call(self) -> Call:
        return self.calls[0]

    @property
    def processes(self) -> list[Process]:
        return [call.process for call in self.calls]

    @property
    def is_blamed(self) -> bool:
        """Code for one rank is nearly always for rank 0, and uneven shards leave the last ranks short."""
        return self.is_certain or [process.rank for process in self.processes] == [0]

    @property
    def blame(self) -> tuple[Site | None, Site | None]:
        if not self.is_blamed:
            return None, None
        return self.line, self.call.library if self.line == self.call.site else None


def is_hidden(call: Call) -> bool:
    """Return whether a wrapper or a library issued a collective, so that the program's line shows none."""
    return bool(call.detail.get("by") or call.library)


def in_background(call: Call) -> bool:
    # A process's first call is the program's start, on its main thread.
    return call.thread != call.process.calls[0].thread


def line_in_handler(call: Call, ordinary: Iterable[Call]) -> tuple[Site | None, Site | None]:
    """Return the innermost line behind a signal handler's call that no `ordinary` call has passed.

    A handler may call a function that is sound elsewhere, such as the job's usual save.
    """
    forms = {other.form: other for other in ordinary if "handler" not in other.detail}
    passed = {str(line) for other in forms.values() for line in stack_of(other)}  # Runs differ in folders.
    line = next((line for line in reversed(stack_of(call)) if str(line) not in passed), call.site)
    return line, call.library if line == call.site else None


def stray_call(clash: Row, earlier: Iterable[Row]) -> Stray | None:
    """Return the stray call, given the row of a clash and the rows before it, latest first."""
    if any(in_background(call) and not call.detail.get("native") for call in clash):
        return None
    step_began = {call.process: _step_began(call) for call in clash}
    rows = [clash]
    for row in islice(earlier, _MOST_ROWS):
        is_in_last_step = any(call.t > step_began.get(call.process, inf) for call in row)
        if not is_in_last_step and len(set(map(stack_of, row))) == 1:
            break
        rows.append(row)
    rows.reverse()
    search, first = _Search(), None
    for stray in (stray for row in rows for stray in search.strays(row, rows)):
        if stray.is_certain:
            return stray
        first = first or stray
    return first


def _step_began(call: Call) -> float:
    """Return when the optimizer last stepped before a call, or infinity if it never had."""
    steps = (other.t for other in reversed(call.process.calls) if other.op == "step" and other.t < call.t)
    return next(steps, inf)


def unanswered_call(row: Row, absent: Sequence[Process]) -> Stray | None:
    """Return the stray call, if the `absent` members went on without ever passing its line."""
    line = _Search().unshared_line(row[0], absent)
    return Stray(list(row), line, is_certain=True) if line else None


class _Search:
    def __init__(self) -> None:
        self._lines_of = cache(_lines_of)

    def unshared_line(self, call: Call, peers: Sequence[Process]) -> Site | None:
        lines = (
            line for line in reversed(stack_of(call)) if not any(line in self._lines_of(p) for p in peers)
        )
        return next(lines, None)

    def strays(self, row: Row, out_of_step: Sequence[Row]) -> Iterable[Stray]:
        for stack in dict.fromkeys(map(stack_of, row)):
            calls = [call for call in row if stack_of(call) == stack]
            others = [call for call in row if call not in calls]
            call, peers = calls[0], [other.process for other in others]
            if not (others and (line := self.unshared_line(call, peers))):
                continue
            is_routine = not self.unshared_line(
                others[0], [call.process]
            )  # Both have been at the other line.
            if not is_routine and _have_one_purpose(call, others[0]):
                continue  # These are two branches that are meant to meet, such as a root's and a receiver's.
            later = (c for each in out_of_step for c in each if c.process is call.process and c.t > call.t)
            came_back = any(not self.unshared_line(c, peers) for c in later)
            # A peer that still has batches would be in a collective of its model.
            is_past_training = is_hidden(call) and is_routine and not any(map(_is_of_model, others))
            is_certain = came_back or is_past_training or all(_jumped_over(other, call) for other in others)
            if is_certain or is_hidden(call):
                yield Stray(calls, line, is_certain)


def _have_one_purpose(call: Call, other: Call) -> bool:
    """Return whether two calls could be one collective, in which a rank has one wrong argument."""
    differing = {
        key for key in ("by", "reduce", "dtype", "shapes") if call.detail.get(key) != other.detail.get(key)
    }
    return call.op == other.op and differing in (set(), {"dtype"}, {"shapes"}, {"reduce"})


def _is_of_model(call: Call) -> bool:
    return is_hidden(call) or bool(call.detail.get("native"))


def stack_of(call: Call) -> tuple[Site, ...]:
    """Return the known lines that led to a call, outermost first."""
    return (*reversed(call.callers), call.site) if call.site else ()


def _lines_of(process: Process) -> set[Site]:
    return {line for call in {call.form: call for call in process.calls}.values() for line in stack_of(call)}


def _jumped_over(other: Call, call: Call) -> bool:
    """Return whether the peer that made `other` went from a line before that of `call` to one after it."""
    stack, other_stack = stack_of(call), stack_of(other)
    depth = next(
        (n for n, pair in enumerate(zip(stack, other_stack, strict=False)) if pair[0] != pair[1]), None
    )
    if depth is None:
        return False
    line, after = stack[depth], other_stack[depth]
    earlier = (c for c in reversed(other.process.calls) if c.t < other.t and not c.parent)
    previous = next((stack_of(c) for c in earlier if c.op in (*COLLECTIVES, "init", "step")), ())
    # If its previous call was outside this function, the peer came in at the top.
    before = previous[depth] if previous[:depth] == stack[:depth] and len(previous) > depth else line
    return before.file == line.file == after.file and before.line <= line.line < after.line
