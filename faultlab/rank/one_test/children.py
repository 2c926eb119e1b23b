"""Numbers the Python processes that a test starts, in the order in which it starts them.

That order is the same in each run, and is known before a process has a rank. It decides two things:

- Which of the run's hash seeds a new interpreter gets.
- The rank of a process that opens a store, in a test that makes no process group.
"""

from __future__ import annotations

import _posixsubprocess
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.protocol.existing_tests import BY_ORDER_VARIABLE, HASH_SEEDS_VARIABLE, HashSeed
from faultlab.rank.one_test import notes
from faultlab.rank.startup import imports
from faultlab.warm import cloning, python_command

_NUMBER_VARIABLE = "FAULTLAB_TEST_CHILD"
_ARGV, _PATHS, _ENV = 0, 1, 5  # These are positions among the arguments of `fork_exec`.
_HELPER = "from multiprocessing.resource_tracker import"  # Python starts this child for itself.

_started = 0  # This process has started so many children.


def install() -> None:
    subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc]
    tap.replace(_posixsubprocess, "fork_exec", _numbering, aliases_in="subprocess")
    os.register_at_fork(after_in_parent=_count_child, after_in_child=_number_fork)
    imports.after("torch", _tap_stores)
    note_hash_seed()


def note_hash_seed() -> None:
    if HASH_SEEDS_VARIABLE in os.environ and python_command.fixes_hash_seed(os.environ):
        notes.write(HashSeed(pid=os.getpid(), hash_seed=int(os.environ[python_command.HASH_SEED_VARIABLE])))


def _count_child() -> None:
    global _started
    _started += 1


def _number_fork() -> None:
    global _started
    if BY_ORDER_VARIABLE in os.environ:
        os.environ[_NUMBER_VARIABLE] = str(_started)
    _started = 0


def _numbering(fork_exec: Callable[..., int]) -> Callable[..., int]:
    def start(*args: Any) -> int:
        if not {BY_ORDER_VARIABLE, HASH_SEEDS_VARIABLE}.isdisjoint(os.environ):
            args = (*args[:_ENV], _environment_for(args[_ARGV], args[_PATHS], args[_ENV]), *args[_ENV + 1 :])
        return on_behalf(fork_exec)(*args)

    return functools.wraps(fork_exec)(tap.guarded(start))


def _environment_for(argv: list[Any], paths: list[Any], given: list[bytes] | None) -> list[bytes] | None:
    """Return the environment of a new child. A seed that the test itself has given to the child stays."""
    env = cloning.environment_of(given)
    words = list(map(os.fsdecode, argv))
    command = python_command.parse(words, list(map(os.fsdecode, paths)), env, os.getcwd())
    if command is None or words[-1].startswith(_HELPER):
        return given
    env[_NUMBER_VARIABLE] = str(_started)
    _count_child()
    seeds = env.get(HASH_SEEDS_VARIABLE, "").split(",")
    if env.get(python_command.HASH_SEED_VARIABLE) in seeds:
        env[python_command.HASH_SEED_VARIABLE] = seeds[notes.count("interpreters") % len(seeds)]
    return [os.fsencode(f"{name}={value}") for name, value in env.items()]


def _tap_stores() -> None:
    dist = sys.modules["torch.distributed"]
    tap.replace(dist.TCPStore, "__init__", functools.partial(_announcing_rank, size_at=3))
    tap.replace(dist.FileStore, "__init__", functools.partial(_announcing_rank, size_at=2))


def _announcing_rank(open_store: Callable[..., None], *, size_at: int) -> Callable[..., None]:
    def announce(*args: Any, **kwargs: Any) -> None:
        if BY_ORDER_VARIABLE in os.environ and _NUMBER_VARIABLE in os.environ:
            rank, size = int(os.environ[_NUMBER_VARIABLE]), tap.argument(args, kwargs, size_at, "world_size")
            tap.report_rank(rank, max(rank + 1, size if isinstance(size, int) else 0))
        on_behalf(open_store)(*args, **kwargs)

    return functools.wraps(open_store)(tap.guarded(announce, open_store))
