"""The warm parents below one keeper.

One that has imported torch serves any program with its environment. A program whose imports have been learned
gets a fork of that one, which preloads them.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from faultlab.harness.errors import CannotStart, HarnessError
from faultlab.harness.loop import Loop
from faultlab.harness.processes.spawner_client import OnExit, SpawnerClient
from faultlab.history.output import Output
from faultlab.protocol import wire
from faultlab.system import linux
from faultlab.warm.learning import Learner

_MOST_PLAIN, _MOST_LEARNED = 3, 2  # each holds a whole torch
_MOST_TRIES = 3  # to preload, each without the modules that spoiled the one before
_START_S = 120.0


@dataclass(frozen=True)
class WarmParentKey:
    """All that a warm parent takes in before it forks."""

    env: tuple[tuple[str, str], ...]
    preload: tuple[str, ...]
    for_commands: bool = False  # torch too is then hidden until the program imports it
    is_guarded: bool = False  # it has the sandbox's seccomp filter, which its forks inherit


@dataclass(frozen=True)
class WarmParent:
    client: SpawnerClient
    pid: int
    refusal: str | None = None  # why its forks cannot be commands
    version: int = 0  # of what it has learned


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
        self._tree.loop.turn(0)  # to hear of any that died while idle
        if learned := self._take(self._learned, (key, learner), learner.version):
            return learned
        plain = self._take(self._plain, key)
        if plain is None:
            self._make_room(self._plain, _MOST_PLAIN)
            plain = self._plain[key] = self._start_plain(key)
        for _ in range(_MOST_TRIES):
            if plain.refusal or not learner.has_modules():
                return plain
            self._make_room(self._learned, _MOST_LEARNED)
            if learned := self._start_learned(plain, learner):
                self._learned[key, learner] = learned
                return learned
        learner.give_up("leaving out one module after another did not end")
        self._tree.sweep()
        return plain

    def _all(self) -> list[WarmParent]:
        return [*self._plain.values(), *self._learned.values()]

    def _take(self, parents: dict[Any, WarmParent], key: object, version: int = 0) -> WarmParent | None:
        """The parent, which is now the most recently used, unless it is out of date."""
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

        def start() -> int:
            pids: list[int] = []
            tree.spawn(argv, dict(key.env), tree.folder, address, pids.append, is_guarded=key.is_guarded)
            return pids[0]

        try:
            parent = self._connected(address, start)
            answer = parent.client.ask("preload", modules=key.preload)
        except HarnessError as error:
            raise HarnessError(f"{error}\n{Output(stderr=Path(address + '.stderr')).tails()[1]}") from None
        if "error" in answer:
            parent.client.close()
            raise CannotStart(answer["error"])
        return WarmParent(parent.client, parent.pid, answer.get("refusal"))

    def _start_learned(self, plain: WarmParent, learner: Learner) -> WarmParent | None:
        """None if it was spoiled. The learner then knows by what."""
        address, version, learned = self._tree.new_path("warm"), learner.version, learner.learned
        os.mkdir(folder := address + ".cwd")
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
        with wire.listen(address) as listener:
            pid = start()
            line = self._accept(listener, pid)
        return WarmParent(SpawnerClient("the warm parent", line, self._tree.loop, self._on_exit), pid)

    def _accept(self, listener: socket.socket, pid: int) -> wire.Wire:
        lines, loop = list[wire.Wire](), self._tree.loop
        loop.watch(listener.fileno(), lambda: lines.append(wire.Wire(listener.accept()[0])))
        try:
            loop.run_until(lambda: lines or not linux.is_running(pid), _START_S)
        finally:
            loop.unwatch(listener.fileno())
        if not lines:
            raise HarnessError("the warm parent did not start")
        return lines[0]
