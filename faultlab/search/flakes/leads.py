"""Finds the leads in a run: two calls on one file or key, with no order between them.

If one of the two changes what the other uses, they may also come the other way round, and a pause before the
first makes them do so. Most such pairs are harmless, as when all ranks append to a log. So each lead has a
`Kind`, which says how likely it is to matter. Only the test's own outcome decides whether it does.
"""

from __future__ import annotations

import enum
import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from faultlab.grouping import first_and_last, grouped
from faultlab.history.model import Call, Launch
from faultlab.protocol.events import Site
from faultlab.protocol.existing_tests import LOOK_UP
from faultlab.protocol.points import path_of
from faultlab.search.flakes.happens_before import HappensBefore, keys_of, thread_of, waits_for_keys

# The calls on one name are compared pairwise, so only the first and last few of each line count.
_MOST_OF_A_LINE, _MOST_OF_A_NAME = 4, 200
_CHANGES = ("change", "add", "remove")


class Kind(enum.IntEnum):
    """What is wrong with a pair of calls, if anything is. The likeliest kind is the lowest."""

    CHECK_THEN_ACT = 0  # A thread checks a name and then changes it, and another thread checks it too.
    USE = 1  # One call reads what the other makes, replaces or removes.
    OVERWRITE = 2  # Both calls change the name.
    # Programs mostly do this on purpose, as when both calls make a folder or append to a file. Or else the
    # run itself shows that these lines can live with either order.
    SHARED = 3


class Lead(NamedTuple):
    kind: Kind
    first: Call  # This call came first in the run. For a check-then-act, it is the act.
    second: Call
    check: Call | None = None  # The check that led to `first`.


class _Access(NamedTuple):
    call: Call
    name: str
    # "inside" is any use of a name in this folder or store, and "entry" a change to a folder's own list.
    how: Literal["read", "list", "inside", "entry", "change", "add", "remove"]


def leads_in(launch: Launch, order: HappensBefore) -> list[Lead]:
    """Return the leads, with the likeliest first."""
    accesses = (access for call in launch.calls if call.parent is None for access in _accesses(call))
    by_name = grouped(accesses, lambda access: access.name)
    leads: list[Lead] = []
    for on_one_name in by_name:
        if any(access.how in (*_CHANGES, "list") for access in on_one_name):
            few = first_and_last(on_one_name, _MOST_OF_A_LINE, _line)[0]
            leads += _leads_among(first_and_last(few, _MOST_OF_A_NAME)[0], order)
    tolerant, orders = (
        _tolerant_lines(by_name),
        Counter((lead.first.site, lead.second.site) for lead in leads),
    )

    def reconsidered(lead: Lead) -> Lead:
        first, second = lead.first.site, lead.second.site
        has_passed_reversed = first != second and (second, first) in orders
        is_harmless = lead.kind is Kind.USE and (has_passed_reversed or {first, second} & tolerant)
        return lead._replace(kind=Kind.SHARED) if is_harmless else lead

    # Two lines that meet often have had many chances to go wrong.
    return sorted(
        map(reconsidered, leads),
        key=lambda lead: (lead.kind, orders[lead.first.site, lead.second.site], lead.first.t),
    )


def _tolerant_lines(by_name: list[list[_Access]]) -> set[Site | None]:
    """Return the lines that have read a name both before and after it was made, as a line that polls does."""
    before, after = set[Site | None](), set[Site | None]()
    for accesses in by_name:
        made_t = next((access.call.t for access in accesses if access.how in ("change", "add")), None)
        for call in (access.call for access in accesses if access.how == "read"):
            if made_t is not None and not waits_for_keys(call):
                (before if call.t < made_t else after).add(call.site)
    return before & after


def _line(access: _Access) -> object:
    return thread_of(access.call), access.call.site, access.how


