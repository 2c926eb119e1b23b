"""What the fault-free runs show of a job: where faults can be injected, and its saves, timeouts and handlers.

Questions plan their experiments from a `Profile`. They choose among its `Place`s, each of which is a line of
the program, and make an experiment of one `Visit` there.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from faultlab.audit import source
from faultlab.findings import Untested
from faultlab.grouping import by_key, grouped
from faultlab.history.model import Call, Launch, Process
from faultlab.history.origins import Origins
from faultlab.protocol.events import Site
from faultlab.protocol.nodes import Storage
from faultlab.protocol.points import OPERATIONS, path_of
from faultlab.runner.result import Run
from faultlab.scenario import Fault
from faultlab.search.arrivals import Arrival, RankKey, Scope, arrivals_of, is_own
from faultlab.search.experiments import ExpectKeys, Experiment, Priority, Target
from faultlab.training.files import Folder
from faultlab.training.model import Training
from faultlab.training.reference import Reference, reference_of
from faultlab.training.saves import pattern_of
from faultlab.wording import call_name, listed

FAULT_FREE = Experiment(expect={"replicas_agree": True}, priority=Priority.KNOWN)

_POINTS = ("collective", "step", "batch", "new_group", "reconfigure", "store.set", "store.add", "file")
_MOST_NAMED = 3


@dataclass(frozen=True)
class Visit:
    """One arrival of one rank at a point, with the call that was recorded there."""

    arrival: Arrival
    call: Call

    @property
    def is_file(self) -> bool:
        return path_of(self.call.op) is not None

    @property
    def is_operation(self) -> bool:
        return self.call.op in OPERATIONS

    @property
    def half_written(self) -> int | None:
        """Half the size of the file that this visit writes, unless it writes nothing."""
        size = self.call.closed.size if self.call.closed else None
        return size // 2 if size else None

    def fault(self, **keys: Any) -> Fault:
        """Return a fault that fires at this visit. `keys` are its other keys, such as `do`."""
        arrival, rank_key = self.arrival, self.arrival.rank_key
        where: dict[str, Any] = {"rank": rank_key.rank, "launcher": rank_key.launcher, "at": arrival.at}
        where["nth"] = arrival.nth if arrival.nth > 1 else None
        return Fault(**where | keys)

    def target(self, fault: Fault) -> Target:
        """Return the place of a fault at this visit on the audit's map."""
        moment = f"{fault.bytes:,} bytes into" if fault.bytes is not None else fault.when
        name = self.call.op if self.is_file and self.call.nth == 1 else call_name(self.call)
        position = self.call.t, 2 if fault.when == "after" else int(fault.bytes is not None)
        rank = "all" if fault.rank == "all" else str(self.arrival.rank_key)
        return Target(f"{moment} {name}", self.arrival.site, rank, position)

    def experiment(
        self, priority: Priority, expect: ExpectKeys, *, may_not_fire: bool = False, **keys: Any
    ) -> Experiment:
        """Return an experiment with one fault at this visit. `keys` are the fault's other keys."""
        fault = self.fault(**keys)
        may_not_fire |= self.call.op.startswith("mkdir:")  # Only the first rank makes a shared folder.
        return Experiment.of(
            fault, expect=expect, priority=priority, target=self.target(fault), may_not_fire=may_not_fire
        )


@dataclass(frozen=True)
class Place:
    """A point with one call stack, and the visits of the highest and of the lowest rank that get there."""

    highest: list[Visit]
    lowest: list[Visit]  # This is empty if only one rank gets there.

    @property
    def ranks(self) -> list[list[Visit]]:
        return [visits for visits in (self.highest, self.lowest) if visits]


