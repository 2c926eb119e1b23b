"""Builds histories from events, as the harness would record them.

    story = Story(3)                        # ranks 0-2 have started and formed the default group
    story.collective("all_reduce")          # completes on every rank
    story.fault(0, 1, at="all_reduce")      # the scenario's fault 0 hits rank 1 before its next one
    story.exit(1, signal="SIGKILL")
    waits = [story.block(rank, "all_reduce") for rank in (0, 2)]
    story.sleep(2)
    story.fail(*waits, error=TIMED_OUT)     # the waits raise, and the ranks end with that error
    history = story.history()               # whoever is still there exits 0

Processes are named by id. The ranks that `Story` starts have their rank number as their id.
Every event takes a microsecond.
"""

from __future__ import annotations

from collections import Counter
from itertools import count
from typing import NamedTuple

from faultlab.history.model import History
from faultlab.history.output import Output
from faultlab.history.upgrade import UpgradingAssembler
from faultlab.protocol.points import OPERATIONS

CLOSED = "[/gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:40123"
RESET = "[/gloo/transport/tcp/pair.cc:539] Read error [127.0.0.1]:51877: Connection reset by peer"
TIMED_OUT = (
    "[/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 2000ms for recv operation to complete"
)
STORE = "29500"
WORLD = 0  # the default group's number


class Ref(NamedTuple):
    """A call or a wait of process `p`."""

    p: int
    n: int


def site(line):
    return ["/project/train.py", line]


