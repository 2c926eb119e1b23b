"""Finds the ranks that caused a failure, and describes what they were doing.

`blame` starts from the calls that failed or were stuck, and builds a wait-for graph from `blockers`. A
process that was itself waiting, or that had failed in a wait, passes the blame on. The processes at which the
graph ends are the roots. If some processes lead to no root, they are deadlocked and the diagnosis shows their
cycle. Each root gets an `Activity`: the fault that hit it, or what it was doing instead.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import NamedTuple

from faultlab.c10d.errors import is_refusal
from faultlab.checks.analysis.blockers import Blocker, blockers, is_gone
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.grouping import grouped
from faultlab.history.model import Call, Firing, Launch, Process, Wait
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.protocol.points import OPERATIONS, counts_bytes
from faultlab.scenario import Fault
from faultlab.wording import at, call_at, describe_ranks, error_text, exit_text, listed, was, with_keys

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Activity(NamedTuple):
    """What a process was doing. Processes with equal activities share one sentence in a message."""

    what: str  # "{was} killed"
    where: str = ""  # " before all_reduce #3 at train.py:31"

    def of(self, processes: Sequence[Process], *, where: bool = True) -> str:
        what = self.what.replace("{was}", was(processes), 1)
        return f"{describe_ranks(processes)} {what}{self.where if where else ''}"


def fault_activity(facts: LaunchFacts, firing: Firing, process: Process) -> Activity:
    """Describe what a fault did to a process, and where if it fired in that process."""
    fault, call = facts.fault(firing), firing.call
    what = with_keys(fault.action.wording, fault)
    if fault.effect.on_children:
        what = f"had child processes that {what.replace('{was}', 'were')}"
    if fault.effect.replaces_call == "skip":
        return Activity(f"{what} {call_at(call) if call else 'an operation'}")
    if call is None or call.process is not process:
        return Activity(what)
    return Activity(what, f" {_preposition(fault, call)} {call_at(call)}")


def _preposition(fault: Fault, call: Call) -> str:
    if fault.bytes:
        return "in" if counts_bytes(call.op) else f"{fault.bytes} bytes after reaching"
    if call.op in ("start", "exit"):
        return "at"
    if fault.effect.replaces_call:
        return "in"
    if fault.later:
        return "after"
    return "in" if fault.when in ("during", "blocked") else fault.when


def last_call(process: Process, t: float) -> Call | None:
    """Return the program's latest call up to time `t`, rather than a call that torch made inside it."""
    count = bisect_right(process.calls, t, key=attrgetter("t"))
    while count and process.calls[count - 1].op == "exit":
        count -= 1
    call = process.calls[count - 1] if count else None
    return (call.parent or call) if call else None


def _own_activity(facts: LaunchFacts, process: Process, t: float, call: Call | None) -> Activity:
    """Describe a process that no fault explains. `call` is the call that it was in at time `t`, if any."""
    last, end, error = last_call(process, t), process.exit, process.error
    is_past_last_call = not process.calls or process.calls[-1].t <= t
    is_crashing = error and call is None and is_past_last_call
    if end and not end.ended_as and (is_gone(process, t) or is_crashing):
        if error:
            return Activity(f"raised {error_text(error)}", at(error.site, error.library))
        place = f" {'in' if last.done is None and last.waits else 'after'} {call_at(last)}" if last else ""
        return Activity(exit_text(end), place)
    if call:
        return Activity(f"{{was}} in {call_at(call)}")
    site = stack_site(process) if facts.launch.stuck and is_past_last_call else None
    after = f" after {call_at(last)}" if last and last.op != "start" else ""
    what = "{was} in Python's shutdown" if is_shutting_down(process, t) else "{was} busy elsewhere"
    return Activity(what, at(site) or after)


def is_shutting_down(process: Process, t: float) -> bool:
    """Return whether the program and its atexit handlers had finished by time `t`."""
    return bool(process.leaving and process.leaving.how == "ordinary" and process.leaving.t <= t)


def left_behind(launch: Launch) -> tuple[list[Process], list[Process]]:
    """Return the ranks that had failed when the launch was stuck, and those that still ran, if both exist."""
    failed = [rank for rank in launch.last_attempts if rank.has_failed]
    running = [rank for rank in launch.last_attempts if launch.stuck and rank in launch.stuck.running]
    return (failed, running) if failed and running else ([], [])


def stack_site(process: Process) -> Site | None:
    """Return the innermost line of the user's code at the time when the launch was stuck."""
    main_first = "\n".join(reversed(process.stacks.split("\n\n")))  # faulthandler lists it last.
    sites = (Site(file, int(line)) for file, line in _FRAME.findall(main_first))
    return next((site for site in sites if is_users(site.file)), None)


