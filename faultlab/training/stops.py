"""What is special about a job that `stop_after` has stopped: which saves count, and what can be compared.

A whole job ends with its last step and its last save, however it got there. A stopped job is cut at a step
that faultlab has counted, so three things differ:

- Its saves need not be at the same steps as those of a fault-free run, as when it saves every ten minutes.
  They are compared only if they are.
- A job that has lost count of its steps would end too early or too late, and its end is not seen. That shows
  instead in its counters, and in when it saves and under which number.
- Its last save is not its final one. If that save fails and the job goes on, a later one may make up for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from faultlab.grouping import by_key
from faultlab.history.model import Call
from faultlab.protocol.points import path_of
from faultlab.protocol.variables import GROUPS, Variable
from faultlab.training.changes import Change, changes_in
from faultlab.training.differences import Difference, Part
from faultlab.training.files import File
from faultlab.training.model import Training
from faultlab.training.restarts import Restart
from faultlab.training.saves import Save, pattern_of
from faultlab.wording import counted

_COUNTER_KINDS = ("number", "running", "position")


def save_turns(training: Training, *, any_kind: bool = False) -> list[int]:
    """Return the turns after which the job has saved, without those that it went back behind.

    In a job with an optimizer, a save must hold the weights, unless `any_kind` is set. In any other job, only
    a line that saves repeatedly counts, since the collectives so far may all be part of its set-up.
    """
    saves = [save for save in training.saves if training.turn_of(save.files[0]) and _is_kept(training, save)]
    if not training.rule.has_optimizer:
        lines = Counter(line for save in saves for line in _lines_of(save))
        saves = [save for save in saves if any(lines[line] > 1 for line in _lines_of(save))]
    elif not any_kind:
        saves = [save for save in saves if any(_may_hold_weights(training, file) for file in save.files)]
    if any(file.is_from_background for save in saves for file in save.files):
        # Each rank writes its part at another turn, so a save begins where one series of files goes on.
        files = (file for save in saves for file in save.files if file.is_serialized)
        series = by_key(files, lambda file: (file.writer.rank, str(file.write.site), pattern_of(file.path)))
        longest = max(series.values(), key=lambda alike: len(set(map(training.turn_of, alike))), default=[])
        return sorted(set(map(training.turn_of, longest)))
    return sorted({training.turn_of(save.files[0]) for save in saves})


def _is_kept(training: Training, save: Save) -> bool:
    first = save.files[0]
    since = (a for a in training.attempts[1:] if any(a.taken.values()))
    later = (a for a in since if (a.launch.number, a.started_s) > first.changes[0].when)
    return all(training.turn_of(first) <= attempt.resumed_from for attempt in later)


def _lines_of(save: Save) -> set[tuple[str, str]]:
    return {(str(file.write.site), str(file.write.library)) for file in save.files}


def _may_hold_weights(training: Training, file: File) -> bool:
    return training.holds_weights(file) or (file.content is not None and file.content.format == "shard")


def saves_line_up(training: Training, usual: Training) -> bool:
    """Return whether the job has had the occasion to make the last save of the fault-free run."""
    if not (training.attempts and usual.saves):
        return True
    if any(file.is_from_background for file in usual.saved_files):
        return True  # These are paired by their paths and contents.
    resumed_from = training.attempts[-1].resumed_from
    ours, theirs = ({run.turn_of(save.files[0]) for save in run.saves} for run in (training, usual))
    if max(ours, default=0) > max(theirs):
        return False
    has_kept_time = {resumed_from, *(turn for turn in ours if turn > resumed_from)} <= {0, *theirs}
    return max(theirs) in ours or (has_kept_time and _is_regular(sorted(theirs)))


def save_at_other_steps(runs: Sequence[Training]) -> bool:
    """Return whether fault-free runs differ in the steps after which they save, as if they go by a clock."""
    if any(file.is_from_background for run in runs for file in run.saved_files):
        return len({len(save_turns(run, any_kind=True)) for run in runs}) > 1
    return len({frozenset(run.turn_of(save.files[0]) for save in run.saves) for run in runs}) > 1


def _is_regular(turns: Sequence[int]) -> bool:
    return len({b - a for a, b in pairwise(turn for turn in turns if turn)}) <= 1


def failed_save(training: Training) -> Call | None:
    """Return a change to a file that a fault made fail, if the rank then trained on until it was stopped."""
    calls = (firing.call for firing in training.launches[-1].firings if firing.call)
    changes = (call for call in calls if path_of(call.op) and not call.op.startswith("read:"))
    return next((call for call in changes if call.failure and call.process.was_cut_off), None)


def ended_early(training: Training, usual: Training, least_turns: int) -> list[Difference]:
    """Return a difference for each rank, if the job ended by itself where a fault-free run goes on."""
    least_turns = max(least_turns, usual.turns + 1)
    if training.turns >= least_turns:
        return []
    name = usual.final_state.turn_name
    did = (
        f"completed {name} {counted(training.turns, 'time')}"
        if name
        else f"did {counted(training.turns, 'step')}"
    )
    return [
        Difference(Part("steps", key), f"rank {key[1]} {did}, and not {least_turns:,} or more")
        for key, turns in usual.final_state.turns.items()
        if turns == usual.turns
    ]


def lost_count(restart: Restart, in_files: Sequence[Difference]) -> Difference | None:
    """Return the evidence that a resumed job has lost count of its steps, if there is any.

    A counter that differs after the restart is not enough, as it may count the steps of this launch alone.
    `in_files` are the differences in the files at the stop.
    """
    key = min(restart.attempt.processes)
    moved = _moved_save(restart)
    if not restart.training.rule.has_optimizer:
        return Difference(Part("steps", key), moved) if moved else None
    usual = restart.fault_free[0].attempts[0].variables(key)
    counters = {name for name in restart.found(key) if _is_counter(name, usual.values(name))}
    off = [change for change in changes_in(restart) if change.rank == key and change.name in counters]
    off = [change for change in off if change.expected.kind != "position" and _offset(change)]
    are_all_off = len(off) == len(counters)
    saved_offsets = set(map(_saved_offset, in_files))
    for change in off:
        is_of_loop = are_all_off or change.expected.kind == "number"
        is_saved_wrongly = is_of_loop and _offset(change) in saved_offsets
        if moved or is_saved_wrongly or (are_all_off and _has_no_count_to_load(restart)):
            return Difference(Part("steps", key), change.evidence)
    return None


def _is_counter(name: str, values: Sequence[Variable]) -> bool:
    """Return whether a variable is a whole number that goes up by one at a time, and never down."""
    if name.startswith(GROUPS) or not all(
        v.kind in _COUNTER_KINDS and _whole(v.text) is not None for v in values
    ):
        return False
    return {int(b.text) - int(a.text) for a, b in pairwise(values)} - {0} == {1}


def _whole(text: str) -> int | None:
    return int(text) if text.removeprefix("-").isdecimal() else None


def _gap(found: str, expected: str) -> int:
    ours, theirs = _whole(found), _whole(expected)
    return 0 if ours is None or theirs is None else ours - theirs


def _offset(change: Change) -> int:
    return _gap(change.found.text, change.expected.text)


def _saved_offset(difference: Difference) -> int:
    files = (difference.file, difference.part.file)
    return _gap(*(f.content.numbers.get(difference.part.name, "") if f and f.content else "" for f in files))


def _moved_save(restart: Restart) -> str | None:
    """Describe a save that comes at another step or under another number, if the job saves regularly."""
    resumed_from, writers = restart.attempt.resumed_from, set(restart.attempt.processes.values())

    def saved(run: Training) -> set[tuple[int, str]]:
        files = (f for save in run.saves for f in save.files if f.is_serialized and restart.reads_back(f))
        own = (f for f in files if run is not restart.training or f.writer in writers)
        # The turn in which a background thread writes a file varies.
        return {(0 if f.is_from_background else run.turn_of(f), f.write.op.partition(":")[2]) for f in own}

    usual, *others = map(saved, restart.fault_free)
    ours, turns = saved(restart.training), sorted({turn for turn, _ in usual if turn})
    if any(other != usual for other in others):  # The paths hold a time or a random number.
        usual, ours, *others = ({(turn, "") for turn, _ in each} for each in (usual, ours, *others))
    if not (_is_regular(turns) and all(other == usual for other in others) and resumed_from in turns):
        return None
    wanted = {(turn, path) for turn, path in usual if turn > resumed_from}
    ours = {(turn, path) for turn, path in ours if turn > resumed_from}
    extra = min(ours - wanted, default=None)
    missed = min(wanted - ours, default=None)
    if extra and missed and extra[0] == missed[0]:
        return f"the job saved {extra[1]} after step {extra[0]}, and not {missed[1]}"
    if extra and missed:
        return f"the job saved after step {extra[0]}, and not after step {missed[0]}"
    return f"the job did not save after step {missed[0]}" if missed and not ours else None


def _has_no_count_to_load(restart: Restart) -> bool:
    """Return whether all that the job loaded is tensors at a fixed path, with no number that ever changes."""
    written = by_key(restart.fault_free[0].saved_files, lambda file: file.path)

    def is_without_count(file: File) -> bool:
        numbers = [other.content.numbers for other in written[file.path] if other.content]
        wholes = [{name: text for name, text in each.items() if _whole(text) is not None} for each in numbers]
        return file.is_serialized and len(wholes) > 1 and all(each == wholes[0] for each in wholes)

    return bool(restart.loaded) and all(map(is_without_count, restart.loaded))
