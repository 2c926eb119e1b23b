"""Helpers that sort items into groups and choose among them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def by_key(items: Iterable[T], key: Callable[[T], K]) -> defaultdict[K, list[T]]:
    """Return the items by their key. Any other key gives an empty list."""
    groups: defaultdict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the items in groups of equal key, in the order in which each key first appears."""
    return list(by_key(items, key).values())


def minority(sides: Iterable[list[T]]) -> list[T]:
    """Return the members of all sides but the largest, or nothing if the largest two are tied."""
    *smaller, largest = sorted(sides, key=len)
    if not smaller or len(smaller[-1]) == len(largest):
        return []
    return [member for side in smaller for member in side]


def first_and_last(
    items: Iterable[T], most: int, kind: Callable[[T], Hashable] = lambda _: None
) -> tuple[list[T], int]:
    """Keep at most `most` items of each kind, half from each end. Return them and the number left out."""
    firsts: dict[Hashable, list[T]] = defaultdict(list)
    lasts: dict[Hashable, deque[T]] = defaultdict(lambda: deque(maxlen=most // 2))
    count = 0
    for item in items:
        count += 1
        key = kind(item)
        (firsts if len(firsts[key]) < most - most // 2 else lasts)[key].append(item)
    kept = [item for key in firsts for item in (*firsts[key], *lasts[key])]
    return kept, count - len(kept)
