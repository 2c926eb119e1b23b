"""The harness's pool of warm parents below one keeper.

A plain parent has imported torch, and serves any program with the same environment. A program whose imports
have been learned gets a fork of the plain parent, which preloads them. When more are learned, a fork of that
parent adds them and takes its place. A parent must never serve a launch after a file that it has imported has
changed, so the pool asks it before each use.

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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from faultlab.harness.errors import CannotStart, HarnessError
from faultlab.harness.loop import Loop
from faultlab.harness.processes.spawner_client import OnExit, SpawnerClient
from faultlab.history.output import Output
from faultlab.protocol import wire
from faultlab.protocol.plan import TREE_VARIABLE
from faultlab.sandbox import links
from faultlab.system import linux
from faultlab.warm import bytecode
from faultlab.warm.import_log import IMPORT_LOG, Batch, Conditions, Learned, is_a_setting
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
    address: str  # The names of its other files add a suffix to this.
    why_cold: str | None = None  # If this is set, the parent's forks must not be used.
    version: int = 0  # the learner's version when the parent preloaded
    batches: int = 0  # how many of the learned batches it has preloaded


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


_keeper_folders: set[str] = set()  # those of all pools that are open


class WarmParents:
    def __init__(self, tree: Tree, argv: list[str], on_exit: OnExit) -> None:
        self._tree, self._argv, self._on_exit = tree, argv, on_exit
        self._plain: dict[WarmParentKey, WarmParent] = {}
        self._learned: dict[tuple[WarmParentKey, Learner], WarmParent] = {}
        _keeper_folders.add(tree.folder)

    def pids(self) -> set[int]:
        return {parent.pid for parent in self._all() if parent.client.alive}

    def close(self) -> None:
        _keeper_folders.discard(self._tree.folder)
        for parent in self._all():
            parent.client.close()

    def get(self, key: WarmParentKey, learner: Learner) -> WarmParent:
        """Return a parent for a launch, starting one if necessary."""
        self._tree.loop.turn(0)  # This notices any parent that has died while idle.
        if key.for_commands:
            key = replace(key, env=tuple(sorted((dict(key.env) | learner.variables).items())))
        parent = self._take(self._learned, (key, learner), learner.version) or self._take(self._plain, key)
        if parent is None:
            self._make_room(self._plain, _MOST_PLAIN)
            parent = self._plain[key] = self._start_plain(key)
        if not parent.why_cold:
            parent = self._with_new_modules(parent, key, learner)
        if key.for_commands:
            parent.client.ask("serve_ranks", is_wanted=learner.learned.ranks_start_python)
        self._remove_files_of_ended_parents()
        return parent

    def _remove_files_of_ended_parents(self) -> None:
        addresses = {Path(parent.address) for parent in self._all()}
        for path in Path(self._tree.folder).glob("warm-*"):
            if path.with_suffix("") not in addresses:
                links.remove(str(path))

    def _with_new_modules(self, parent: WarmParent, key: WarmParentKey, learner: Learner) -> WarmParent:
        """Return a fork of the parent that also has the modules which it lacks, or else the parent itself."""
        for _ in range(_MOST_TRIES):
            if not learner.modules_after(parent.batches):
                return parent
            if not parent.batches:
                self._make_room(self._learned, _MOST_LEARNED)
            if learned := self._start_learned(parent, learner):
                self._learned[key, learner] = learned
                if parent.batches:
                    parent.client.close()
                    self._tree.sweep()
                return learned
        reason = f"each of {_MOST_TRIES} tries found more modules that cannot be preloaded"
        learner.give_up(reason, after=parent.batches)
        return parent

    def _collect_bytecode(self) -> None:
        bytecode.collect(self._tree.folder, _keeper_folders - {self._tree.folder})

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
        self._collect_bytecode()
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
        return replace(parent, why_cold=answer.get("why_cold"))

    def _start_learned(self, base: WarmParent, learner: Learner) -> WarmParent | None:
        """Fork a parent and have it preload. If a module spoils it, tell the learner and return None."""
        address, version, learned = self._tree.new_path("warm"), learner.version, learner.learned
        folder = address + ".cwd"  # An import that writes to the current folder does no harm here.
        os.mkdir(folder)
        self._collect_bytecode()
        parent = self._connected(
            address, lambda: int(base.client.ask("branch", address=address, cwd=folder)["pid"])
        )
        try:
            left_out = parent.client.ask("learn", learned=learned)["left_out"]
        except HarnessError as error:
            learner.give_up(f"{error} while it imported them", after=base.batches)
        else:
            if not left_out:
                return replace(parent, version=version, batches=len(learned.batches))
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
        return WarmParent(SpawnerClient("the warm parent", accepted[0], loop, self._on_exit), pid, address)


_MOST_PROGRAMS = 32  # A pytest session may run thousands, so the least recently used are forgotten.
_MOST_MISMATCHES = 3  # Each one costs a run.
_MODULES_PER_IMPORT = 50  # Hiding this many preloaded modules anew takes about as long as importing one.


class Learner:
    """Learns the imports of one program. Concurrent runs share it, so any thread may use it."""

    def __init__(self) -> None:
        self.learned = Learned()  # This is replaced, never changed, so other threads can read it.
        self.version = 0  # This counts the changes for which a warm parent has to preload anew.
        self.variables: dict[str, str] = {}  # what a shell sets for the launcher, so the parent needs it too
        self.why_cold: str | None = None  # If this is set, the program's commands start cold.
        self._lock = threading.Lock()
        self._known: set[str] = set()
        self._mismatches = 0
        self._missed = 0  # imports that preloading would have saved, since the latest batch

    def modules_after(self, batches: int) -> set[str]:
        """Return the modules to preload, apart from those in this many batches."""
        learned = self.learned
        return {module for batch in learned.batches[batches:] for module in batch.modules} - {
            *learned.left_out
        }

    def learn_from(self, folder: str, launchers: Iterable[str]) -> list[str]:
        """Read the log of a launch that is over, and return its notes on what started cold."""
        log = _read(os.path.join(folder, IMPORT_LOG))
        self.leave_out(log.left_out)
        with self._lock:
            learned, batches = self.learned, log.batches
            self.variables = self.variables or dict(
                variable for variable in log.variables.items() if is_a_setting(*variable)
            )
            skipped, kept = self._known | learned.left_out.keys(), learned.batches
            for batch in batches:
                batch.modules[:] = [module for module in batch.modules if module not in skipped]
            new = {module for batch in batches for module in batch.modules}
            self._missed += len(new)
            if new and self._missed * _MODULES_PER_IMPORT >= len(self._known):
                self._known, self._missed = self._known | new, 0
                kept = kept + [batch for batch in batches if batch.modules]
            self.learned = Learned(
                kept,
                learned.left_out,
                sorted({*learned.launchers, *launchers}),
                learned.ranks_start_python or log.ranks_start_python,
            )
        return log.cold_starts

    def leave_out(self, reasons: dict[str, str]) -> None:
        with self._lock:
            self.learned = replace(self.learned, left_out=reasons | self.learned.left_out)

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

    def give_up(self, reason: str, after: int = 0) -> None:
        """Stop preloading the modules that are known so far, apart from those in the first batches."""
        self.leave_out(dict.fromkeys(self.modules_after(after), reason))


@dataclass
class _Log:
    """What the processes of one launch have logged."""

    batches: list[Batch] = field(default_factory=list)  # Each process's batches stay in order.
    left_out: dict[str, str] = field(default_factory=dict)
    cold_starts: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    ranks_start_python: bool = False


def _read(path: str) -> _Log:
    by_pid: dict[int, list[Batch]] = collections.defaultdict(list)
    log, parents = _Log(), Conditions()
    for line in linux.read(path).splitlines():
        with contextlib.suppress(ValueError, IndexError):  # A full disk cuts lines short.
            entry = json.loads(line)
            parents = entry.get("parent", parents)
            if entry.get("conditions") is not None:
                by_pid[entry["pid"]].append(Batch(_changes(parents, entry["conditions"]), []))
            if "module" in entry:
                by_pid[entry["pid"]][-1].modules.append(entry["module"])
            if "cold" in entry:
                log.cold_starts.append(entry["cold"])
            log.left_out |= entry.get("left_out", {})
            log.variables |= entry.get("variables", {})
            log.ranks_start_python |= "ranks_start_python" in entry
    log.batches = [batch for batches in by_pid.values() for batch in batches]
    return log


def _changes(before: Conditions, after: Conditions) -> dict[str, str | None]:
    """Return what differs, and the keeper's folder, with which a path below it holds for other keepers."""
    names = (name for name in before | after if before.get(name) != after.get(name) or name == TREE_VARIABLE)
    return {name: after.get(name) for name in names}


_learners = functools.lru_cache(_MOST_PROGRAMS)(lambda program: Learner())
_lock = threading.Lock()  # Without it, two threads that both miss the cache would get different learners.


def learner_of(program: Hashable) -> Learner:
    with _lock:
        return _learners(program)
