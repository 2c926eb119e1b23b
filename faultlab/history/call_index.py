"""Finds the call that an event refers to."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict

from faultlab.history.model import Call


class CallIndex:
    """Like a dict with keys of (process id, call number), in a tenth of the memory."""

    def __init__(self) -> None:
        self._sorted: dict[int, tuple[array[int], list[Call]]] = defaultdict(lambda: (array("q"), []))

    def __setitem__(self, key: tuple[int, int], call: Call) -> None:
        p, n = key
        numbers, calls = self._sorted[p]
        index = len(numbers) if numbers and numbers[-1] < n else bisect_left(numbers, n)
        numbers.insert(index, n)
        calls.insert(index, call)

    def __getitem__(self, key: tuple[int, int]) -> Call:
        p, n = key
        numbers, calls = self._sorted[p]
        index = -1 if numbers and numbers[-1] == n else bisect_left(numbers, n)
        if index == len(numbers) or numbers[index] != n:
            raise KeyError(key)
        return calls[index]

    def get(self, key: tuple[int, int]) -> Call | None:
        try:
            return self[key]
        except KeyError:
            return None
