"""The harness's connection to a process that starts others: the keeper or a warm parent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from faultlab.harness.errors import HarnessError
from faultlab.harness.loop import Loop
from faultlab.protocol.events import Refused
from faultlab.protocol.wire import Message, Wire

_ANSWER_S = 300.0  # A warm parent answers its first request only when its imports are done.

OnExit = Callable[[int, int, float], None]  # It takes the pid, the wait status and the time.


class SpawnerClient:
    def __init__(self, name: str, wire: Wire, loop: Loop, on_exit: OnExit) -> None:
        self.name = name
        self.alive = True
        self._wire, self._loop, self._on_exit = wire, loop, on_exit
        self._on_started: Callable[[Message], None] | None = None
        self.on_refused: Callable[[Refused], object] = lambda _: None  # The sandbox has refused a call.
        loop.watch(wire.fileno(), self._read)

    def start(self, on_started: Callable[[Message], None], **request: Any) -> None:
        """Send a request, and pass its answer to `on_started` before any new process's exit is reported."""
        self._on_started = on_started
        try:
            self._wire.send(**request)
        except OSError:
            self.close()
        self._loop.run_until(lambda: self._on_started is None or not self.alive, _ANSWER_S)
        if self._on_started is not None:
            problem = f"gave no answer in {_ANSWER_S:g} s" if self.alive else "died"
            raise HarnessError(f"{self.name} {problem}")

    def ask(self, do: str, **request: Any) -> Message:
        """Send a request that starts no process, and return its answer."""
        answers: list[Message] = []
        self.start(answers.append, do=do, **request)
        return answers[0]

    def close(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.unwatch(self._wire.fileno())
            self._wire.close()

    def _read(self) -> None:
        try:
            messages = self._wire.read()
        except EOFError:
            self.close()
            return
        for message in messages:
            if "exited" in message:
                self._on_exit(message["exited"], message["status"], message["t"])
            elif "refused" in message:
                self.on_refused(Refused(**message["refused"]))
            elif on_started := self._on_started:
                self._on_started = None
                on_started(message["started"])