_MOST_CAUSES = 3  # More causes than this make a sentence unreadable.
_LONGEST_CHAIN = 7  # The same goes for the names in a cycle.


class Root(NamedTuple):
    """A process at which the blame ends, and what it was doing."""

    process: Process
    activity: Activity
    call: Call | None = None
    firing: Firing | None = None


class _Node(NamedTuple):
    """A process at one moment. A process whose wait failed is examined at the time of that failure."""

    process: Process
    t: float
    link: Firing | None = None


class _Step(NamedTuple):
    """The call that a process was in, and the nodes that it was waiting for."""

    call: Call | None
    awaited: list[_Node]


@dataclass(frozen=True)
class Diagnosis:
    """The answer of `blame`: who caused a failure, and who waited for whom."""

    roots: list[Root]
    cycle: list[Process]  # in order, if the roots wait for each other
    lines: list[str]  # who waits for whom

    @property
    def culprits(self) -> list[Process]:
        return [root.process for root in self.roots]

    @property
    def calls(self) -> list[Call]:
        return [root.call for root in self.roots if root.call]

    def cause(self, *, where: bool = True) -> str:
        """Return a clause such as "rank 1 was killed before all_reduce #3", or "" if there is no root."""
        if self.cycle:
            names = [process.name for process in [*self.cycle, self.cycle[0]]]
            chain = " -> ".join(names if len(names) <= _LONGEST_CHAIN else [*names[:3], "...", *names[-2:]])
            return f"{describe_ranks(self.cycle)} waited for each other ({chain})"
        causes = self._causes(where=where)
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = ["others were absent too"]
        return listed(causes)

    def detail(self) -> list[str]:
        causes = [] if self.cycle else self._causes(where=True)
        return self.lines + causes

    def _causes(self, *, where: bool) -> list[str]:
        alike = grouped(self.roots, lambda root: root.activity if where else root.activity.what)
        return [roots[0].activity.of([root.process for root in roots], where=where) for roots in alike]


NOBODY = Diagnosis([], [], [])


def open_waits(facts: LaunchFacts, process: Process, t: float) -> list[Wait]:
    """Return the waits that were blocking a process at time `t`, the innermost or latest first."""
    return [
        wait
        for wait in reversed(facts.waits.get(process, ()))
        if (wait.end is None or wait.end >= t) and wait.start <= t and not wait.is_paused(t)
    ]


def last_failure(facts: LaunchFacts, process: Process, t: float = inf) -> Wait | None:
    """Return the first failed wait since the process last completed an operation, as of time `t`."""
    waits, first = facts.waits.get(process, []), None
    for index in reversed(range(bisect_right(waits, t, key=attrgetter("start")))):
        wait = waits[index]
        if wait.end is not None and wait.end <= t:
            if wait.ended != "completed":
                # A call whose arguments were refused does not explain a later failure.
                if first is None or not (wait.call.parent or is_refusal(wait.error or "")):
                    first = wait
                if wait.op == "init":  # A retry of init supersedes earlier failures.
                    break
            elif wait.op in OPERATIONS or wait.op == "init":
                break
    return first


def blame(facts: LaunchFacts, calls: Iterable[Call], t: float, *, busy: Iterable[Process] = ()) -> Diagnosis:
    """Explain why these calls had not finished at time `t`. `busy` processes are stuck outside any wait."""
    graph = _Graph(facts)
    by_process = grouped(calls, attrgetter("process"))
    graph.explore({_Node(group[0].process, t): graph.step(group, t) for group in by_process})
    # A waiter that nobody waits for is no root, even if the history does not say what held it.
    awaited = {node for step in graph.steps.values() for node in step.awaited}
    ends = [node for node, step in graph.steps.items() if not step.awaited and node in awaited]
    cycle, deadlocked = graph.deadlock()
    faulted = [node for node in deadlocked if facts.hits(node.process, node.t)]
    nodes = ends + (faulted or deadlocked) + [_Node(process, t) for process in busy]
    roots = {root.process: root for root in reversed([graph.root(node) for node in nodes])}
    ordered = sorted(roots.values(), key=lambda root: (root.firing is None, root.process.id))
    return Diagnosis(ordered, [] if faulted else cycle, graph.lines())


