"""Learns from a program's runs which modules to preload for its later runs.

This runs in the harness, and keeps what it learns in memory only. A module that has been left out stays left
out. That is what guarantees an end to preloading anew, and to making a run again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import threading
from collections.abc import Hashable, Iterable

from faultlab.system import linux
from faultlab.warm.import_log import IMPORT_LOG, Batch, Learned

_MOST_PROGRAMS = 32  # A pytest session may run thousands, so the least recently used are forgotten.
_MOST_MISMATCHES = 3  # Each one costs a run.


class Learner:
    """Learns the imports of one program. Concurrent runs share it, so any thread may use it."""

    def __init__(self) -> None:
        self.learned = Learned()  # This is replaced, never changed, so other threads can read it.
        self.version = 0  # This counts the changes for which a warm parent has to preload anew.
        self.why_cold: str | None = None  # If this is set, the program's commands start cold.
        self._lock = threading.Lock()
        self._known: set[str] = set()
        self._mismatches = 0
        self._missed = 0  # imports that preloading would have saved, since the latest version

    def has_modules(self) -> bool:
        with self._lock:
            return not self._known <= self.learned.left_out.keys()

    def learn_from(self, folder: str, launchers: Iterable[str]) -> list[str]:
        """Read the log of a launch that is over, and return its notes on what started cold."""
        batches, left_out, cold_starts = _read(os.path.join(folder, IMPORT_LOG))
        self.leave_out(left_out)
        with self._lock:
            learned = self.learned
            skipped, kept = self._known | learned.left_out.keys(), learned.batches
            for batch in batches:
                batch.modules[:] = [module for module in batch.modules if module not in skipped]
            new = {module for batch in batches for module in batch.modules}
            self._missed += len(new)
            # Preloading anew takes as long as importing all known modules, so it has to save as much.
            if new and self._missed >= len(self._known):
                self._known, self._missed, self.version = self._known | new, 0, self.version + 1
                kept = kept + [batch for batch in batches if batch.modules]
            self.learned = Learned(kept, learned.left_out, sorted({*learned.launchers, *launchers}))
        return cold_starts

    def leave_out(self, reasons: dict[str, str]) -> None:
        with self._lock:
            learned = self.learned
            self.learned = Learned(learned.batches, reasons | learned.left_out, learned.launchers)

    def rule_out(self, module: str, reason: str, *, in_torch: bool) -> None:
        """Stop preloading a module that a run has imported under other conditions than the warm parent."""
        self._mismatches += 1
        if in_torch:
            self.why_cold = f"{reason}, and the program changes that first; set it under `env`"
        else:
            self.leave_out({module: reason})
            if self._mismatches >= _MOST_MISMATCHES:
                self.give_up("the program changes what its imports depend on")
        with self._lock:
            self.version += 1

    def give_up(self, reason: str) -> None:
        """Stop preloading all the modules that are known so far."""
        self.leave_out(dict.fromkeys(self._known, reason))


def _read(path: str) -> tuple[list[Batch], dict[str, str], list[str]]:
    """Return a log's batches, left-out modules and cold starts. Each process's batches stay in order."""
    by_pid: dict[int, list[Batch]] = collections.defaultdict(list)
    left_out: dict[str, str] = {}
    cold_starts: list[str] = []
    for line in linux.read(path).splitlines():
        with contextlib.suppress(ValueError, IndexError):  # A full disk cuts lines short.
            entry = json.loads(line)
            if entry.get("conditions") is not None:
                by_pid[entry["pid"]].append(Batch(entry["conditions"], []))
            if "module" in entry:
                by_pid[entry["pid"]][-1].modules.append(entry["module"])
            if "cold" in entry:
                cold_starts.append(entry["cold"])
            left_out |= entry.get("left_out", {})
    return [batch for batches in by_pid.values() for batch in batches], left_out, cold_starts


_learners = functools.lru_cache(_MOST_PROGRAMS)(lambda program: Learner())
_lock = threading.Lock()  # Without it, two threads that both miss the cache would get different learners.


def learner_of(program: Hashable) -> Learner:
    with _lock:
        return _learners(program)
