"""The launches and restarts of a run, seen as one job that goes on from where it resumed."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, islice
from operator import attrgetter

from faultlab.history.model import Launch, Process, Weights
from faultlab.protocol.events import UNREADABLE_DIGEST
from faultlab.training.files import File, Folder, Read
from faultlab.training.saves import Save, saves_among
from faultlab.training.steps import UNSEEN, Step, StepRule, before_turn, turns, warm_up_steps

RankKey = tuple[int, int]  # the launcher, if several have ranks of the same number, and the rank


@dataclass(eq=False)
class Attempt:
    """The ranks that were started together: by a launch, or by a launcher's restart."""

    launch: Launch
    processes: dict[RankKey, Process]
    own: dict[RankKey, list[Step]]  # the steps that each took itself
    resumed_from: int = 0  # in turns
    inherited: dict[RankKey, list[Step]] = field(default_factory=dict)  # the steps that it did not repeat
    lost: dict[RankKey, int] = field(default_factory=dict)  # the steps that it had to do again

    @property
    def name(self) -> str:
        is_restart = any(process.attempt > 1 for process in self.processes.values())
        return "the restart" if is_restart else "the relaunch"


@dataclass(frozen=True)
class FinalState:
    turns: dict[RankKey, int]
    turn_name: str  # empty if every step is a turn
    weights: dict[RankKey, dict[str, str]]  # digests by name
    checkpoint: list[File]  # the last one
    files: dict[File, int]  # all that are left, each with the turn at which it was written


def has_succeeded(launch: Launch) -> bool:
    """Whether the commands, or else all ranks, exited 0."""
    ends = [process.exit for process in launch.commands or launch.last_attempts]
    return launch.finished and bool(ends) and all(end and end.code == 0 and not end.ended_as for end in ends)


