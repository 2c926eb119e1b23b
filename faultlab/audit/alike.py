"""Tells which places of a job are one point, because the same fault at each would test the same code.

What a job does about an error does not depend on the line that raises it, but on the handlers around that
line, on the group whose peers are left waiting, and on how far the job has got. One place of each kind is
required. The others are tried if there is time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from faultlab.audit.handlers import Handler, handlers_of
from faultlab.audit.profile import Place, Profile, Visit
from faultlab.history.model import Call
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.search.experiments import Priority

T = TypeVar("T")
Phase = Literal["set-up", "training", "saving"]


class Kind(NamedTuple):
    """What decides the outcome of a fault at a place."""

    key: tuple[Hashable, ...]
    handlers: frozenset[Handler] = frozenset()

    def stands_for(self, other: Kind) -> bool:
        """Return whether an error of this kind passes through all the handlers that the other's does."""
        further = self.handlers - other.handlers
        is_inside = self.key == other.key and self.handlers >= other.handlers
        return is_inside and not any(handler.may_end_error for handler in further)


def one_of_each(
    items: Sequence[T], kind_of: Callable[[T], Kind | None], tried: Sequence[Kind] = ()
) -> Iterator[tuple[T, Priority]]:
    """Yield each item with its priority. The first of each kind is required, unless its kind is None.

    `tried` are the kinds that other experiments already cover.
    """
    kinds, covered = list(map(kind_of, items)), list(tried)
    distinct = set(filter(None, kinds))
    widest = {kind for kind in distinct if not any(other.stands_for(kind) for other in distinct - {kind})}
    for item, kind in zip(items, kinds, strict=True):
        if kind and kind in widest and not any(other.stands_for(kind) for other in covered):
            covered.append(kind)
            yield item, Priority.EVERY_POINT
        else:
            yield item, Priority.ALIKE


def kind_at(profile: Profile, call: Call, *key: Hashable) -> Kind:
    """Return the kind of an error that this call raises."""
    return Kind((call.thread == call.process.pid, *key), handlers_of(profile.run, call))


def kind_of_wait(profile: Profile, visit: Visit) -> Kind | None:
    """Return what the peers of a rank that is lost here wait in: a group, inside some `try` statements.

    An operation with a timeout of its own, as a `monitored_barrier` may have, is a kind of its own.
    """
    call = operation_from(profile, visit)
    if not (call and call.group and call.group.size > 1):
        return None
    of_group = {member.asked_s for member in call.group.members.values()}
    own_timeouts = frozenset(wait.asked_s for wait in call.waits if wait.asked_s) - of_group
    key, handlers = kind_at(profile, call, call.group, own_timeouts)
    return Kind(key, frozenset(handler for handler in handlers if handler.is_try))


def operation_from(profile: Profile, visit: Visit) -> Call | None:
    """Return the operation at this visit, or else the rank's next one."""
    operations = profile.operations[visit.call.process]
    index = profile.gap_of(visit.call) - visit.is_operation
    return operations[index] if index < len(operations) else None


def phase_of(profile: Profile, place: Place) -> Phase:
    if not profile.turn_of(place.highest[-1].call):
        return "set-up"
    # A collective that follows a checkpoint's write each time is part of the save.
    gaps = {profile.gap_of(call) for call in profile.checkpoint_writes}
    follows_write = all(
        visit.is_operation and profile.gap_of(visit.call) - 1 in gaps for visit in place.highest
    )
    return "saving" if follows_write else "training"


def kind_of_signal(profile: Profile, place: Place) -> Kind | None:
    """Return the kind of a change to a file or the store, if a peer may poll for it outside any collective.

    No peer does if all were ever seen to reach the next collective before that statement had made its change.
    """

    def is_passed(visit: Visit) -> bool:
        call = operation_from(profile, visit)
        if not (call and call.group):
            return False
        index = [each for each in profile.operations[call.process] if each.group is call.group].index(call)
        for peer in set(profile.launch.ranks) - {call.process}:
            theirs = [each for each in profile.operations[peer] if each.group is call.group]
            if index >= len(theirs) or theirs[index].op != call.op or theirs[index].t > visit.call.t:
                return False
        return True

    first = place.highest[0]
    same = (v for v in profile.signals_to_peers if v.call.process is first.call.process)
    is_unheeded = not first.call.site or any(is_passed(v) for v in same if line_of(v) == line_of(first))
    if is_unheeded:
        return None
    is_in_library = first.call.library or not users_line(first.call)
    return Kind((users_line(first.call), first.call.process) if is_in_library else (line_of(first),))


def users_line(call: Call) -> Site | None:
    """Return the user's line that made a call. A job that is all library, as `trl sft` is, has none."""
    return call.site if call.site and is_users(call.site.file) else None


def line_of(visit: Visit) -> Hashable:
    """Return a key for the statement that makes a call, whoever has called its function."""
    return visit.call.op.partition(":")[0], visit.call.site, visit.call.library
