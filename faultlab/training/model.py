"""Joins the launches and restarts of a run into one training job.

The ranks that start together make an `Attempt`. For each attempt after the first, `Training` works out the
turn from which it resumed. The earlier steps up to that turn are inherited, and those after it are lost.
A rank's inherited steps and the steps that it then took make up its progress. For example, a job saves after
step 2, is killed after step 3, and is launched again:

    attempt 1   takes steps 1, 2, 3
    attempt 2   resumes from turn 2, inherits steps 1 and 2, loses step 3, and takes steps 3 and 4
    progress    steps 1 and 2 of the first attempt, and steps 3 and 4 of the second

The progress and the last save give the `FinalState`, which should equal that of an uninterrupted run.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import inf
from operator import attrgetter

from faultlab.history.model import Launch, Process, Weights
from faultlab.protocol.events import UNREADABLE_DIGEST
from faultlab.training.files import File, Folder, Read, ended_quietly
from faultlab.training.saves import Save, group_into_saves, is_log
from faultlab.training.steps import UNSEEN, Step, StepRule, count_turns, count_warm_up_steps, first_turns
from faultlab.training.variables import Variables

# A launcher and a rank. The launcher is 0 unless several launchers have ranks of the same number.
RankKey = tuple[int, int]


@dataclass(eq=False)
class Attempt:
    """The ranks that were started together, by a launch or by a launcher's restart."""

    launch: Launch
    processes: dict[RankKey, Process]
    taken: dict[RankKey, list[Step]]  # the steps that each rank took in this attempt
    resumed_from: int = 0  # in turns
    inherited: dict[RankKey, list[Step]] = field(default_factory=dict)  # the earlier steps that it kept
    abandoned: dict[RankKey, list[Step]] = field(default_factory=dict)  # those that it had to take again
    _variables: dict[RankKey, Variables] = field(default_factory=dict)

    def variables(self, key: RankKey) -> Variables:
        if key not in self._variables:
            snapshots = self.processes[key].state.snapshots if key in self.processes else []
            self._variables[key] = Variables(snapshots, self.taken.get(key, []))
        return self._variables[key]

    @property
    def name(self) -> str:
        is_restart = any(process.attempt > 1 for process in self.processes.values())
        return "the restart" if is_restart else "the relaunch"

    @property
    def started_s(self) -> float:
        return min(process.started for process in self.processes.values())

    @property
    def steps_inherited(self) -> int:
        return max(map(len, self.inherited.values()))


@dataclass(frozen=True)
class FinalState:
    """What a job has achieved when it ends."""

    turns: dict[RankKey, int]
    turn_name: str  # empty if every step is a turn
    weights: dict[RankKey, dict[str, str]]  # the digest of each parameter, by name
    checkpoint: list[File]  # the files of the last checkpoint
    files: dict[File, int]  # all files that are left, each with the turn in which it was written

    @property
    def other_results(self) -> list[File]:
        """Return the files beside the last checkpoint that can be compared, such as the best model."""
        return [
            file for file in self.files if file not in self.checkpoint and file.content and not is_log(file)
        ]


def has_succeeded(launch: Launch) -> bool:
    """Return whether all commands exited 0 or, in a launch with no command, all ranks did.

    A launch that faultlab has stopped because of `stop_after` has succeeded if none of them had failed.
    """
    if launch.stopped:
        processes = (*launch.commands, *launch.last_attempts)
        return launch.finished and all(p.was_cut_off or ended_quietly(p) for p in processes)
    ends = [process.exit for process in launch.commands or launch.last_attempts]
    return launch.finished and bool(ends) and all(end and end.code == 0 and not end.ended_as for end in ends)


def latest_weights(ranks: Iterable[Process]) -> list[Weights]:
    """Return the last weights that were recorded for each optimizer of each rank."""
    return list({weights.parameters: weights for rank in ranks for weights in rank.state.weights}.values())