def _accesses(call: Call) -> Iterator[_Access]:
    if call.op == LOOK_UP:
        yield from _on_path(call, call.detail["path"], "list" if call.detail["is_listing"] else "read")
    elif path := path_of(call.op):
        if call.op.startswith("read:"):
            yield from _on_path(call, path, "read")
        elif call.op.startswith(("remove:", "rename:")):
            yield from _on_path(call, path, "remove")
        else:
            is_shared = call.op.startswith("mkdir:") or call.detail.get("mode") == "append"
            yield from _on_path(call, path, "add" if is_shared else "change")
        if new_path := call.detail.get("to"):
            yield from _on_path(call, new_path, "change")
    elif call.op.startswith("store."):
        yield _Access(call, f"store {call.detail.get('store')}", "inside")
        for key in keys_of(call):
            if call.op == "store.delete":
                yield _Access(call, key, "remove")
            else:
                yield _Access(call, key, "change" if call.op in ("store.set", "store.add") else "read")
    elif call.op == "exit":  # A store's server ends with its process.
        hosted = (store for store in call.process.stores if store.hosted)
        yield from (_Access(call, f"store {store.address}", "remove") for store in hosted)


def _on_path(
    call: Call, path: str, how: Literal["read", "list", "change", "add", "remove"]
) -> Iterator[_Access]:
    yield _Access(call, path, how)
    if how not in ("read", "list"):
        yield _Access(call, os.path.dirname(path) or os.curdir, "entry")
    while (parent := os.path.dirname(path)) not in (path, ""):
        yield _Access(call, parent, "inside")
        path = parent


def _leads_among(accesses: list[_Access], order: HappensBefore) -> Iterator[Lead]:
    """Yield the leads among the accesses to one name, which are in order of time."""
    own: dict[object, list[_Access]] = defaultdict(list)
    for access in accesses:
        own[thread_of(access.call)].append(access)
    made = next((access for access in accesses if access.how in ("change", "add")), None)
    for index, first in enumerate(accesses):
        for second in accesses[index + 1 :]:
            if thread_of(first.call) == thread_of(second.call) or _waits_for(made, first, second):
                continue
            kind = _kind_of(first, second, own[thread_of(second.call)])
            if kind is None or order.orders(first.call, second.call):
                continue
            yield Lead(kind, first.call, second.call)
            for act, other in ((first, second), (second, first)):
                if other.how == "read" and (check := _check_before(act, own[thread_of(act.call)], other)):
                    yield Lead(Kind.CHECK_THEN_ACT, act.call, other.call, check)


def _waits_for(made: _Access | None, *pair: _Access) -> bool:
    """Return whether one call of a pair blocks until the other has made the key."""
    return made in pair and any(access.how == "read" and waits_for_keys(access.call) for access in pair)


def _kind_of(first: _Access, second: _Access, of_second: list[_Access]) -> Kind | None:
    """Classify two accesses to one name. `of_second` are all accesses to it by the second one's thread."""
    hows = {first.how, second.how}
    if "entry" in hows:
        return Kind.USE if "list" in hows else None
    if hows.isdisjoint(_CHANGES):
        return None
    if hows == {"add"}:
        return Kind.SHARED
    if hows.isdisjoint(("read", "list", "inside")):
        return Kind.OVERWRITE
    if "add" in hows and any(access.how == "add" for access in of_second) and first.how in ("add", "inside"):
        return Kind.SHARED  # The second thread makes the folder too, or adds to the file too.
    return Kind.USE


def _check_before(act: _Access, of_thread: list[_Access], other: _Access) -> Call | None:
    """Return the read that comes just before a change, if the other thread reads at the same line."""
    index = of_thread.index(act)
    if act.how not in _CHANGES or index == 0:
        return None
    check = of_thread[index - 1]
    return check.call if check.how == "read" and check.call.site == other.call.site else None


class Clues(NamedTuple):
    """What the record of a real failure says, as plain data. Each line is a file's name and a line number."""

    failed_at: list[str]
    orders: list[tuple[str, str]]  # the lines of the first and the second call of each lead in the record

    @classmethod
    def of(cls, launch: Launch) -> Clues:
        sites = [process.error.site for process in launch.processes if process.error]
        sites += [call.site for call in launch.calls if call.failure]
        leads = leads_in(launch, HappensBefore(launch))
        return cls(sorted(set(map(str, filter(None, sites)))), sorted(set(map(_lines_of, leads))))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]

    def point_to(self, lead: Lead) -> bool:
        """Return whether a lead has a line that failed in the record, or came the other way round there."""
        first, second = _lines_of(lead)
        is_reversed = first != second and (second, first) in self.orders
        return is_reversed or first in self.failed_at or second in self.failed_at


def _lines_of(lead: Lead) -> tuple[str, str]:
    return str(lead.first.site), str(lead.second.site)
