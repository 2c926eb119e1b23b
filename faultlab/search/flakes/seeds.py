"""Chooses the hash seeds of a test's processes.

Under plain pytest each interpreter draws a seed, and iterates over a `set` of strings in an order of its own.
A run with new interpreters is slow, and two random seeds agree on the order of two names in every other run.
So the seeds are chosen to disagree on the short lists of names that the test's code spells out.
"""

from __future__ import annotations

import ast
import functools
import itertools
import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator

from faultlab.history.model import Launch
from faultlab.protocol.existing_tests import Lines
from faultlab.search.flakes.source import function_at, lines_in
from faultlab.warm.python_command import HASH_SEED_VARIABLE

Seeds = tuple[int, ...]  # The interpreters of a run get these in turn, beginning with pytest's.

_CANDIDATES = 12  # Each costs the start of a bare Python. Of so many, some two disagree on most lists.
_LONGEST_LIST = 4  # Nearly any two seeds disagree on more names than this.


def drawn(generator: random.Random) -> int:
    return generator.randrange(1, 1 << 16)  # Any seed is as good as another, and a short one is easy to type.


def choices(survey: Launch, seed: int) -> Iterator[Seeds]:
    """Yield seeds for ever. Neighbouring processes get different ones, and so do successive pytests."""
    generator = random.Random(seed)
    undecided = _lists_of_names(lines_in(survey))
    orders = functools.cache(functools.partial(_orders, undecided))
    candidates, agreed = [drawn(generator) for _ in range(_CANDIDATES)], set(range(len(undecided)))

    def still_agreed(pair: tuple[int, int]) -> set[int]:
        return {index for index in agreed if orders(pair[0])[index] == orders(pair[1])[index]}

    while True:
        pair = drawn(generator), drawn(generator)
        if agreed:
            best = min(itertools.combinations(candidates, 2), key=lambda pair: len(still_agreed(pair)))
            pair, agreed = (best, still_agreed(best)) if still_agreed(best) != agreed else (pair, set())
        # If the ranks are forks, only pytest's seed counts. So the next pytest gets the other one.
        yield pair
        yield pair[1], drawn(generator)


def _lists_of_names(lines: Lines) -> tuple[tuple[str, ...], ...]:
    """Return the short lists of strings, and keys of dicts, in the functions that hold these lines."""
    found = set()
    functions = filter(None, {function_at(file, line) for file, line in lines})
    for node in (node for function in functions for node in ast.walk(function.node)):
        items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", ())
        names = [
            item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)
        ]
        if 2 <= len(set(names)) <= _LONGEST_LIST:
            found.add(tuple(names))
    return tuple(sorted(found))


def _orders(lists: tuple[tuple[str, ...], ...], seed: int) -> list[str]:
    """Return the order in which a Python with this seed iterates over a set of each list's names."""
    program = "import json, sys\nfor names in json.load(sys.stdin): print(json.dumps(list(set(names))))"
    return subprocess.run(
        [sys.executable, "-S", "-c", program],
        input=json.dumps(lists),
        env=os.environ | {HASH_SEED_VARIABLE: str(seed)},
        cwd="/",
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()
