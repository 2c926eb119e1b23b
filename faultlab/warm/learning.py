"""What runs show of a program's imports, kept for its later runs."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
from collections.abc import Hashable, Iterable

from faultlab.system import linux
from faultlab.warm.import_log import IMPORT_LOG, Batch, Learned

_MOST_PROGRAMS = 32
_MOST_MISMATCHES = 3  # each costs a run


class Learner:
    """Of one program. Any thread may use it."""

    def __init__(self) -> None:
        self.learned = Learned()  # it is replaced whenever it changes
        self.version = 0  # of the modules to preload; a warm parent is good for one version
        self.obstacle: str | None = None  # why its commands must start cold
        self._lock = threading.Lock()
        self._known: set[str] = set()
        self._mismatches = 0
        self._missed = 0  # imports that preloading would have saved, since the latest version

    def has_modules(self) -> bool:
        with self._lock:
            return not self._known <= self.learned.left_out.keys()

    def take(self, folder: str, launchers: Iterable[str]) -> list[str]:
        """Learns from a launch that is over. Returns what it says of cold starts."""
        batches, left_out, cold_starts = _read(os.path.join(folder, IMPORT_LOG))
        self.leave_out(left_out)
        with self._lock:
            learned = self.learned
            passed_over = self._known | learned.left_out.keys()
            batches = [Batch(b.conditions, [m for m in b.modules if m not in passed_over]) for b in batches]
            new = {module for batch in batches for module in batch.modules}
            self._missed += len(new)
            # Preloading anew takes as long as importing all that is known, so it has to be worth that.
            if new and self._missed >= len(self._known):
                self._known, self._missed, self.version = self._known | new, 0, self.version + 1
                kept = learned.batches + [batch for batch in batches if batch.modules]
            else:
                kept = learned.batches
            self.learned = Learned(kept, learned.left_out, sorted({*learned.launchers, *launchers}))
        return cold_starts

    def leave_out(self, reasons: dict[str, str]) -> None:
        with self._lock:
            learned = self.learned
            self.learned = Learned(learned.batches, reasons | learned.left_out, learned.launchers)

    def rule_out(self, module: str, reason: str, *, in_torch: bool) -> None:
        """For a module that was preloaded, and then met other conditions than it had been loaded under."""
        self._mismatches += 1
        if in_torch:
            self.obstacle = f"{reason}, and the program changes that first; set it under `env`"
        elif self._mismatches < _MOST_MISMATCHES:
            self.leave_out({module: reason})
        else:
            self.leave_out({module: reason})
            self.give_up("the program changes what its imports depend on")
        with self._lock:
            self.version += 1

    def give_up(self, reason: str) -> None:
        """Nothing that is known is preloaded any more."""
        self.leave_out(dict.fromkeys(self._known, reason))


def _read(path: str) -> tuple[list[Batch], dict[str, str], list[str]]:
    """The batches come process by process, so that each is imported in its own order."""
    by_pid: dict[int, list[Batch]] = collections.defaultdict(list)
    left_out: dict[str, str] = {}
    cold_starts: list[str] = []
    for line in linux.read(path).splitlines():
        with contextlib.suppress(ValueError, IndexError):  # a full disk cuts lines short
            entry = json.loads(line)
            if entry.get("conditions") is not None:
                by_pid[entry["pid"]].append(Batch(entry["conditions"], []))
            if "module" in entry:
                by_pid[entry["pid"]][-1].modules.append(entry["module"])
            if "cold" in entry:
                cold_starts.append(entry["cold"])
            left_out |= entry.get("left_out", {})
    return [batch for batches in by_pid.values() for batch in batches], left_out, cold_starts


_learners: dict[Hashable, Learner] = {}
_lock = threading.Lock()


def learner_of(program: Hashable) -> Learner:
    with _lock:
        learner = _learners[program] = _learners.pop(program, Learner())
        if len(_learners) > _MOST_PROGRAMS:
            del _learners[next(iter(_learners))]
        return learner
