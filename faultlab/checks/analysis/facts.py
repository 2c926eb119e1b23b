"""The facts about one launch that the checks share.

The history says what happened, and the scenario says what each fault does. `LaunchFacts` combines the two to
answer questions such as "was this rank a victim by then?" and "how long was this wait blocked?". Each check
receives one, and builds its findings with `LaunchFacts.finding`.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from math import inf
from operator import attrgetter

from faultlab.checks.analysis.order import Order
from faultlab.findings import Checked, Finding, Note, Severity, Untested
from faultlab.grouping import by_key
from faultlab.history.model import Call, Firing, History, Launch, Process, Wait
from faultlab.protocol.events import Site
from faultlab.scenario import Fault, RankExpect, Scenario
from faultlab.wording import measured

Results = Iterator[Checked | Finding | Note | Untested]

_MOST_CALLS = 256  # A finding cites no more calls than this, because reports draw every call that is cited.
_NO_EXPECTATION = RankExpect.model_construct()


def disjoint(spans: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the spans in order, trimmed so that time in which they overlap is counted once."""
    found, reached = [], -inf
    for start, end in sorted(spans):
        if end > max(start, reached):
            found.append((max(start, reached), end))
            reached = end
    return found


def _covered_s(spans: Iterable[tuple[float, float]], start: float, end: float) -> float:
    return sum(b - a for a, b in disjoint((max(start, a), min(end, b)) for a, b in spans))


