"""Coordinates xdist's workers during searches and audits, from the controller.

Each worker has a channel of its own to the controller. It sends notes, and requests for whose reply it waits.
The `Desk` puts a reply off until it can be given, and forgets whatever a worker held once its channel closes.
It decides two things:

- **Turns.** Two runs of a job that always uses one port must not overlap on a host. So the workers of a host
  take turns, until some run has shown that the job's ports differ.
- **Spare workers.** A worker that has no test left joins a question of an audit that another worker is still
  answering. `faultlab.audit.sharing` describes what they do.

Nothing here can deadlock: a worker that holds a turn is running, and the owner of a question waits only for
spare workers, which in turn wait only for its offer.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest

from faultlab.runner.result import Run
from faultlab.search.job import FixedPorts, Job
from faultlab.system import linux

_INPUT = "faultlab-desk"  # the key of the channel in xdist's `workerinput`
_LINE = pytest.StashKey["Line"]()
_LATER = object()  # A request that is answered with this is tried again after each other request.


@dataclass(eq=False)
class Worker:
    reply: Callable[[object], object]
    host: str = ""
    is_spare: bool = False  # It has no test left.


@dataclass
class _Question:
    job: str
    owner: Worker
    room: int  # A host has the memory for this many runs at a time.
    unclaimed: set[str] | None = None  # This is None until the owner has made its offer.
    spares: set[Worker] = field(default_factory=set)
    visitors: set[Worker] = field(default_factory=set)  # These are the present and the former spares.
    shares: list[object] = field(default_factory=list)


class Desk:
    """The controller's side. It has a method for each kind of message: `_note_KIND` or `_answer_KIND`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._workers: set[Worker] = set()
        self._waiting: dict[Worker, tuple[Any, ...]] = {}  # The oldest request comes first.
        self._turns: dict[str, Worker] = {}  # by host
        self._ports: dict[str, set[str]] = defaultdict(set)  # those that the runs of each job have used
        self._overlapping: set[str] = set()  # The runs of these jobs need no turn.
        self._questions: dict[str, _Question] = {}  # by the id of the test

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        channel = node.workerinput[_INPUT] = node.gateway.newchannel()
        channel.setcallback(functools.partial(self.handle, self.admit(channel.send)), endmarker=None)

    def admit(self, reply: Callable[[object], object]) -> Worker:
        with self._lock:
            self._workers.add(worker := Worker(reply))
        return worker

    def handle(self, worker: Worker, message: tuple[Any, ...] | None) -> None:
        """Take a message, or None if the worker has ended, and send all replies that can be given.

        Any thread may call this.
        """
        with self._lock:
            if message is None:
                self._forget(worker)
            elif note := getattr(self, f"_note_{message[0]}", None):
                note(worker, *message[1:])
            else:
                self._waiting[worker] = message
            # A request may have an effect even if its reply is put off, so there is always a second pass.
            self._send_replies()
            while self._send_replies():
                pass

    def _send_replies(self) -> bool:
        before = len(self._waiting)
        for worker, (kind, *arguments) in list(self._waiting.items()):
            if (reply := getattr(self, f"_answer_{kind}")(worker, *arguments)) is not _LATER:
                del self._waiting[worker]
                with contextlib.suppress(OSError):  # The worker has just ended.
                    worker.reply(reply)
        return len(self._waiting) < before

    def _forget(self, worker: Worker) -> None:
        self._workers.discard(worker)
        self._waiting.pop(worker, None)
        self._turns = {host: holder for host, holder in self._turns.items() if holder is not worker}
        self._questions = {test: q for test, q in self._questions.items() if q.owner is not worker}
        for question in self._questions.values():
            question.spares.discard(worker)

    def _note_hello(self, worker: Worker, host: str) -> None:
        worker.host = host

    def _answer_turn(self, worker: Worker, job: str) -> object:
        """Reply with the ports that the job has used so far, or with None if it needs no turn."""
        if job in self._overlapping:
            return None
        return self._ports[job] if self._turns.setdefault(worker.host, worker) is worker else _LATER

    def _note_end_turn(self, worker: Worker, job: str, ports: set[str], may_overlap: bool) -> None:
        del self._turns[worker.host]
        self._ports[job] |= ports
        self._overlapping |= {job} if may_overlap else set()

    def _note_invite(self, worker: Worker, test: str, job: str, room: int) -> None:
        if self._config.getoption("dist") != "each":  # Otherwise every worker answers every question.
            self._questions.setdefault(test, _Question(job, worker, room))

    def _note_offer(self, worker: Worker, test: str, keys: list[str]) -> None:
        if question := self._owned(worker, test):
            question.unclaimed = set(keys)

    def _note_withdraw(self, worker: Worker, test: str) -> None:
        if self._owned(worker, test):
            del self._questions[test]

    def _owned(self, worker: Worker, test: str) -> _Question | None:
        question = self._questions.get(test)
        return question if question and question.owner is worker else None

    def _answer_claim(self, worker: Worker, test: str, key: str) -> object:
        question = self._questions.get(test)
        if question is None or worker not in (question.owner, *question.spares):
            return not worker.is_spare  # An owner that has invited nobody makes all its runs.
        if question.unclaimed is None:
            return _LATER
        is_free = key in question.unclaimed
        question.unclaimed.discard(key)
        return is_free

    def _answer_collect(self, worker: Worker, test: str) -> object:
        if not (question := self._owned(worker, test)):
            return []
        question.unclaimed = set()
        return _LATER if question.spares else self._questions.pop(test).shares

    def _note_deliver(self, worker: Worker, test: str, share: object, packed: dict[str, Any] | None) -> None:
        if packed:
            from faultlab.plugin import shipping

            shipping.unpack(packed, self._config)
        if (question := self._questions.get(test)) and worker in question.spares:
            question.shares.append(share)

    def _answer_join(self, worker: Worker) -> object:
        """Reply with the test that has the most runs left, or with None once no worker has a test left."""
        worker.is_spare = True
        for question in self._questions.values():
            question.spares.discard(worker)
        tests = [test for test, question in self._questions.items() if self._has_room(question, worker)]
        if not tests:
            return None if all(other.is_spare for other in self._workers) else _LATER
        test = max(tests, key=lambda test: _runs_left_for_each(self._questions[test]))
        self._questions[test].spares.add(worker)
        self._questions[test].visitors.add(worker)
        return test

    def _has_room(self, question: _Question, worker: Worker) -> bool:
        neighbours = sum(other.host == worker.host for other in (question.owner, *question.spares))
        room = question.room if question.job in self._overlapping else 1
        return worker not in question.visitors and question.unclaimed != set() and neighbours < room