class Training:
    """`reference` is an uninterrupted run of the same program."""

    def __init__(self, launches: Sequence[Launch], reference: Training | None = None) -> None:
        self.launches, self.reference = launches, reference
        self.rule: StepRule = reference.rule if reference else StepRule(launches)
        self.folder = Folder.after(launches)
        self.attempts: list[Attempt] = []
        self.progress: dict[RankKey, list[Step]] = {}  # the steps that led to each rank's final state
        self._turns: dict[Process, list[int]] = {}  # how many a rank had done before each of its own steps
        self._attempt_of: dict[Process, tuple[Attempt, RankKey]] = {}
        for attempt in [attempt for launch in launches for attempt in self._attempts_in(launch)]:
            self._go_on(attempt)

    @property
    def succeeded(self) -> bool:
        return has_succeeded(self.launches[-1])

    @property
    def steps(self) -> int:
        return max(map(len, self.progress.values()), default=0)

    @property
    def turns(self) -> int:
        return max(map(turns, self.progress.values()), default=0)

    @property
    def has_loop(self) -> bool:
        """Whether steps can tell how far it had come."""
        return self.rule.has_optimizer or (self.reference or self).turns > 1

    @property
    def reads(self) -> list[Read]:
        """Those of the last launch or restart."""
        return self.reads_of(self.attempts[-1]) if self.attempts else []

    @property
    def loads(self) -> bool:
        """Whether the last launch or restart read a checkpoint that an earlier one had written."""
        saved = {file for save in self.saves for file in save.files}
        loaded = self.loaded_by(self.attempts[-1]) if self.attempts else []
        return any(file in saved or file.is_torn or file.mode == "link" for file in loaded)

    @cached_property
    def saves(self) -> list[Save]:
        return saves_among(self.folder.written, self.turn_of, lambda file: self._position(file)[0])

    @cached_property
    def final_state(self) -> FinalState:
        left = {file: self.turn_of(file) for file in self.folder.present.values()}
        saves = [save for save in self.saves if any(file in left for file in save.files)]
        # What is written last may be a result, such as predictions, and not the model.
        with_weights = (save for save in reversed(saves) if any(map(self.holds_weights, save.files)))
        last = dict.fromkeys([*islice(with_weights, 1), *saves[-1:]])
        return FinalState(
            turns={key: turns(steps) for key, steps in self.progress.items()},
            turn_name="" if self.steps == self.turns else self.rule.turn_name,
            weights={key: _latest_digests(steps) for key, steps in self.progress.items()},
            checkpoint=[file for save in last for file in save.files if file in left],
            files=left,
        )

    def process_of(self, key: RankKey) -> Process | None:
        return next((one.processes[key] for one in reversed(self.attempts) if key in one.processes), None)

    def reads_of(self, attempt: Attempt) -> list[Read]:
        """A launcher's reads count too, as it may be the one that picks the checkpoint."""
        return [
            read
            for read in self.folder.reads
            if read.launch is attempt.launch
            if self._attempt_of.get(read.call.process, (attempt,))[0] is attempt
        ]

    def loaded_by(self, attempt: Attempt) -> list[File]:
        """The files of earlier attempts that it read."""
        earlier = self.attempts[: self.attempts.index(attempt)]
        writers = {process for one in earlier for process in one.processes.values()}
        files = (read.file for read in self.reads_of(attempt) if read.file)
        return [
            file
            for file in dict.fromkeys(files)
            if file.write.process in writers or file.changes[0].launch is not attempt.launch
        ]

    def turn_of(self, file: File) -> int:
        return self._position(file)[1]

    def saved_at(self, turn: int) -> list[File]:
        return [file for save in self.saves if self.turn_of(save.files[0]) == turn for file in save.files]

    def holds_weights(self, file: File) -> bool:
        """Whether it has parameters that an optimizer updates."""
        return file.content is not None and any(map(file.content.holds, self._last_weights))

    @cached_property
    def _last_weights(self) -> list[Weights]:
        """Of each optimizer of each rank."""
        ranks = (process for launch in self.launches for process in launch.ranks)
        return list({weights.parameters: weights for p in ranks for weights in p.state.weights}.values())

    def _position(self, file: File) -> tuple[int, int]:
        """The steps and turns that its writer had done. A process that takes none is placed by a rank's."""
        write, writer = file.write, file.write.process
        if writer not in self._turns:
            ranks = [p for p in file.changes[0].launch.ranks if p.started <= write.t and p in self._turns]
            if not ranks:
                return 0, 0
            writer = ranks[-1]
        attempt, key = self._attempt_of[writer]
        count = bisect_right(attempt.own[key], write.t, key=attrgetter("t"))
        return len(attempt.inherited[key]) + count, self._turns[writer][count]

    def _attempts_in(self, launch: Launch) -> Iterator[Attempt]:
        shares_numbers = max(Counter(p.rank for p in launch.last_attempts).values(), default=0) > 1
        for number in sorted({process.attempt for process in launch.ranks}):
            processes = {
                ((p.launcher or 0) if shares_numbers else 0, p.rank or 0): p
                for p in launch.ranks
                if p.attempt == number
            }
            yield Attempt(launch, processes, {key: self.rule.steps_of(p) for key, p in processes.items()})

    def _go_on(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self._attempt_of |= {process: (attempt, key) for key, process in attempt.processes.items()}
        if len(self.attempts) > 1:
            self._drop_warm_up(attempt)
            attempt.resumed_from = self._resumed_from(attempt)
        for key in attempt.processes:
            earlier = self.progress.get(key, [])
            kept = before_turn(earlier, attempt.resumed_from)
            attempt.lost[key] = len(earlier) - len(kept)
            attempt.inherited[key] = kept + [UNSEEN] * (attempt.resumed_from - turns(kept))
            if kept:  # the collectives before the loop have been counted once
                attempt.own[key] = attempt.own[key][len(before_turn(attempt.own[key], 0)) :]
            self.progress[key] = attempt.inherited[key] + attempt.own[key]
            counts = accumulate((step.is_turn for step in attempt.own[key]), initial=attempt.resumed_from)
            self._turns[attempt.processes[key]] = list(counts)

    def _drop_warm_up(self, attempt: Attempt) -> None:
        loaded = max(map(self.turn_of, self.loaded_by(attempt)), default=0)
        had_finished = self.reference is not None and loaded == self.reference.turns
        for key, own in attempt.own.items() if loaded else ():
            del own[: warm_up_steps(own, self.progress.get(key, []), had_finished=had_finished)]

    def _resumed_from(self, attempt: Attempt) -> int:
        """The turn after which an attempt went on.

        The weights that it began with tell this best. Failing those, it is where the remaining steps put it,
        but no later than the checkpoint that it read. That one can be newer than its content, if it was
        written in the background.
        """
        reached = self.turns
        loaded = max(map(self.turn_of, self.loaded_by(attempt)), default=0)
        done = max(map(turns, attempt.own.values()))
        ends = [process.exit for process in attempt.processes.values()]
        if self.reference and all(end and not (end.code or end.signal or end.ended_as) for end in ends):
            remaining = self.reference.turns - done
            estimate = max(0, min(remaining, loaded or reached))
            if loaded and remaining == loaded:
                return loaded
        else:
            estimate = loaded if done else reached
        return min(self._matching(attempt), key=lambda turn: abs(turn - estimate), default=estimate)

    def _matching(self, attempt: Attempt) -> Iterator[int]:
        for key, own in attempt.own.items():
            if own and (first := own[0].weights) and first.step:
                earlier, began_with = self.progress.get(key, []), first.step["weights"][0]
                for index, step in enumerate(earlier):
                    if step.weights and step.weights.step:
                        before, after = step.weights.step["weights"]
                        if before == began_with:
                            yield index
                        if after == began_with:
                            yield _next_of_same_optimizer(earlier, index)


def _next_of_same_optimizer(steps: list[Step], index: int) -> int:
    """Where several optimizers take turns, the others step before this one does again."""
    layouts = {step.weights.parameters.names for step in steps if step.weights}
    return min(index + len(layouts), max(index + 1, len(steps)))


def _latest_digests(steps: list[Step]) -> dict[str, str]:
    """Empty if the rank did not see its own last step."""
    if not steps or steps[-1].weights is None:
        return {}
    newest = {step.weights.parameters: index for index, step in enumerate(steps) if step.weights}
    records = (steps[index].weights for index in sorted(newest.values()))
    latest = {name: digest for weights in records if weights for name, digest in weights.by_name.items()}
    return {name: digest for name, digest in latest.items() if digest != UNREADABLE_DIGEST}