class LaunchFacts:
    """One launch together with the scenario that it ran under. Costly facts are computed only once."""

    def __init__(
        self,
        scenario: Scenario,
        launch: Launch,
        baselines: Sequence[History] = (),
        earlier: Sequence[LaunchFacts] = (),
    ) -> None:
        self.scenario = scenario
        self.expect = scenario.expect if launch.has_default_checks else scenario.expect.without_defaults()
        self.launch = launch
        self.baselines = baselines
        self.earlier = earlier  # the launches of this run before this one
        self.ranks = launch.last_attempts
        # A scenario's expectations apply only to a launch that reached its end with every fault fired.
        self.ran_as_written = launch.finished and all(fired(scenario, launch))
        harmful = [firing for firing in launch.firings if not self.fault(firing).is_harmless]
        self.is_harmless = not harmful
        # The time at which a harmful fault first took effect.
        self.harm_s = min(map(self._earliest_effect, harmful), default=inf)
        self._harms = [firing for firing in harmful if not self.fault(firing).effect.resumes]
        self._resumes = [firing for firing in harmful if self.fault(firing).effect.resumes]
        self._hits: dict[Process, list[Firing]] = defaultdict(list)
        self._stops: dict[Process, list[Firing]] = defaultdict(list)
        for firing in launch.firings:
            fault = self.fault(firing)
            for target in firing.targets:
                if not fault.is_harmless:
                    self._hits[target].append(firing)
                if fault.effect.pauses:
                    self._stops[target].append(firing)
        # For each fault that stopped a process, this holds the time when it and all earlier stops were over.
        self._free_at = {
            process: list(accumulate((self._until(stop, process) for stop in stops), max))
            for process, stops in self._stops.items()
        }
        self.victims = {process.rank_identity for process in launch.ranks if self.is_victim(process)}

    @property
    def so_far(self) -> list[LaunchFacts]:
        """The launches of this run up to and including this one."""
        return [*self.earlier, self]

    @property
    def is_relaunch(self) -> bool:
        """Whether this launch is the one that `resumes` added after an unfinished launch."""
        return bool(self.earlier and self.earlier[-1].expect.resumes)

    @property
    def first_of_series(self) -> LaunchFacts:
        """The earliest launch from which only relaunches of the same program lead to this one."""
        if not self.earlier:
            return self
        previous = self.earlier[-1]
        is_same_program = self.is_relaunch or self.scenario.continues(previous.scenario)
        return previous.first_of_series if is_same_program else self

    @cached_property
    def order(self) -> Order:
        return Order(self.launch)

    @cached_property
    def asked(self) -> dict[Process, RankExpect]:
        """What `expect.ranks` asks of the last attempt of each rank."""
        if not self.expect.ranks:
            return dict.fromkeys(self.ranks, _NO_EXPECTATION)
        return {
            p: self.expect.for_rank(p.rank or 0, victim=p.rank_identity in self.victims) for p in self.ranks
        }

    @cached_property
    def waits(self) -> dict[Process, list[Wait]]:
        return by_key(self.launch.waits, attrgetter("call.process"))

    @cached_property
    def store_calls(self) -> dict[str | None, list[Call]]:
        """The store calls of all processes, by the address of the store."""
        calls = (call for call in self.launch.calls if call.op.startswith("store."))
        return by_key(calls, lambda call: call.detail.get("store"))

    def fault(self, firing: Firing) -> Fault:
        return self.scenario.faults[firing.index]

    def _earliest_effect(self, firing: Firing) -> float:
        """Return when a fault may have begun to act. The relay reports one that counts bytes too late."""
        if self.fault(firing).is_network and self.fault(firing).bytes:
            return firing.call.t if firing.call else 0.0
        return firing.t

    def hits(self, process: Process, t: float = inf) -> list[Firing]:
        """Return the harmful faults that had hit a process by time `t`."""
        return [firing for firing in self._hits.get(process, ()) if firing.t <= t]

    def all_targets(self, firing: Firing) -> list[Process]:
        """Return this firing's targets, followed by those of the other firings of the same fault."""
        same_fault = [firing, *(other for other in self.launch.firings if other.index == firing.index)]
        return list(dict.fromkeys(target for other in same_fault for target in other.targets))

    def is_victim(self, process: Process, t: float = inf) -> bool:
        return any(self.fault(firing).makes_victim for firing in self.hits(process, t))

    def stopped_indefinitely(self, process: Process, t: float = inf) -> Firing | None:
        """Return the hang or endless freeze that had stopped a process by time `t`, if there is one.

        A hang in a side thread counts only while no other thread is in a wait, because the process may then
        be waiting for the hung thread.
        """
        endless = (hit for hit in self.hits(process, t) if self._is_endless(hit, process))
        return next((hit for hit in endless if self._holds_process(hit, t)), None)

    def stop_at(self, process: Process, t: float) -> Firing | None:
        """Return the hang, freeze or delay that was holding a process at time `t`, if there is one."""
        stops = self._stops.get(process, [])
        first = bisect_left(self._free_at.get(process, []), t)
        begun = reversed(stops[first : bisect_right(stops, t, key=attrgetter("t"))])
        holding = (stop for stop in begun if self._until(stop, process) >= t and self._holds_process(stop, t))
        return self.stopped_indefinitely(process, t) or next(holding, None)

    def _until(self, stop: Firing, process: Process) -> float:
        """Return when a stop was over for a process. A SIGCONT ends any freeze."""
        resumes = self._resumes if self.fault(stop).effect.freezes else []
        resumed = (firing.t for firing in resumes if firing.t > stop.t and process in firing.targets)
        return min([stop.until or inf, *resumed])

    def _is_endless(self, firing: Firing, process: Process) -> bool:
        return self.fault(firing).effect.indefinitely and self._until(firing, process) == inf

    def _holds_process(self, stop: Firing, t: float) -> bool:
        others = (wait for wait in self.waits[stop.process] if wait.thread != stop.thread)
        return not (stop.spares_main_thread and any(wait.start <= t <= self.end_of(wait) for wait in others))

    def latest_harm(self, t: float = inf) -> Firing | None:
        """Return the last harmful fault up to `t`, from which deadlines count. A SIGCONT does not count."""
        count = bisect_right(self._harms, t, key=attrgetter("t"))
        return self._harms[count - 1] if count else None

    def gone_at(self, process: Process) -> float:
        """Return when a process ended. A stuck process counts as lasting until the time limit."""
        if self.launch.stuck and process in self.launch.stuck.running:
            return max(self.launch.time_limit_s, self.launch.stuck.t)
        return process.exit.t if process.exit else self.launch.end

    def last_seen(self, t: float) -> float:
        """Return `t`, or the time at which faultlab gave up on the launch if that is earlier."""
        return min(t, self.launch.stuck.t) if self.launch.stuck else t

    def end_of(self, wait: Wait) -> float:
        return self.gone_at(wait.process) if wait.end is None else wait.end

    def blocked_s(self, wait: Wait, since: float) -> float:
        """Return how long a wait lasted after `since`, less the time spent in signal handlers and stops."""
        start, end = max(since, wait.start), self.end_of(wait)
        excused = [(pause.start, pause.end) for pause in wait.pauses] + [
            (stop.t, self._until(stop, wait.process))
            for stop in self._stops.get(wait.process, ())
            if stop.thread in (None, wait.thread)
            or (self.fault(stop).effect.hangs and not stop.spares_main_thread)
        ]
        return max(0.0, end - start) - _covered_s(excused, start, end)

    def starved_s(self, start: float, end: float) -> float:
        return _covered_s(self.launch.starved, start, end)

    def starvation(self, deadline: str, start: float, end: float, late_s: float) -> Untested | None:
        """Excuse a deadline that was missed by `late_s`, if the machine was starved for at least as long."""
        starved_s = self.starved_s(start, end)
        if not starved_s or starved_s < late_s:
            return None
        return Untested(
            "starved",
            f"the machine was too starved to judge {deadline}: it kept the processes from running for "
            f"{measured(starved_s)}; use fewer jobs or allow more time",
        )

    def finding(
        self,
        check: str,
        message: str,
        *,
        kind: str,
        code: str = "",
        title: str = "",
        severity: Severity = "failure",
        blame: tuple[Site | None, Site | None] = (None, None),
        t: float | None = None,
        processes: Iterable[Process] = (),
        culprits: Iterable[Process] = (),
        calls: Iterable[Call] = (),
        op: str = "",
        site: Site | None = None,
        detail: Iterable[str] = (),
        hint: str | None = None,
        may_follow: bool = False,
    ) -> Finding:
        """Build a finding of this launch. The failure began at time `t`, by default the launch's end.

        `check`, `op`, `site` and `kind` make up its signature, so they must not vary between runs of the same
        failure. Set `may_follow` if an earlier finding could explain this one; `judge` decides whether any
        does. `blame` is the line to change, and the line of a library that this one had called.
        """
        processes, culprits = _in_order(processes), _in_order(culprits)
        return Finding(
            check=check,
            launch=self.launch.number,
            message=message,
            code=code or check,
            own_title=title,
            severity=severity,
            site=blame[0],
            library=blame[1],
            ranks=_numbers(processes),
            culprits=_numbers(culprits),
            t=self.launch.end if t is None else t,
            processes=processes,
            culprit_processes=culprits,
            calls=tuple(dict.fromkeys(calls))[:_MOST_CALLS],
            detail=tuple(detail),
            hint=hint,
            consequence=may_follow,
            signature="|".join((check, op, str(site or ""), kind)),
        )


