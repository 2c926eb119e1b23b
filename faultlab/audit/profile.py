"""What the fault-free runs show of a job: its points, saves, timeouts and handlers."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from faultlab.audit.probes import Expectations, Probe, Stage
from faultlab.grouping import grouped
from faultlab.history.model import Call, Launch
from faultlab.protocol.points import OPERATIONS, path_of
from faultlab.runner.result import Run
from faultlab.scenario import Fault
from faultlab.search.arrivals import Arrival, RankKey, arrivals_of, is_own
from faultlab.search.scope import Scope
from faultlab.training.model import Training
from faultlab.training.reference import Reference, reference_of
from faultlab.training.saves import pattern_of
from faultlab.wording import call_name, listed

_POINTS = ("collective", "step", "batch", "new_group", "store.set", "store.add", "file")
_MOST_NAMED = 3


@dataclass(frozen=True)
class Visit:
    """One arrival of one rank at a point."""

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
        """Half the bytes of the file that it writes, if there are any."""
        size = self.call.closed.size if self.call.closed else None
        return size // 2 if size else None

    def probe(
        self, question: str, stage: Stage, expect: Expectations, *, optional: bool = False, **keys: Any
    ) -> Probe:
        """`keys` are those of the fault, apart from where it fires."""
        arrival, key = self.arrival, self.arrival.rank_key
        where: dict[str, Any] = {"rank": key.rank, "launcher": key.launcher, "at": arrival.at}
        where["nth"] = arrival.nth if arrival.nth > 1 else None
        fault = Fault(**where | keys)
        moment = f"{fault.bytes:,} bytes into" if fault.bytes is not None else fault.when
        name = self.call.op if self.is_file and self.call.nth == 1 else call_name(self.call)
        position = self.call.t, 2 if fault.when == "after" else fault.bytes is not None
        rank = "all" if fault.rank == "all" else str(key)
        return Probe(
            question, stage, (fault,), expect, f"{moment} {name}", arrival.site, rank, position, optional
        )


@dataclass(frozen=True)
class Place:
    """A point with one call stack, and its arrivals on the highest and the lowest rank that get there."""

    highest: list[Visit]
    lowest: list[Visit]  # empty if only one rank gets there

    @property
    def ranks(self) -> list[list[Visit]]:
        return [visits for visits in (self.highest, self.lowest) if visits]


def middle(visits: list[Visit]) -> Visit:
    return visits[len(visits) // 2]


def late(visits: list[Visit]) -> Visit:
    """With as many earlier saves as can be, and work still to do."""
    return visits[-2] if len(visits) > 2 else visits[-1]


@dataclass(eq=False)
class Profile:
    run: Run  # fault-free, with every file operation recorded
    resume_args: str | None
    resumes: bool = False  # a relaunch reads what an earlier launch saved, or `resume_args` says that it will
    again: Run | None = None  # the job, launched a second time after it had finished
    # The statuses of the ranks after SIGTERM to all of them, if the job then saved.
    exits_after_saving: list[int | str] = field(default_factory=list)
    first_resume: tuple[Probe, Run] | None = None  # a kill at a late step, and a relaunch
    failed: Run | None = None  # a fault-free run that failed, though later ones did not

    @property
    def launch(self) -> Launch:
        return self.run.history.launches[0]

    @cached_property
    def job(self) -> Training:
        return Training([self.launch])

    @cached_property
    def visits(self) -> list[Visit]:
        return [visit for visit in self._visits_at(_POINTS) if not visit.call.parent]

    @cached_property
    def reads_of_own_files(self) -> list[Visit]:
        calls = {read.call for read in self.job.folder.reads if read.file}
        return [visit for visit in self._visits_at(("read:*",)) if visit.call in calls] if calls else []

    @cached_property
    def inits(self) -> list[Visit]:
        return self._visits_at(("init",))

    @cached_property
    def signals_to_peers(self) -> set[Visit]:
        """What a peer may poll for: the first change to a file or the store after each collective."""
        firsts, is_first = set[Visit](), dict[RankKey, bool]()
        for visit in self.visits:
            key, path = visit.arrival.rank_key, path_of(visit.call.op)
            if visit.is_operation:
                is_first[key] = True
            elif (path and visit.call.detail.get("mode") != "append") or visit.call.op.startswith("store."):
                firsts.update([visit] if is_first.get(key, True) else ())
                is_first[key] = False
        return firsts

    def _visits_at(self, points: tuple[str, ...]) -> list[Visit]:
        calls = {(call.process.rank, call.t): call for call in self.launch.calls}
        arrivals = arrivals_of(self.run, Scope((), points))
        visits = [Visit(arrival, calls[arrival.rank_key.rank, arrival.t]) for arrival in arrivals]
        return [visit for visit in visits if visit.arrival.rank_key.attempt == 1 and not visit.call.failure]

    def places(self, wanted: Callable[[Visit], object], more: Sequence[Visit] = ()) -> list[Place]:
        places = []
        for visits in grouped([*filter(wanted, self.visits), *more], lambda visit: visit.arrival.place):
            ranks = sorted(
                grouped(visits, lambda v: v.arrival.rank_key), key=lambda own: own[0].arrival.rank_key
            )
            places.append(Place(ranks[-1], ranks[0] if len(ranks) > 1 else []))
        return sorted(places, key=lambda place: -len(place.highest))  # the loop before the set-up

    @cached_property
    def main_loop(self) -> Place | None:
        """The optimizer's step, or else the operation that is reached most often."""
        places = self.places(lambda visit: visit.call.op == "step") or self.places(lambda v: v.is_operation)
        return max(places, key=lambda place: len(place.highest), default=None)

    @cached_property
    def checkpoint_writes(self) -> set[Call]:
        return {file.write for save in self.job.saves for file in save.files}

    @cached_property
    def saved_outside(self) -> list[str]:
        """The checkpoint files that are not in the run's own folder."""
        files = [file for save in self.job.saves for file in save.files]
        # The last write or rename says where a file has ended up.
        last = {file: [one.call for one in file.changes if one.kind != "remove"][-1] for file in files}
        moved_in = {path_of(file.write.op) for file in files if is_own(self.run, last[file])}
        return [file.path for file in files if not (is_own(self.run, last[file]) or file.path in moved_in)]

    def runs_at_once(self, jobs: int) -> int:
        """Runs that share files would disturb each other."""
        return 1 if self.saved_outside else jobs

    @property
    def left_out(self) -> str:
        """What differs between fault-free runs, in words."""
        reference = reference_of(self.again.history) if self.again else None
        return "" if not isinstance(reference, Reference) else listed(reference.left_out[:_MOST_NAMED])

    def why_resume_is_unproved(self) -> str | None:
        """Where every relaunch ended well."""
        reference = reference_of(self.again.history) if self.again else None
        if not isinstance(reference, Reference) or reference.compares_training:
            return None
        return (
            f"each relaunch finished, but runs with no fault already differ in {self.left_out}: "
            "seed the job, and save with torch.save, pickle or safetensors"
        )

    @cached_property
    def save_interval(self) -> int:
        """The most steps between two saves, or before the first, or after the last."""
        steps = [0, *(save.step for save in self.job.saves), self.job.steps]
        return max(1, *(later - earlier for earlier, later in pairwise(steps)))

    @cached_property
    def logs(self) -> set[str]:
        """The patterns of the files that the job writes apart from its saves."""
        saved = {file for save in self.job.saves for file in save.files}
        others = (file for file in self.job.folder.written if file not in saved)
        return {pattern_of(file.path) for file in others} - {pattern_of(file.path) for file in saved}

    def between_saves(self, visits: list[Visit]) -> Visit:
        """With most of the work ahead, and in a step at whose end the job would not save anyway."""
        periodic = {save.step for save in self.job.saves}
        steps = [visit.call.t for visit in self.main_loop.highest] if self.main_loop else []

        def is_clear(visit: Visit) -> bool:
            current = bisect.bisect_left(steps, visit.call.t) + 1
            return current not in periodic and current > 1

        return next(filter(is_clear, visits), middle(visits))

    @cached_property
    def init_timeout_s(self) -> float:
        """The longest that any rank gave to `init_process_group`."""
        members = (member for group in self.launch.groups for member in group.members.values())
        return max((m.asked_s for m in members if m.call and m.call.op == "init"), default=math.inf)

    @property
    def handles_sigterm(self) -> bool:
        return any(process.ever_handles("SIGTERM") for process in self.launch.ranks)

    def resuming(self) -> Expectations:
        """A relaunch must finish the job, and repeat no more than two save intervals."""
        return {"resumes": {"args": self.resume_args, "max_lost": 2 * self.save_interval}}

    def why_no_file_faults(self) -> str | None:
        if self.saved_outside:
            return (
                f"the job saves in a folder that all runs share ({self.saved_outside[0]}): give it a "
                "relative path, or one below '${workdir}'"
            )
        if self.job.saves:
            return None
        if unobserved := self.launch.unobserved_files:
            return f"faultlab cannot see the job write {unobserved[0]}: save from Python or with torch.save"
        return "the job saves no checkpoint in these steps: lower its save interval"