def _runs_left_for_each(question: _Question) -> float:
    """A question that has not been planned yet counts as one run."""
    return len(question.unclaimed or [None]) / (1 + len(question.spares))


class Line:
    """A worker's side. Only its main thread may use it."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        # Processes compete for ports if they have one kernel and one network namespace.
        boot = linux.read("/proc/sys/kernel/random/boot_id").decode()
        network = os.readlink(path) if os.path.islink(path := "/proc/self/ns/net") else ""
        self.tell("hello", boot + network)

    def tell(self, *note: object) -> None:
        with contextlib.suppress(OSError):  # The line has closed, so the desk has forgotten this worker.
            self._channel.send(note)

    def ask(self, *request: object) -> Any:
        """Return the desk's reply. If the wait is interrupted, all later requests raise OSError."""
        self._channel.send(request)
        try:
            return self._channel.receive()
        except BaseException:  # The reply would be taken for that of the next request.
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return not self._channel.isclosed()

    def close(self) -> None:
        self._channel.close()


def connect(config: pytest.Config) -> Line | None:
    """Return this worker's line to the desk, or None if this is no xdist worker or the line has closed."""
    if _LINE not in config.stash and (channel := getattr(config, "workerinput", {}).get(_INPUT)):
        config.stash[_LINE] = Line(channel)
    line = config.stash.get(_LINE, None)
    return line if line and line.is_open else None


def take_turns_on_host(config: pytest.Config, job: Job, name: str) -> None:
    """Keep a job's runs apart from those of the host's other workers. All must give it the same name."""
    job.ports = _PortsOfHost(config, name)


class _PortsOfHost(FixedPorts):
    def __init__(self, config: pytest.Config, job: str) -> None:
        super().__init__()
        self._config, self._job = config, job

    def in_turn(self, make_run: Callable[[], Run]) -> Run:
        line = None if self.may_overlap else connect(self._config)
        if line and (seen := line.ask("turn", self._job)) is not None:
            self._seen |= seen
            try:
                return super().in_turn(make_run)
            finally:
                line.tell("end_turn", self._job, self._seen, self.may_overlap)
        self.may_overlap |= line is not None
        return super().in_turn(make_run)