def merged(alike: Sequence[Finding]) -> Finding:
    """Merge several findings into the earliest, which then names the ranks of all of them."""
    first = min(alike, key=lambda finding: finding.t)
    processes = _in_order(process for finding in alike for process in finding.processes)
    culprits = _in_order(process for finding in alike for process in finding.culprit_processes)
    return replace(
        first,
        ranks=_numbers(processes),
        culprits=_numbers(culprits),
        processes=processes,
        culprit_processes=culprits,
        detail=first.detail + tuple(f"also: {other.message}" for other in alike if other is not first),
    )


def _in_order(processes: Iterable[Process]) -> tuple[Process, ...]:
    return tuple(sorted(set(processes), key=lambda process: (process.rank or 0, process.id)))


def _numbers(processes: Iterable[Process]) -> tuple[int, ...]:
    return tuple(sorted({p.rank for p in processes if p.role == "rank" and p.rank is not None}))


def fired(scenario: Scenario, launch: Launch) -> list[bool]:
    """Return, for each fault of a launch's scenario, whether it fired on every rank that it names."""
    return [missed_ranks(scenario, launch, index) is None for index in range(len(scenario.faults))]


def eligible_processes(launch: Launch, fault: Fault) -> list[Process]:
    """Return the processes in which a fault could fire, disregarding the ranks that it names."""
    role = "launcher" if fault.rank is None else "rank"
    return [
        process
        for process in launch.processes
        if process.role == role
        and fault.launcher in (None, process.launcher)
        and (role == "launcher" or fault.attempt in (None, process.attempt))
    ]


def missed_ranks(scenario: Scenario, launch: Launch, index: int) -> set[int] | None:
    """Return the ranks on which a fault did not fire, or None if it fired wherever it should.

    The set is empty if the fault never fired and its ranks are unknown.
    """
    fault = scenario.faults[index]
    fired_in = {firing.process for firing in launch.firings if firing.index == index}
    reached = {process.rank for process in fired_in}
    if fault.rank == "all" and fault.action.hits_all_at_once and reached:
        return None
    if fault.rank != "all":
        wanted = set(fault.rank or ())
    elif scenario.command:
        wanted = {process.rank or 0 for process in eligible_processes(launch, fault)}
    else:
        wanted = set(range(scenario.ranks))
    if fault.rank == "all" and fault.group:
        wanted &= set(fault.group)
    elif fault.rank == "all":  # The ranks of two commands can have the same numbers.
        hit_launchers = {process.launcher for process in fired_in}
        reached -= {p.rank for p in eligible_processes(launch, fault) if p.launcher not in hit_launchers}
    return None if reached and wanted <= reached else {rank for rank in wanted if rank not in reached}
