"""Runs several at a time. The threads only wait: the work is in other processes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from faultlab.harness.processes import pool

T = TypeVar("T")


def as_finished(tasks: Iterable[Callable[[], T]], jobs: int) -> Generator[T, None, None]:
    """The tasks' results. Tasks are taken only as needed, and closing this ends those that are running."""
    if jobs <= 1:
        yield from (task() for task in tasks)
        return
    waiting = iter(tasks)
    running: set[Future[T]] = set()
    with ThreadPoolExecutor(jobs, "faultlab") as executor:
        try:
            while running := running | {
                executor.submit(t) for t in itertools.islice(waiting, jobs - len(running))
            }:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in finished)
        finally:
            while running:  # again and again, as a task may be just about to take its host
                pool.interrupt_all()
                running = wait(running, timeout=0.1).not_done
