"""The harness's pool of warm parents below one keeper.

A plain parent has imported torch, and serves any program with the same environment. A program whose imports
have been learned gets a fork of the plain parent, which preloads them. A parent must never serve a launch
after a file that it has imported has changed, so the pool asks it before each use.

The modules to preload are learned from a program's runs, and kept in memory only. A module that has been left
out stays left out. That is what guarantees an end to preloading anew, and to making a run again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from faultlab.harness.errors import CannotStart, HarnessError
from faultlab.harness.loop import Loop
from faultlab.harness.processes.spawner_client import OnExit, SpawnerClient
from faultlab.history.output import Output
from faultlab.protocol import wire
from faultlab.system import linux
from faultlab.warm.import_log import IMPORT_LOG, Batch, Learned
from faultlab.warm.python_command import HASH_SEED_VARIABLE, fixes_hash_seed

_MOST_PLAIN, _MOST_LEARNED = 3, 2  # Each parent takes the memory of a whole torch.
_MOST_TRIES = 3  # Each try imports everything anew, except the modules that spoiled the last one.
_START_S = 120.0  # A busy machine or a network file system can make a start very slow.
# Runs are compared with each other, so the parents of all pools must agree on the order of a set.
_HASH_SEED = str(1 + secrets.randbelow(1 << 31))


@dataclass(frozen=True)
class WarmParentKey:
    """All that a warm parent depends on. Launches with equal keys can share a parent."""

    env: tuple[tuple[str, str], ...]
    preload: tuple[str, ...]
    for_commands: bool = False  # If so, torch too is hidden until the program imports it.
    is_guarded: bool = False  # If so, the parent has the sandbox's seccomp filter, which its forks inherit.


@dataclass(frozen=True)
class WarmParent:
    client: SpawnerClient
    pid: int
    why_cold: str | None = None  # If this is set, the parent's forks must not be used.
    version: int = 0  # the learner's version when the parent preloaded


class Tree(Protocol):
    """What the pool needs from the harness's `ProcessTree`."""

    loop: Loop
    folder: str

    def new_path(self, kind: str) -> str: ...

    def spawn(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        files: str,
        on_started: Callable[[int], object],
        *,
        is_guarded: bool,
    ) -> None: ...

    def sweep(self) -> None: ...


class WarmParents:
    def __init__(self, tree: Tree, argv: list[str], on_exit: OnExit) -> None:
        self._tree, self._argv, self._on_exit = tree, argv, on_exit
        self._plain: dict[WarmParentKey, WarmParent] = {}
        self._learned: dict[tuple[WarmParentKey, Learner], WarmParent] = {}

    def pids(self) -> set[int]:
        return {parent.pid for parent in self._all() if parent.client.alive}

    def close(self) -> None:
        for parent in self._all():
            parent.client.close()

    def get(self, key: WarmParentKey, learner: Learner) -> WarmParent:
        """Return a parent for a launch, starting one if necessary."""
        self._tree.loop.turn(0)  # This notices any parent that has died while idle.
        if learned := self._take(self._learned, (key, learner), learner.version):
            return learned
        plain = self._take(self._plain, key)
        if plain is None:
            self._make_room(self._plain, _MOST_PLAIN)
            plain = self._plain[key] = self._start_plain(key)
        for _ in range(_MOST_TRIES):
            if plain.why_cold or not learner.has_modules():
                return plain
            self._make_room(self._learned, _MOST_LEARNED)
            if learned := self._start_learned(plain, learner):
                self._learned[key, learner] = learned
                return learned
        learner.give_up(f"each of {_MOST_TRIES} tries found more modules that cannot be preloaded")
        self._tree.sweep()
        return plain

    def _all(self) -> list[WarmParent]:
        return [*self._plain.values(), *self._learned.values()]

    def _take(self, parents: dict[Any, WarmParent], key: object, version: int = 0) -> WarmParent | None:
        """Return a parent and mark it as the most recently used. If it is out of date, end it instead."""
        if (parent := parents.pop(key, None)) is None:
            return None
        if (
            parent.client.alive
            and parent.version == version
            and not parent.client.ask("check")["has_changed"]
        ):
            parents[key] = parent
            return parent
        parent.client.close()
        self._tree.sweep()
        return None

    def _make_room(self, parents: dict[Any, WarmParent], most: int) -> None:
        while len(parents) >= most:
            parents.pop(next(iter(parents))).client.close()
        self._tree.sweep()

    def _start_plain(self, key: WarmParentKey) -> WarmParent:
        tree, address = self._tree, self._tree.new_path("warm")
        argv = [*self._argv, address, "commands" if key.for_commands else "ranks"]
        env = dict(key.env)
        if not fixes_hash_seed(env):
            argv.append(env.get(HASH_SEED_VARIABLE, ""))  # The parent puts the program's own value back.
            env[HASH_SEED_VARIABLE] = _HASH_SEED

        def start() -> int:
            pids: list[int] = []
            tree.spawn(argv, env, tree.folder, address, pids.append, is_guarded=key.is_guarded)
            return pids[0]

        try:
            parent = self._connected(address, start)
            answer = parent.client.ask("preload", modules=key.preload)
        except HarnessError as error:
            raise HarnessError(f"{error}\n{Output(stderr=Path(address + '.stderr')).tails()[1]}") from None
        if "error" in answer:
            parent.client.close()
            raise CannotStart(answer["error"])
        return WarmParent(parent.client, parent.pid, answer.get("why_cold"))

    def _start_learned(self, plain: WarmParent, learner: Learner) -> WarmParent | None:
        """Fork a parent and have it preload. If a module spoils it, tell the learner and return None."""
        address, version, learned = self._tree.new_path("warm"), learner.version, learner.learned
        folder = address + ".cwd"  # An import that writes to the current folder does no harm here.
        os.mkdir(folder)
        parent = self._connected(
            address, lambda: int(plain.client.ask("branch", address=address, cwd=folder)["pid"])
        )
        try:
            left_out = parent.client.ask("learn", learned=learned)["left_out"]
        except HarnessError as error:
            learner.give_up(f"{error} while it imported them")
        else:
            if not left_out:
                return WarmParent(parent.client, parent.pid, version=version)
            learner.leave_out(left_out)
        parent.client.close()
        self._tree.sweep()
        return None

    def _connected(self, address: str, start: Callable[[], int]) -> WarmParent:
        """Call `start`, which returns the pid of a new parent, and wait for that parent to connect."""
        accepted, loop = list[wire.Wire](), self._tree.loop
        with wire.listen(address) as listener:
            pid = start()
            loop.watch(listener.fileno(), lambda: accepted.append(wire.Wire(listener.accept()[0])))
            try:
                loop.run_until(lambda: accepted or not linux.is_running(pid), _START_S)
            finally:
                loop.unwatch(listener.fileno())
        if not accepted:
            raise HarnessError("the warm parent did not start")
        return WarmParent(SpawnerClient("the warm parent", accepted[0], loop, self._on_exit), pid)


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
