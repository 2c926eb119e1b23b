"""Reports `checkpoint-lost`: a job went back further than its last whole save, or could not start without it.

`training.lost_saves` finds the save and what became of it, and `save_flaws` names the line to change.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from faultlab.checks import final_state, save_flaws
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.file_blame import CHECKPOINT_LOST, FileBlame, harm_before, with_cause
from faultlab.findings import Finding
from faultlab.scenario import Resumes
from faultlab.training import commits, lost_saves
from faultlab.training.commits import BegunSave
from faultlab.training.files import title_of
from faultlab.training.lost_saves import Damage, LostSave
from faultlab.training.model import Attempt, Training
from faultlab.training.reference import Comparison
from faultlab.training.saves import pattern_of
from faultlab.wording import at, counted

IGNORED = "checkpoint ignored"
_LOOK_FOR_IT = (
    "Make the job look for its checkpoint where it saves it. If an argument makes it resume, add that to the "
    "relaunch: with --resume in an audit, or with `resumes: {args: ...}`."
)
_SORT_BY_NUMBER = "Choose the newest checkpoint by its number: as text, {older} sorts after {newer}."


def findings(facts: LaunchFacts, comparison: Comparison, resumes: Resumes) -> list[Finding]:
    """Return a finding for each way in which an attempt of a finished job lost a whole save."""
    training, found = comparison.training, dict[str, Finding]()
    for attempt in training.attempts[1:] if training.has_loop else ():
        repeats_steps = attempt is training.attempts[-1] and not comparison.is_short
        lost = lost_saves.passed_over(training, attempt, repeats_steps=repeats_steps)
        if lost and (lost.damage or not _is_told_which(training, attempt, resumes)):
            finding = _finding(facts, training, lost)
            found.setdefault(finding.signature, finding)
    return list(found.values())


def is_ignored_save(finding: Finding) -> bool:
    """Return whether a finding is about a save that was still there."""
    return finding.signature == f"resume|||{IGNORED}"


def blame_failure_to_start(facts: LaunchFacts) -> FileBlame | None:
    """Return who destroyed the last whole save, if the last attempt failed before its first step."""
    training = final_state.training_of(facts)
    if len(training.attempts) < 2:
        return None
    attempt = training.attempts[-1]
    has_stepped = any(step.is_turn for steps in attempt.taken.values() for step in steps)
    lost = None if has_stepped else lost_saves.destroyed(training, attempt)
    return _blame(facts, training, lost, lost.damage) if lost and lost.damage else None


def _is_told_which(training: Training, attempt: Attempt, resumes: Resumes) -> bool:
    """Return whether the relaunch was given the number of the checkpoint that it loaded."""
    saves = commits.saves_before(training, attempt)
    loaded = set(commits.loaded_to_resume(training, attempt))
    in_all_saves = set.intersection(*(_numbers(save.paths.values()) for save in saves))
    given = _numbers([*resumes.args, *resumes.env.values()]) - in_all_saves
    return bool(given & _numbers(save.paths[file] for save in saves for file in save.files if file in loaded))


def _numbers(texts: Iterable[str]) -> set[int]:
    return {int(digits) for text in texts for digits in re.findall(r"[0-9]{1,18}", text)}


def _finding(facts: LaunchFacts, training: Training, lost: LostSave) -> Finding:
    attempt, save = lost.attempt, lost.save
    fell_back = f"resumed after step {attempt.steps_inherited}" if attempt.resumed_from else "started over"
    effect = facts.finding(
        "resume",
        f"{attempt.name} {fell_back}, and repeated {counted(training.steps_lost, 'step')}",
        kind=IGNORED,
        code=CHECKPOINT_LOST,
        processes=facts.ranks,
        detail=final_state.read_lines(training),
    )
    if lost.damage:
        return with_cause(facts, effect, _blame(facts, training, lost, lost.damage))
    path = save.paths[lost_saves.main_file(training, save.files)]
    message = f"{title_of(path)} was saved whole{_when(save, ' after')}, but {effect.message}"
    return _with_remedy(replace(effect, message=message), training, attempt, path)


def _when(save: BegunSave, preposition: str) -> str:
    """Name a save's step, unless it was written in the background and so may hold an earlier one."""
    return "" if save.is_in_background else f"{preposition} step {save.step}"


def _with_remedy(finding: Finding, training: Training, attempt: Attempt, newer: str) -> Finding:
    """Add why the job passed over the save at `newer`, if its name shows that."""
    loaded = commits.loaded_to_resume(training, attempt)
    if not loaded:
        return replace(finding, hint=_LOOK_FOR_IT)
    older = lost_saves.main_file(training, loaded).path
    if pattern_of(older) != pattern_of(newer) or older <= newer:
        return finding
    hint = _SORT_BY_NUMBER.format(older=title_of(older), newer=title_of(newer))
    return replace(finding, hint=hint, clue="sorted as text")


def _blame(facts: LaunchFacts, training: Training, lost: LostSave, damage: Damage) -> FileBlame:
    change, whole = damage.change, f"the last whole save{_when(lost.save, ', from')}"
    if change.kind == "write":
        where = at(change.call.site, change.call.library)
        cause = f"{change.process.name} began to overwrite {damage.path}{where}, which destroyed {whole}"
    else:
        cause = f"{change.text()}, which {'took away' if damage.leaves_gap else 'replaced part of'} {whole}"
    _, fault = final_state.blame_fault(*harm_before(facts, training, lost.attempt))
    flaw = save_flaws.of_damage(training, damage)
    return FileBlame(fault + cause, change.process, [], flaw, CHECKPOINT_LOST)