class Story:
    def __init__(self, ranks=2, *, number=1, time_limit=60.0, init=True, timeout=10.0):
        self.now = 0.0
        self.events = [
            {"e": "launch", "t": 0.0, "launch": number, "time_limit": time_limit, "defaults": True}
        ]
        self.timeout = timeout
        self.members = {}  # group number -> process ids
        self.stacks = {}  # process id -> text
        self._numbers = count()
        self._ids = count()
        self._ranks = {}
        self._running = []
        self._outputs = {}
        self._groups_made = Counter()
        self.world = [self.rank(rank, ranks) for rank in range(ranks)]
        if init and ranks:
            self.init()

    def emit(self, event, p=None, /, **fields):
        self.now += 1e-6
        given = {name: value for name, value in {"p": p, **fields}.items() if value is not None}
        self.events.append({"e": event, "t": self.now, **given})

    def sleep(self, seconds):
        self.now += seconds

    def process(self, role, name, **fields):
        p = next(self._ids)
        self.emit("process", p, role=role, name=name, pid=1000 + p, **fields)
        self._running.append(p)
        return p

    def launcher(self, index=0):
        return self.process("launcher", f"launcher {index}", launcher=index, argv=["torchrun"])

    def rank(self, rank, world_size, *, attempt=1, launcher=None, parent=None):
        notes = [f"launcher {launcher}"] if launcher else []
        if attempt > 1:
            notes.append(f"attempt {attempt}")
        name = f"rank {rank}" + (f" ({', '.join(notes)})" if notes else "")
        p = self.process(
            "rank", name, rank=rank, world_size=world_size, attempt=attempt, launcher=launcher, parent=parent
        )
        self._ranks[p] = rank
        return p

    def init(self, ps=None, *, store=STORE):
        """`ps` form a default group, on a store that the first of them hosts. Return its number."""
        ps = self.world if ps is None else ps
        for p in ps:
            self.emit("store", p, kind="TCPStore", address=store, hosted=p == ps[0], world_size=len(ps))
        return self._create("init", ps, ps, store, self.timeout, {"world_size": len(ps)})

    def new_group(self, ps, *, timeout=None, callers=None, line=5):
        """Every rank calls new_group, and `ps` become its members. Return its number."""
        detail = {"ranks": [self._ranks[p] for p in ps], "local": False, "default_timeout": timeout is None}
        return self._create("new_group", callers or self.world, ps, STORE, timeout or 1800.0, detail, line)

    def _create(self, op, callers, ps, store, timeout, detail, line=3):
        group = len(self.members)
        self.members[group] = list(ps)
        waits = []
        for p in callers:
            call = self.call(p, op, line=line, **detail)
            waits.append(self.wait(call, timeout=timeout))
            if p in ps:
                self.join(call, group, ps, store=store, timeout=timeout)
            else:
                self._groups_made[p] += 1
        for p in ps:
            if p in callers:
                self.emit("group_ready", p, group=group)
        self.finish(*waits)
        return group

    def join(self, call, group, ps, *, store=STORE, timeout=10.0, **fields):
        """The process of `call` begins to construct a group of `ps`."""
        name = str(self._groups_made[call.p])
        self._groups_made[call.p] += 1
        view = {
            "n": group,
            "index": list(ps).index(call.p),
            "size": len(ps),
            "ranks": [self._ranks[p] for p in ps],
            "timeout": timeout,
            "asked": timeout,
            "call": call.n,
            "name": name,
            "store": store,
            "prefix": f"{name}/",
        }
        self.emit("group", call.p, **view | fields)

    def call(self, p, op, *, group=WORLD, line=31, thread=1, parent=None, library_callers=None, **detail):
        """Record an arrival at a point, without a wait."""
        if op in OPERATIONS and not op.endswith("barrier"):
            detail = {"dtype": "float32", "shapes": [[4]], **detail}
        if op.startswith("store."):
            detail = {"method": op[6:], "store": STORE, **detail}
        form, n = next(self._numbers), next(self._numbers)
        group = group if op in OPERATIONS or op == "destroy" else None
        parent = parent and parent.n
        self.emit(
            "form",
            p,
            n=form,
            op=op,
            thread=thread,
            detail=detail,
            group=group,
            parent=parent,
            site=site(line),
            library_callers=library_callers,
        )
        self.emit("call", p, n=n, form=form)
        return Ref(p, n)

    def wait(self, call, *, timeout=None, asked=None):
        n = next(self._numbers)
        self.emit("wait", call.p, n=n, call=call.n, timeout=timeout or self.timeout, asked=asked)
        return Ref(call.p, n)

    def block(self, p, op, *, timeout=None, asked=None, **fields):
        """Issue `op` and begin to wait for it."""
        return self.wait(self.call(p, op, **fields), timeout=timeout, asked=asked)

    def finish(self, *waits, ended="completed", error=None):
        for wait in waits:
            self.emit("return", wait.p, wait=wait.n, ended="raised" if error else ended, error=error)

    def handler(self, p, *, thread=1):
        """A Python signal handler begins."""
        n = next(self._numbers)
        self.emit("handler", p, n=n, signal="SIGTERM", thread=thread)
        return Ref(p, n)

    def handled(self, handler, *, error=None):
        self.emit("handled", handler.p, handler=handler.n, error=error)

    def collective(self, op="all_reduce", *, group=WORLD, **fields):
        """Run a collective that completes on every member."""
        self.finish(*[self.block(p, op, group=group, **fields) for p in self.members[group]])

    def fault(self, index, p, *, at=None, call=None, targets=None, left_out=False, holds=None, **fields):
        """Fault `index` fires in `p`: on `call`, or before a new arrival `at` a point, until `go_on`.

        `holds` is the one thread that it holds.
        """
        call = self.call(p, at, **fields) if at else call
        targets = [p] if targets is None else targets
        self.emit("fault", p, index=index, targets=targets, call=call and call.n, thread=holds)
        if at or left_out:
            self.emit("left_out", p, call=call.n)
        return call

    def go_on(self, index, call):
        """The delay or freeze before `call` is over."""
        self.emit("fault_over", call.p, index=index)
        self.emit("issued", call.p, call=call.n)
        return call

    def abort(self, p, *waits, group=WORLD, via="torch", fault=None):
        self.emit("abort", p, via=via, fault=fault, waits=[w.n for w in waits], group=group, site=site(12))

    def value(self, p, name, value):
        self.emit("value", p, name=name, value=value)

    def output(self, p, stdout="", stderr=""):
        self._outputs[p] = Output(stdout, stderr)

    def crash(self, p, kind="RuntimeError", message="boom", *, line=31, code=1, signal=None, **fields):
        """Record an uncaught exception, and the exit after it."""
        fields.setdefault("bases", [f"builtins.{kind}", "builtins.Exception", "builtins.BaseException"])
        text = (
            f'Traceback (most recent call last):\n  File "/project/train.py", line {line}\n{kind}: {message}'
        )
        self.emit("uncaught", p, type=kind, message=message, traceback=text, site=site(line), **fields)
        self.leave(p)
        self.exit(p, code, signal=signal)

    def fail(self, *waits, error=CLOSED):
        """The waits raise, and nothing catches it."""
        for wait in waits:
            self.finish(wait, error=error)
            self.crash(wait.p, message=error, origin="communication")

    def leave(self, p, how="ordinary", **fields):
        self.emit("leaving", p, how=how, **fields)

    def exit(self, p, code=0, *, signal=None, ended_as=None):
        has_left = any(event["e"] == "leaving" and event["p"] == p for event in self.events)
        if code is not None and not (signal or ended_as or has_left):
            self.leave(p)
        self._running.remove(p)
        self.emit("exit", p, code=None if signal else code, signal=signal, ended_as=ended_as)

    def stuck(self, *, early=True):
        """faultlab gives up, and ends whoever is still there."""
        if not early:
            self.now = self.events[0]["time_limit"]
        self.emit("stuck", early=early, running=list(self._running))
        for p in list(self._running):
            self.exit(p, signal="SIGKILL", ended_as="stuck")

    def starve(self, seconds):
        self.sleep(seconds)
        self.emit("starved", seconds=seconds)

    def end(self):
        """Whoever is still there exits 0, children first, and the launch is over."""
        if self.events[-1]["e"] != "end":
            for p in reversed(list(self._running)):
                self.leave(p)
                self.exit(p)
            self.emit("end")

    def launch(self, *, finished=True):
        if finished:
            self.end()
        first, *rest = self.events
        rest.sort(key=lambda event: event["t"])
        processes = [event for event in rest if event["e"] == "process"]
        launch = UpgradingAssembler(first, None).assemble(processes, rest)  # which adds the rank identities
        for process in launch.processes:
            process.output = self._outputs.get(process.id, process.output)
            process.stacks = self.stacks.get(process.id, "")
        return launch

    def history(self, **fields):
        return History([self.launch()], **fields)
