"""Explains a failure on several nodes by a path that one node did not find, although another had made it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from faultlab.findings import Finding
from faultlab.history.model import Call, Launch, Process
from faultlab.protocol.events import Missed
from faultlab.protocol.points import path_of
from faultlab.training.files import is_private_to_host
from faultlab.wording import at

_ASK_ONE_RANK = "Let rank 0 alone look for it and broadcast what it finds"


class Miss(NamedTuple):
    process: Process
    missed: Missed
    path: str
    maker: Process | None  # the process on another node that had made the path

    @property
    def is_stale(self) -> bool:
        return self.missed.stale_s is not None

    @property
    def code(self) -> str:
        return "stale-look-up" if self.is_stale else "path-on-another-node"

    @property
    def text(self) -> str:
        missed, process = self.missed, self.process
        where = at(missed.site, missed.library)
        text = f"{process.name} on node {process.node} did not find {self.path}{where}"
        if self.maker is None:
            return f"{text}, as its NFS client had cached that it was missing"
        return f"{text}, which {self.maker.name} had made on the disk of another host"

    @property
    def hint(self) -> str:
        if self.is_stale:
            return (
                "An NFS client remembers for 30 s that a name was missing, even across a barrier. "
                f"{_ASK_ONE_RANK}, or list the folder first, or retry for a minute."
            )
        return f"Each node has its own copy of this folder. {_ASK_ONE_RANK}, or make the path on every node."


def likeliest(launches: Sequence[Launch]) -> Miss | None:
    """Return the miss in the last launch that best explains why that went wrong, if it had any.

    That is the latest one, as a rank that went on after it has coped. A listing says less than a look-up.
    """
    misses = [
        miss for process in launches[-1].processes if process.missed for miss in _misses(launches, process)
    ]
    return max(misses, key=lambda miss: (not miss.missed.is_listing, miss.missed.t), default=None)


def explained(launches: Sequence[Launch], finding: Finding) -> Finding:
    if miss := likeliest(launches):
        return replace(finding, detail=(miss.text, *finding.detail), hint=finding.hint or miss.hint)
    return finding


def _misses(launches: Sequence[Launch], process: Process) -> Iterator[Miss]:
    last = launches[-1]
    made = [(each, call, path) for each in launches for call in each.calls if (path := _made_by(call))]
    own = {path for _, call, path in made if call.process.host == process.host}
    for missed in process.missed:
        if missed.stale_s is not None:
            yield Miss(process, missed, missed.path, None)
        elif is_private_to_host(last, missed.path, is_copy=True) and not _is_about_to_make(process, missed):
            for launch, call, path in reversed(made):
                is_entry = os.path.normpath(os.path.dirname(path)) == os.path.normpath(missed.path)
                is_wanted = is_entry and path not in own if missed.is_listing else path == missed.path
                if (
                    is_wanted
                    and call.process.host != process.host
                    and (launch is not last or call.t < missed.t)
                ):
                    yield Miss(process, missed, path, call.process)
                    break


def _made_by(call: Call) -> str | None:
    made = path_of(call.op) if call.op.startswith(("write:", "mkdir:")) else call.detail.get("to")
    return None if call.failure else made


def _is_about_to_make(process: Process, missed: Missed) -> bool:
    """Return whether a process has only looked because it makes the path if that is missing."""
    later = (call for call in process.calls if call.t > missed.t and not call.failure)
    return any(_made_by(call) == missed.path for call in islice(later, 1))
