"""Works out which process continues which rank after a restart.

All attempts of one rank share a `rank_identity`: the id of the first of them. Neither RANK nor LOCAL_RANK
can identify a rank. An elastic restart changes RANK, two jobs below one command repeat both, and processes
that each see one GPU all have LOCAL_RANK 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class Attempt(Protocol):
    """One process of a rank, either in the harness or in a history."""

    id: int
    rank: int | None
    world_size: int | None
    launcher: int | None
    slot: int | None
    attempt: int
    rank_identity: int

    @property
    def parent(self) -> object: ...


A = TypeVar("A", bound=Attempt)


def last_attempts(attempts: Iterable[A]) -> list[A]:
    in_order = sorted(attempts, key=lambda process: process.attempt)
    return list({process.rank_identity: process for process in in_order}.values())


def predecessor(new: A, replaceable: Iterable[A], in_another_round: Callable[[A], bool]) -> A | None:
    """Return the attempt that `new` continues, from among last attempts that have ended.

    An equal LOCAL_RANK links two rank numbers only if the ranks may have been renumbered in between. That
    needs another world size, or another round of an elastic launcher's rendezvous.
    """

    def continues(old: A) -> bool:
        renumbered = old.slot is not None and (old.world_size != new.world_size or in_another_round(old))
        return (old.launcher, old.slot) == (new.launcher, new.slot) and (old.rank == new.rank or renumbered)

    def likeness(old: A) -> tuple[bool, bool]:
        return old.parent == new.parent, old.rank == new.rank

    return max(filter(continues, replaceable), key=likeness, default=None)


def has_same_number(old: Attempt, new: Attempt, *, ended_before: bool) -> bool:
    """Return whether a fault's `rank` names both processes. A restart can move a rank to another launcher."""
    moved = ended_before and new.attempt > old.attempt
    return old is new or (old.rank == new.rank and (old.launcher == new.launcher or moved))
