"""Facts about one launch that the checks share, each worked out once."""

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
from faultlab.findings import Finding, Note, Untested
from faultlab.history.model import Call, Firing, History, Launch, Process, Site, Wait
from faultlab.scenario import Fault, RankExpect, Scenario
from faultlab.wording import measured

Results = Iterator[Finding | Note | Untested | str]  # a string is a reason why the run is invalid

_MOST_CALLS = 256  # of one finding's evidence
_NOTHING = RankExpect.model_construct()


def disjoint(spans: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The same time, in order, with what overlaps counted once."""
    found, reached = [], -inf
    for start, end in sorted(spans):
        if end > max(start, reached):
            found.append((max(start, reached), end))
            reached = end
    return found


def _covered_s(spans: Iterable[tuple[float, float]], start: float, end: float) -> float:
    return sum(b - a for a, b in disjoint((max(start, a), min(end, b)) for a, b in spans))


def _latest(firings: list[Firing], t: float) -> Firing | None:
    begun = bisect_right(firings, t, key=attrgetter("t"))
    return firings[begun - 1] if begun else None


class LaunchFacts:
    def __init__(
        self,
        scenario: Scenario,
        launch: Launch,
        baselines: Sequence[History] = (),
        earlier: Sequence[LaunchFacts] = (),
    ) -> None:
        self.scenario = scenario
        self.expect = scenario.expect
        self.launch = launch
        self.baselines = baselines
        self.earlier = earlier  # the launches of this run before this one
        self.ranks = launch.last_attempts
        # What a scenario expects, it expects of a launch that reached its end with every fault fired.
        self.ran_as_written = launch.finished and all(fired(scenario, launch))
        harmful = [firing for firing in launch.firings if not self.fault(firing).is_benign]
        self.is_harmless = not harmful
        # When harm was first done.
        self.harm_s = min(map(self._earliest_effect, harmful), default=inf)
        self._harms = [firing for firing in harmful if not self.fault(firing).effect.resumes]
        self._resumes = [firing for firing in harmful if self.fault(firing).effect.resumes]
        self._hits: dict[Process, list[Firing]] = defaultdict(list)
        self._stops: dict[Process, list[Firing]] = defaultdict(list)
        for firing in launch.firings:
            fault = self.fault(firing)
            for target in firing.targets:
                if not fault.is_benign:
                    self._hits[target].append(firing)
                if fault.effect.pauses:
                    self._stops[target].append(firing)
        # For each of a process's stops, when it and all earlier ones are over.
        self._free_at = {
            process: list(accumulate((self._until(stop, process) for stop in stops), max))
            for process, stops in self._stops.items()
        }
        self.victims = {process.rank_identity for process in launch.ranks if self.is_victim(process)}

    @property
    def is_relaunch(self) -> bool:
        """Whether it is the one that `resumes` asks for."""
        return bool(self.earlier and self.earlier[-1].expect.resumes)

    @property
    def first_of_series(self) -> LaunchFacts:
        """The earliest launch that only plain relaunches separate from this one."""
        for earlier in self.earlier[-1:]:
            if self.is_relaunch or earlier.scenario.program_keys == self.scenario.program_keys:
                return earlier.first_of_series
        return self

    @cached_property
    def order(self) -> Order:
        return Order(self.launch)

    @cached_property
    def asked(self) -> dict[Process, RankExpect]:
        """What `expect.ranks` asks of the last attempt of each rank."""
        if not self.expect.ranks:
            return dict.fromkeys(self.ranks, _NOTHING)
        return {
            p: self.expect.for_rank(p.rank or 0, victim=p.rank_identity in self.victims) for p in self.ranks
        }

    @cached_property
    def waits(self) -> dict[Process, list[Wait]]:
        by_process: dict[Process, list[Wait]] = defaultdict(list)
        for wait in self.launch.waits:
            by_process[wait.call.process].append(wait)
        return by_process

    @cached_property
    def store_calls(self) -> dict[str | None, list[Call]]:
        """By the store's address."""
        by_store: dict[str | None, list[Call]] = defaultdict(list)
        for call in self.launch.calls:
            if call.op.startswith("store."):
                by_store[call.detail.get("store")].append(call)
        return by_store

    def fault(self, firing: Firing) -> Fault:
        return self.scenario.faults[firing.index]

    def _earliest_effect(self, firing: Firing) -> float:
        """The relay reports a fault that counts bytes only after its effect."""
        if self.fault(firing).is_network and self.fault(firing).bytes:
            return firing.call.t if firing.call else 0.0
        return firing.t

    def hits(self, process: Process, t: float = inf) -> list[Firing]:
        """The faults up to `t` that did more to a process than slow it down."""
        return [firing for firing in self._hits.get(process, ()) if firing.t <= t]

    def all_targets(self, firing: Firing) -> list[Process]:
        """All that its fault hit, in this firing or another. Its own targets come first."""
        alike = (other for other in self.launch.firings if other.index == firing.index)
        return list(dict.fromkeys(target for one in (firing, *alike) for target in one.targets))

    def is_victim(self, process: Process, t: float = inf) -> bool:
        return any(self.fault(firing).makes_victim for firing in self.hits(process, t))

    def stopped_indefinitely(self, process: Process, t: float = inf) -> Firing | None:
        """The hang or endless freeze that has stopped a process. One in a side thread does so only while no
        other thread is in a wait, as the process may then be waiting for that thread."""
        endless = (hit for hit in self.hits(process, t) if self._is_endless(hit, process))
        return next((hit for hit in endless if self._holds_process(hit, t)), None)

    def stop_at(self, process: Process, t: float) -> Firing | None:
        """The hang, freeze or delay that holds a process at `t`."""
        stops = self._stops.get(process, [])
        first = bisect_left(self._free_at.get(process, []), t)
        begun = reversed(stops[first : bisect_right(stops, t, key=attrgetter("t"))])
        holding = (stop for stop in begun if self._until(stop, process) >= t and self._holds_process(stop, t))
        return self.stopped_indefinitely(process, t) or next(holding, None)

    def _until(self, stop: Firing, process: Process) -> float:
        """When a stop was over. A SIGCONT ends any freeze."""
        resumes = self._resumes if self.fault(stop).effect.freezes else []
        resumed = (firing.t for firing in resumes if firing.t > stop.t and process in firing.targets)
        return min([stop.until or inf, *resumed])

    def _is_endless(self, firing: Firing, process: Process) -> bool:
        return self.fault(firing).effect.indefinitely and self._until(firing, process) == inf

    def _holds_process(self, stop: Firing, t: float) -> bool:
        others = (wait for wait in self.waits[stop.process] if wait.thread != stop.thread)
        return not (stop.spares_main_thread and any(wait.start <= t <= self.end_of(wait) for wait in others))

    def latest_harm(self, t: float = inf) -> Firing | None:
        """The fault that deadlines count from. A SIGCONT is only the end of one."""
        return _latest(self._harms, t)

    def gone_at(self, process: Process) -> float:
        """When a process ended. One that was stuck would have lasted to the time limit."""
        if self.launch.stuck and process in self.launch.stuck.running:
            return max(self.launch.time_limit_s, self.launch.stuck.t)
        return process.exit.t if process.exit else self.launch.end

    def last_seen(self, t: float) -> float:
        """`t`, or the moment before faultlab gave up on the launch and ended its processes."""
        return min(t, self.launch.stuck.t) if self.launch.stuck else t

    def end_of(self, wait: Wait) -> float:
        return self.gone_at(wait.process) if wait.end is None else wait.end

    def blocked_s(self, wait: Wait, since: float) -> float:
        """How long a wait went on after `since`, apart from signal handlers and faults that held it."""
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

    def starvation(self, deadline: str, start: float, end: float, late_s: float) -> str | None:
        """A reason for `invalid`, if CPU starvation lasted at least as long as a deadline was missed by."""
        starved_s = self.starved_s(start, end)
        if not starved_s or starved_s < late_s:
            return None
        return (
            f"the machine was too starved to judge {deadline}: it kept the processes from running for "
            f"{measured(starved_s)}; use fewer jobs or allow more time"
        )

    def finding(
        self,
        check: str,
        message: str,
        *,
        t: float,
        kind: str,
        processes: Iterable[Process] = (),
        culprits: Iterable[Process] = (),
        calls: Iterable[Call] = (),
        op: str = "",
        site: Site | None = None,
        detail: Iterable[str] = (),
        hint: str | None = None,
        may_follow: bool = False,
    ) -> Finding:
        """`may_follow` says that another finding can explain this one; the judge decides if one does."""
        processes, culprits = _in_order(processes), _in_order(culprits)
        return Finding(
            check=check,
            launch=self.launch.number,
            message=message,
            ranks=_numbers(processes),
            culprits=_numbers(culprits),
            t=t,
            processes=processes,
            culprit_processes=culprits,
            calls=tuple(dict.fromkeys(calls))[:_MOST_CALLS],
            detail=tuple(detail),
            hint=hint,
            consequence=may_follow,
            signature="|".join((check, op, str(site or ""), kind)),
        )


def merged(alike: Sequence[Finding]) -> Finding:
    """The earliest, standing for all."""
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
    """For each fault of one launch's scenario, whether it fired on every rank that it names."""
    return [missed_ranks(scenario, launch, index) is None for index in range(len(scenario.faults))]


def eligible_processes(launch: Launch, fault: Fault) -> list[Process]:
    """The processes in which a fault could fire, whatever their rank."""
    role = "launcher" if fault.rank is None else "rank"
    return [
        process
        for process in launch.processes
        if process.role == role
        and fault.launcher in (None, process.launcher)
        and (role == "launcher" or fault.attempt in (None, process.attempt))
    ]


def missed_ranks(scenario: Scenario, launch: Launch, index: int) -> set[int] | None:
    """The ranks on which a fault did not fire, which may be unknown; None if it fired wherever it should."""
    fault = scenario.faults[index]
    reached = {firing.process.rank for firing in launch.firings if firing.index == index}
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
    elif fault.rank == "all":  # the ranks of two commands can have the same numbers
        struck = {firing.process.launcher for firing in launch.firings if firing.index == index}
        reached -= {
            process.rank for process in eligible_processes(launch, fault) if process.launcher not in struck
        }
    return None if reached and wanted <= reached else {rank for rank in wanted if rank not in reached}