def middle(visits: list[Visit]) -> Visit:
    return visits[len(visits) // 2]


def late(visits: list[Visit]) -> Visit:
    """Choose a visit with as many saves as possible before it, and with some work left after it."""
    return visits[-2] if len(visits) > 2 else visits[-1]


@dataclass(eq=False)
class Profile:
    runs: dict[Experiment, Run]  # These are the runs that profiling has made.
    resume_args: tuple[str, ...]
    resumes: bool = False  # A relaunch reads what an earlier launch saved, or `resume_args` say that it will.
    why_no_resume: Untested | None = None  # This says what was tried if the job was not seen to resume.
    after_end: Experiment | None = None  # This launches the job again after it has finished.
    after_kill: Experiment | None = None  # This launches the job again after a kill at a late step.
    # If the job saves when all ranks get SIGTERM, these are the statuses with which the ranks then exit.
    exits_after_saving: list[int | str] = field(default_factory=list)
    intermittent: Run | None = None  # This fault-free run failed, although others did not.
    starts_with: dict[int, bool] = field(default_factory=dict)  # whether it runs anew with so many ranks
    storage: Storage | None = None  # what the job's nodes really have, if the user has said so

    @property
    def run(self) -> Run:
        """The fault-free run, in which every file operation was recorded."""
        return self.runs[FAULT_FREE]

    @property
    def again(self) -> Run | None:
        """The run of `after_end`."""
        return self.runs.get(self.after_end) if self.after_end else None

    @property
    def killed(self) -> Run | None:
        """The run of `after_kill`."""
        return self.runs.get(self.after_kill) if self.after_kill else None

    @property
    def killed_step(self) -> Visit | None:
        """The step at which `after_kill` has killed the job."""
        if not (self.main_loop and self.after_kill in self.runs):
            return None
        steps = self.main_loop.highest
        return next((step for step in steps if (step.fault(do="kill"),) == self.after_kill.faults), None)

    @property
    def launch(self) -> Launch:
        return self.run.history.launches[0]

    @cached_property
    def training(self) -> Training:
        return Training([self.launch])

    @cached_property
    def visits(self) -> list[Visit]:
        return [visit for visit in self._visits_at(_POINTS) if not visit.call.parent]

    @cached_property
    def reads_of_own_files(self) -> list[Visit]:
        calls = {read.call for read in self.training.folder.reads if read.file}
        return [visit for visit in self._visits_at(("read:*",)) if visit.call in calls] if calls else []

    @cached_property
    def inits(self) -> list[Visit]:
        return self._visits_at(("init",))

    @cached_property
    def signals_to_peers(self) -> set[Visit]:
        """The visits that a peer may poll for: the first change to a file or the store after a collective."""
        firsts, is_first = set[Visit](), dict[RankKey, bool]()
        for visit in self.visits:
            key, path = visit.arrival.rank_key, path_of(visit.call.op)
            if visit.is_operation:
                is_first[key] = True
            elif (path and visit.call.detail.get("mode") != "append") or visit.call.op.startswith("store."):
                if is_first.get(key, True):
                    firsts.add(visit)
                is_first[key] = False
        return firsts

    @cached_property
    def operations(self) -> dict[Process, list[Call]]:
        """The collectives, sends and receives of each rank, in order."""
        return {
            rank: [call for call in rank.calls if call.op in OPERATIONS and not call.parent]
            for rank in self.launch.processes
        }

    def gap_of(self, call: Call) -> int:
        """Count the operations that the rank has begun, up to and including this call."""
        return bisect.bisect_right(self.operations[call.process], call.t, key=lambda each: each.t)

    def turn_of(self, call: Call) -> int:
        """Count the steps of the main loop that the rank has begun, up to and including this call."""
        return bisect.bisect_right(self._turn_times.get(call.process, ()), call.t)

    @cached_property
    def _turn_times(self) -> dict[Process, list[float]]:
        """When each rank began each step. A rank that takes none goes by those of the highest that does."""
        steps = self.main_loop.highest if self.main_loop else []
        turns = [
            visit.call for visit in self.visits if steps and visit.arrival.place == steps[0].arrival.place
        ]
        own = by_key(turns, lambda call: call.process)
        usual = [visit.call for visit in steps]
        return {rank: [call.t for call in own[rank] or usual] for rank in self.launch.processes}

    def _visits_at(self, points: tuple[str, ...]) -> list[Visit]:
        calls = {(call.process.rank, call.t): call for call in self.launch.calls}
        arrivals = arrivals_of(self.run, Scope((), points))
        visits = [Visit(arrival, calls[arrival.rank_key.rank, arrival.t]) for arrival in arrivals]
        return [visit for visit in visits if visit.arrival.rank_key.attempt == 1 and not visit.call.failure]

    def places(self, wanted: Callable[[Visit], object], more: Sequence[Visit] = ()) -> list[Place]:
        """Group the wanted visits, and `more`, by place. Places in loops come before those in the set-up."""
        places = []
        for visits in grouped([*filter(wanted, self.visits), *more], lambda visit: visit.arrival.place):
            ranks = sorted(
                grouped(visits, lambda v: v.arrival.rank_key), key=lambda of_rank: of_rank[0].arrival.rank_key
            )
            places.append(Place(ranks[-1], ranks[0] if len(ranks) > 1 else []))
        return sorted(places, key=lambda place: -len(place.highest))

    @cached_property
    def main_loop(self) -> Place | None:
        """The optimizer's step, or else the operation that is reached most often."""
        places = self.places(lambda visit: visit.call.op == "step") or self.places(lambda v: v.is_operation)
        return max(places, key=lambda place: len(place.highest), default=None)

    @cached_property
    def checkpoint_writes(self) -> set[Call]:
        return {file.write for save in self.training.saves for file in save.files}

    @cached_property
    def saved_outside(self) -> list[str]:
        """The checkpoint files that are not in the run's own folder."""
        files = [file for save in self.training.saves for file in save.files]
        # The last write or rename says where a file has ended up.
        last = {
            file: [change.call for change in file.changes if change.kind != "remove"][-1] for file in files
        }
        moved_in = {path_of(file.write.op) for file in files if is_own(self.run, last[file])}
        return [file.path for file in files if not (is_own(self.run, last[file]) or file.path in moved_in)]

    @property
    def reference(self) -> Reference | None:
        """The final state of the fault-free runs, if they ended well."""
        compared = next((run for run in list(self.runs.values()) if run.history.baselines), None)
        reference = reference_of(compared.history) if compared else None
        return reference if isinstance(reference, Reference) else None

    @property
    def left_out(self) -> str:
        """The parts of the final state that differ between fault-free runs, in words."""
        return listed(self.reference.left_out[:_MOST_NAMED]) if self.reference else ""

    @cached_property
    def save_interval(self) -> int:
        """The most steps between two saves, or before the first, or after the last."""
        steps = [0, *(save.step for save in self.training.saves), self.training.steps]
        return max(1, *(later - earlier for earlier, later in pairwise(steps)))

    @cached_property
    def logs(self) -> set[str]:
        """The patterns of the files that the job writes apart from its saves, and was never seen to read."""
        saved = {file for save in self.training.saves for file in save.files}
        others = (file for file in self.training.folder.written if file not in saved)
        runs = list(self.runs.values())  # Another thread may add one.
        reads = (read for run in runs for read in Folder(run.history.launches).reads)
        used = [*(file.path for file in saved), *(read.path for read in reads)]
        return {pattern_of(file.path) for file in others} - set(map(pattern_of, used))

    def between_saves(self, visits: list[Visit]) -> Visit:
        """Choose an early visit, in a step at whose end the job would not save anyway."""
        periodic = {save.step for save in self.training.saves}
        steps = [visit.call.t for visit in self.main_loop.highest] if self.main_loop else []

        def is_clear(visit: Visit) -> bool:
            current = bisect.bisect_left(steps, visit.call.t) + 1
            return current not in periodic and current > 1

        return next(filter(is_clear, visits), middle(visits))

    @cached_property
    def init_timeout_s(self) -> float:
        """The longest timeout that any rank gave to `init_process_group`."""
        members = (member for group in self.launch.groups for member in group.members.values())
        return max((m.asked_s for m in members if m.call and m.call.op == "init"), default=math.inf)

    @property
    def handles_sigterm(self) -> bool:
        return any(process.ever_handles("SIGTERM") for process in self.launch.ranks)

    @property
    def to_ranks(self) -> dict[str, Any]:
        """The keys of a `preempt` that signals a rank itself. Only torchrun also signals its children."""
        scenario, ranks = self.run.scenario, self.launch.ranks
        is_torchrun = any(rank.is_elastic for rank in ranks) or not (
            scenario.command or scenario.scheduled_by
        )
        return ({} if is_torchrun else {"children": False}) | (
            {"target": "self"} if scenario.scheduled_by else {}
        )

    def why_no_relaunch(self) -> Untested | None:
        if self.resumes:
            return self.why_no_file_faults()
        never_loads = Untested("never-loads", "the job saves but never loads")
        return self.why_no_file_faults() or self.why_no_resume or never_loads

    def resuming(self) -> ExpectKeys:
        """Return the expectation that a relaunch finishes the job from its last whole save."""
        return {"resumes": {"args": self.resume_args or None}}

    def finishing(self) -> ExpectKeys:
        """Return the expectation that a success is a real one, and that the job resumes if it can."""
        return {"complete_on_success": True, **(self.resuming() if self.resumes else {})}

    def why_no_file_faults(self) -> Untested | None:
        if self.saved_outside:
            return Untested(
                "shared-folder",
                f"the job saves in a folder that all runs share ({self.saved_outside[0]}): give it a "
                "relative path, or one below '${workdir}'",
            )
        if self.training.saves:
            return None
        if unobserved := self.launch.unobserved_files:
            message = (
                f"faultlab cannot see the job write {unobserved[0]}: save from Python or with torch.save"
            )
            return Untested("not-observed", message)
        if site := self.unreached_save:
            message = f"the job did not get to its save at {site}: give it the options with which it saves"
            return Untested("unreached-save", message)
        return Untested("no-saves", "the job saves no checkpoint in these steps: lower its save interval")

    @cached_property
    def _sites(self) -> set[Site]:
        origins = Origins.read(self.run.dir)  # The run's private copy of the source is gone by now.
        sites = {site for call in self.launch.calls for site in (call.site, *call.callers) if site}
        return {Site(origins.original(file), line) for file, line in sites}

    @property
    def source_files(self) -> list[str]:
        """The files of the job from which the fault-free run made its calls."""
        return sorted({site.file for site in self._sites})

    @cached_property
    def unreached_save(self) -> Site | None:
        """A save in the job's own source that the fault-free run did not make."""
        for file in self.source_files:
            for lines in source.saves_in(file):
                if self._sites.isdisjoint(Site(file, line) for line in lines):
                    return Site(file, lines.start)
        return None