class Training:
    """A training job over all of the given launches and their restarts.

    Pass an `uninterrupted` run of the same program if there is one. It defines what a step is, and its
    length helps to tell where an attempt resumed. The last launch counts only up to the time `until_s`.
    """

    def __init__(
        self, launches: Sequence[Launch], uninterrupted: Training | None = None, until_s: float = inf
    ) -> None:
        self.launches, self.uninterrupted, self._until_s = launches, uninterrupted, until_s
        self.rule: StepRule = uninterrupted.rule if uninterrupted else StepRule(launches)
        self.folder = Folder(launches, until_s)
        self.attempts: list[Attempt] = []
        self.progress: dict[RankKey, list[Step]] = {}  # the steps that led to each rank's final state
        self._turns_before: dict[Process, list[int]] = {}  # the turns complete before each step of a rank
        self._attempt_of: dict[Process, tuple[Attempt, RankKey]] = {}
        for launch in launches:
            for attempt in self._attempts_in(launch):
                self._add(attempt)

    @property
    def succeeded(self) -> bool:
        return has_succeeded(self.launches[-1])

    @property
    def is_stopped(self) -> bool:
        """Return whether `stop_after` kept the job from its end."""
        return bool(self.launches and self.launches[-1].stopped)

    @property
    def steps(self) -> int:
        return max(map(len, self.progress.values()), default=0)

    @property
    def turns(self) -> int:
        return max(map(count_turns, self.progress.values()), default=0)

    @property
    def steps_lost(self) -> int:
        """Return how many steps were taken again. A step counts only if every rank had completed it."""
        return sum(min(map(len, attempt.abandoned.values())) for attempt in self.attempts[1:])

    @property
    def has_loop(self) -> bool:
        """Return whether the program has a training loop, so that its steps measure its progress."""
        return self.rule.has_optimizer or (self.uninterrupted or self).turns > 1

    @property
    def reads(self) -> list[Read]:
        """Return the reads of the last attempt."""
        return self._reads_of(self.attempts[-1]) if self.attempts else []

    @property
    def loads(self) -> bool:
        """Return whether the last attempt read a checkpoint that an earlier one had written.

        What is written before the first turn, and holds no weights, is data, such as an index of the samples.
        """
        saved, loaded = self.saved_files, self.loaded_by(self.attempts[-1]) if self.attempts else []
        loaded = [
            file for file in loaded if self.turn_of(file) or self.holds_weights(file) or not self.has_loop
        ]
        return any(file in saved or file.is_torn or file.mode == "link" for file in loaded)

    @cached_property
    def saves(self) -> list[Save]:
        groups = group_into_saves(self.folder.written, self.turn_of)
        return [Save(self._position_of(files[0])[0], files) for files in groups]

    @property
    def saved_files(self) -> set[File]:
        return {file for save in self.saves for file in save.files}

    @cached_property
    def final_state(self) -> FinalState:
        left = {file: self.turn_of(file) for file in self.folder.present.values()}
        saves = [save for save in self.saves if any(file in left for file in save.files)]
        last = saves[-1:]
        # The last save may be a result, such as predictions. The last one with weights then counts too.
        model = next((save for save in reversed(saves) if any(map(self.holds_weights, save.files))), None)
        if model and model not in last:
            last.insert(0, model)
        return FinalState(
            turns={key: count_turns(steps) for key, steps in self.progress.items()},
            turn_name="" if self.steps == self.turns else self.rule.turn_name,
            weights={key: _final_digests(steps) for key, steps in self.progress.items()},
            checkpoint=[file for save in last for file in save.files if file in left],
            files=left,
        )

    def state_after(self, turns: int) -> FinalState:
        """Return the weights that the job had after so many turns, with none of its files."""
        progress = {key: first_turns(steps, turns) for key, steps in self.progress.items()}
        return FinalState({}, "", {key: _final_digests(steps) for key, steps in progress.items()}, [], {})

    def loaded_by(self, attempt: Attempt) -> list[File]:
        """Return the files of earlier attempts that an attempt read."""
        earlier = self.attempts[: self.attempts.index(attempt)]
        writers = {process for other in earlier for process in other.processes.values()}
        files = dict.fromkeys(read.file for read in self._reads_of(attempt) if read.file)
        return [file for file in files if file.writer in writers or file.launch is not attempt.launch]

    def turn_of(self, file: File) -> int:
        """Return how many turns were complete when a file was written."""
        return self._position_of(file)[1]

    def saved_at(self, turn: int) -> list[File]:
        return [file for save in self.saves if self.turn_of(save.files[0]) == turn for file in save.files]

    def holds_weights(self, file: File) -> bool:
        """Return whether a file holds parameters that an optimizer updates."""
        return file.content is not None and any(
            weights.are_in(file.content) for weights in self._latest_weights
        )

    @cached_property
    def _latest_weights(self) -> list[Weights]:
        return latest_weights(rank for launch in self.launches for rank in launch.ranks)

    def _reads_of(self, attempt: Attempt) -> list[Read]:
        """Return an attempt's reads, and its launcher's, because the launcher may pick the checkpoint."""
        return [
            read
            for read in self.folder.reads
            if read.launch is attempt.launch
            if read.call.process not in self._attempt_of or self._attempt_of[read.call.process][0] is attempt
        ]

    def _position_of(self, file: File) -> tuple[int, int]:
        """Return how many steps, and how many turns, were complete when a file was written."""
        rank = file.writer
        if rank not in self._turns_before:  # The writer takes no steps, so the newest rank stands in for it.
            ranks = [p for p in file.launch.ranks if p.started <= file.write.t and p in self._turns_before]
            if not ranks:
                return 0, 0
            rank = ranks[-1]
        attempt, key = self._attempt_of[rank]
        count = bisect_right(attempt.taken[key], file.write.t, key=attrgetter("t"))
        return len(attempt.inherited[key]) + count, self._turns_before[rank][count]

    def _attempts_in(self, launch: Launch) -> Iterator[Attempt]:
        shares_numbers = len({process.rank for process in launch.last_attempts}) < len(launch.last_attempts)
        for number in sorted({process.attempt for process in launch.ranks}):
            processes = {
                ((p.launcher or 0) if shares_numbers else 0, p.rank or 0): p
                for p in launch.ranks
                if p.attempt == number
            }
            until_s = self._until_s if launch is self.launches[-1] else inf
            taken = {
                key: [s for s in self.rule.steps_of(p) if s.t <= until_s] for key, p in processes.items()
            }
            yield Attempt(launch, processes, taken)

    def _add(self, attempt: Attempt) -> None:
        """Continue each rank's progress with the next attempt."""
        self.attempts.append(attempt)
        self._attempt_of |= {process: (attempt, key) for key, process in attempt.processes.items()}
        if len(self.attempts) > 1:
            loaded_turn = max(map(self.turn_of, self.loaded_by(attempt)), default=0)
            if loaded_turn:
                self._drop_warm_up_steps(attempt, loaded_turn)
            attempt.resumed_from = self._find_resume_turn(attempt, loaded_turn)
        for key, process in attempt.processes.items():
            earlier, taken = self.progress.get(key, []), attempt.taken[key]
            kept = first_turns(earlier, attempt.resumed_from)
            attempt.abandoned[key] = earlier[len(kept) :]
            attempt.inherited[key] = kept + [UNSEEN] * (attempt.resumed_from - count_turns(kept))
            if kept:  # The collectives before the loop are among the kept steps already.
                del taken[: len(first_turns(taken, 0))]
            self.progress[key] = attempt.inherited[key] + taken
            self._turns_before[process] = list(
                accumulate((s.is_turn for s in taken), initial=attempt.resumed_from)
            )

    @property
    def _whole_turns(self) -> int | None:
        """Return how many turns the whole job has, if that is known."""
        return self.uninterrupted.turns if self.uninterrupted and not self.uninterrupted.is_stopped else None

    def _drop_warm_up_steps(self, attempt: Attempt, loaded_turn: int) -> None:
        had_finished = loaded_turn == self._whole_turns
        for key, taken in attempt.taken.items():
            del taken[: count_warm_up_steps(taken, self.progress.get(key, []), had_finished=had_finished)]

    def _find_resume_turn(self, attempt: Attempt, loaded_turn: int) -> int:
        """Return the turn after which an attempt resumed.

        The best evidence is the weights that the attempt began with. Without those, count back from the end
        of an attempt that finished, but go no later than `loaded_turn`, in which the checkpoint that it read
        was written. That turn is only a bound, as a save in the background is written later than it is taken.
        """
        turns_taken = max(map(count_turns, attempt.taken.values()))
        if self._whole_turns is not None and all(map(ended_quietly, attempt.processes.values())):
            counted_back = self._whole_turns - turns_taken
            if loaded_turn and counted_back == loaded_turn:
                return loaded_turn
            # With no seed, a job that starts over has other weights, and may stop early at another step.
            is_new = self.rule.has_optimizer and not (loaded_turn or self._has_saved_before(attempt))
            estimate = 0 if is_new else max(0, min(counted_back, loaded_turn or self.turns))
        else:
            estimate = loaded_turn if turns_taken else self.turns
        return min(
            self._turns_with_same_weights(attempt), key=lambda turn: abs(turn - estimate), default=estimate
        )

    def _has_saved_before(self, attempt: Attempt) -> bool:
        writers = attempt.processes.values()
        return any(file.is_serialized and file.writer not in writers for file in self.folder.written)

    def _turns_with_same_weights(self, attempt: Attempt) -> Iterator[int]:
        """Yield the earlier turns after which a rank had the weights that it began this attempt with."""
        for key, taken in attempt.taken.items():
            if not (taken and taken[0].samples):
                continue
            earlier, began_with = self.progress.get(key, []), taken[0].samples["weights"][0]
            optimizers = len({step.weights.parameters.names for step in earlier if step.weights})
            for index, step in enumerate(earlier):
                if step.samples and step.samples["weights"][0] == began_with:
                    yield index
                if step.samples and step.samples["weights"][1] == began_with:
                    # If several optimizers alternate, the others step before this one does again.
                    yield min(index + optimizers, len(earlier))


def _final_digests(steps: list[Step]) -> dict[str, str]:
    """Return the last digest of each parameter, or nothing if the rank did not take its last step itself."""
    if not steps or steps[-1].weights is None:
        return {}
    newest = {step.weights.parameters: index for index, step in enumerate(steps) if step.weights}
    records = (steps[index].weights for index in sorted(newest.values()))
    latest = {name: digest for weights in records if weights for name, digest in weights.by_name.items()}
    return {name: digest for name, digest in latest.items() if digest != UNREADABLE_DIGEST}
