"""The renames, removals and reads that a timeline shows, and what it says of them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Container, Iterator

from faultlab.grouping import grouped
from faultlab.history.model import Call, Launch
from faultlab.protocol.points import path_of
from faultlab.sandbox.paths import is_within

_VERBS = {"write": "wrote", "read": "read", "rename": "renamed", "remove": "removed", "mkdir": "made"}
_SHOWN = ("read", "rename", "remove")
_LATEST = 2  # series of each kind, in each process


def file_text(call: Call, more: int = 0) -> str:
    what = str(path_of(call.op)) + (f" to {call.detail['to']}" if "to" in call.detail else "")
    if call.failure:
        return f"failed to {_kind(call)} {what} ({call.failure})"
    verb = "began to write" if _kind(call) == "write" and not call.closed else _VERBS[_kind(call)]
    return f"{verb} {what}" + (f" and {more} more" if more else "")


def file_series(launch: Launch, told: Container[Call | None]) -> Iterator[tuple[Call, str]]:
    """The latest series of like operations from one line, and any that took away a file needed later."""
    calls = [call for call in launch.calls if path_of(call.op) is not None and not call.left_out]
    missed = [call for call in calls if call.failure == "ENOENT" and _kind(call) != "mkdir"][-_LATEST:]
    shown = (call for call in calls if _is_shown(call) and call not in told)
    for own in grouped(shown, lambda call: call.process):
        series = [list(run) for _, run in itertools.groupby(own, _series_key)]
        for alike in grouped(series, lambda run: _kind(run[0])):
            for index, run in enumerate(alike):
                cause = next((call for call in run if any(_took_away(call, one) for one in missed)), None)
                if cause or index >= len(alike) - _LATEST:
                    # A tree is removed from its leaves up, so the last one names it best.
                    yield (call := cause or run[-1]), file_text(call, len(run) - 1)


def _kind(call: Call) -> str:
    return call.op.partition(":")[0]


def _series_key(call: Call) -> object:
    return _kind(call), call.site, call.failure


def _is_shown(call: Call) -> bool:
    """Libraries read many files of their own outside the working folder."""
    is_foreign = _kind(call) == "read" and os.path.isabs(path_of(call.op) or "") and not call.failure
    return _kind(call) in _SHOWN and not is_foreign and "compiler" not in call.detail


def _took_away(call: Call, missed: Call) -> bool:
    is_change = _kind(call) != "read" and not call.failure and call.t < missed.t
    return is_change and is_within(path_of(missed.op) or "", path_of(call.op) or "")