class _Graph:
    def __init__(self, facts: LaunchFacts) -> None:
        self._facts = facts
        self.steps: dict[_Node, _Step] = {}

    def step(self, calls: Iterable[Call], t: float) -> _Step:
        """Join the blockers of one process's calls. The step shows the first call that has any."""
        found: dict[Blocker, None] = {}
        shown = None
        for call in calls:
            others = [b for b in blockers(self._facts, call, t) if b.link or b.process is not call.process]
            if shown is None or (others and not found):
                shown = call
            found |= dict.fromkeys(others)
        return _Step(shown, [_Node(blocker.process, t, blocker.link) for blocker in found])

    def explore(self, starts: dict[_Node, _Step]) -> None:
        self.steps = dict(starts)
        queue = deque(node for step in starts.values() for node in step.awaited)
        while queue:
            if (node := queue.popleft()) not in self.steps:
                self.steps[node] = self._onward(node)
                queue += self.steps[node].awaited

    def _onward(self, node: _Node) -> _Step:
        """Return the nodes to which a process that others wait for passes the blame on."""
        facts, (process, t, link) = self._facts, node
        if link or facts.stop_at(process, t):
            return _Step(None, [])
        waits = open_waits(facts, process, t)
        harm = self._harm(node)
        if harm and (is_gone(process, t) or not waits or waits[0].start < harm.t):
            return _Step(None, [])
        step = self.step((wait.call for wait in waits), t)
        if step.awaited:
            return step
        if (failure := last_failure(facts, process, t)) and failure.end is not None:
            return self.step([failure.call], failure.end)
        last = last_call(process, t)
        polled = last and last.op in OPERATIONS and not last.waits and last.done is None
        return self.step([last], t) if last and polled and not is_gone(process, t) else step

    def _harm(self, node: _Node) -> Firing | None:
        hits = self._facts.hits(node.process, node.t)
        return next((hit for hit in reversed(hits) if self._facts.fault(hit).makes_victim), None)

    def root(self, node: _Node) -> Root:
        facts, (process, t, link) = self._facts, node
        others = [hit for hit in facts.hits(process, t) if not facts.fault(hit).is_network]
        if firing := link or facts.stop_at(process, t) or self._harm(node) or next(reversed(others), None):
            return Root(process, fault_activity(facts, firing, process), firing.call, firing)
        call = self.steps[node].call if node in self.steps else None
        return Root(process, _own_activity(facts, process, t, call), call or last_call(process, t))

    def deadlock(self) -> tuple[list[Process], list[_Node]]:
        """Return one cycle that leads to no root, and the nodes of all such deadlocks."""
        ends = [node for node, step in self.steps.items() if not step.awaited]
        rootless = set(self.steps) - self._leading_to(ends)
        cycle: list[Process] = []
        deadlocked: list[_Node] = []
        while rootless:
            node = next(node for node in self.steps if node in rootless)
            # Move on until every node that this one waits for also waits for it.
            while beyond := self._reached_from(node) - self._leading_to([node]):
                node = next(node for node in self.steps if node in beyond)
            deadlocked += self._reached_from(node)
            cycle = cycle or self._cycle_from(node)
            rootless -= self._leading_to([node])
        return cycle, deadlocked

    def _reached_from(self, start: _Node) -> set[_Node]:
        return _closure([start], {node: step.awaited for node, step in self.steps.items()})

    def _leading_to(self, ends: list[_Node]) -> set[_Node]:
        waiters: dict[_Node, list[_Node]] = {}
        for node, step in self.steps.items():
            for other in step.awaited:
                waiters.setdefault(other, []).append(node)
        return _closure(ends, waiters)

    def _cycle_from(self, node: _Node) -> list[Process]:
        path = []
        while node not in path:
            path.append(node)
            node = self.steps[node].awaited[0]
        cycle = [step.process for step in path[path.index(node) :]]
        first = cycle.index(min(cycle, key=attrgetter("id")))
        return cycle[first:] + cycle[:first]

    def lines(self) -> list[str]:
        waiting = {
            node.process: (call_at(step.call), describe_ranks(other.process for other in step.awaited))
            for node, step in reversed(self.steps.items())
            if step.call and step.awaited and not step.awaited[0].link
        }
        alike = grouped(reversed(waiting), waiting.__getitem__)
        return ["{} waited in {} for {}".format(describe_ranks(same), *waiting[same[0]]) for same in alike]


def _closure(starts: list[_Node], edges: dict[_Node, list[_Node]]) -> set[_Node]:
    seen, stack = set(starts), list(starts)
    while stack:
        fresh = set(edges.get(stack.pop(), ())) - seen
        seen |= fresh
        stack += fresh
    return seen
