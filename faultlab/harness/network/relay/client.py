"""The harness's connection to a relay, whose process it starts and ends."""

from __future__ import annotations

import os
import select
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from faultlab.harness.errors import HarnessError
from faultlab.harness.processes.process_tree import ProcessTree, python_calling
from faultlab.protocol.wire import Message, Wire

_ANSWER_S = 60.0


class RelayClient:
    """The relay is not below the keeper, where it would count as one of the program's processes."""

    def __init__(self, tree: ProcessTree, log: Path, on_notice: Callable[[Message], None]) -> None:
        self._loop, self._log, self._on_notice = tree.loop, log, on_notice
        ours, theirs = socket.socketpair()
        with theirs, log.open("wb") as errors:
            self._process = subprocess.Popen(
                [
                    *python_calling("faultlab.harness.network.relay.main", "main", "-I", "-S"),
                    *map(str, (os.getpid(), tree.pid)),
                ],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
                cwd="/",
                env=self._loop.clock.environment(dict(os.environ)),
            )
        self._loop.clock.include(self._process.pid)
        self.pid = self._process.pid
        ours.settimeout(_ANSWER_S)
        self._wire = Wire(ours)
        self._loop.watch(ours.fileno(), self._on_readable)

    def order(self, order: str, /, **fields: Any) -> Message:
        """Returns once the order has taken effect, and all earlier notices have been passed on."""
        try:
            self._wire.send(order=order, **fields)
        except OSError:
            raise self._failure("died") from None
        while not (answers := self._read()):
            pass
        return answers[0]

    def close(self) -> None:
        self._loop.unwatch(self._wire.fileno())
        self._wire.close()
        self._loop.clock.exclude(self._process.pid)
        self._process.kill()
        self._process.wait()

    def _on_readable(self) -> None:
        """An order given earlier in the loop's turn may have read all there was."""
        poller = select.poll()
        poller.register(self._wire.fileno(), select.POLLIN)
        if poller.poll(0):
            self._read()

    def _read(self) -> list[Message]:
        try:
            messages = self._wire.read()
        except EOFError:
            raise self._failure("died") from None
        except TimeoutError:
            raise self._failure(f"gave no answer in {_ANSWER_S:g} s") from None
        for message in messages:
            if "notice" in message:
                self._on_notice(message)
        return [message["answer"] for message in messages if "answer" in message]

    def _failure(self, what: str) -> HarnessError:
        return HarnessError(f"the network relay {what}\n{self._log.read_text(errors='replace')}".strip())
