"""The `resume` check: an unfinished job, launched again, does not carry on from its last whole save.

It judges the relaunch, or the first launch if its launcher restarted the job. The job may crash or hang, go
back further than its last whole save, resume from a save that is torn, or repeat more steps than `max_lost`.
If it found a sound checkpoint, `lost_state` says what it failed to restore from that.
"""

from __future__ import annotations

import os
from dataclasses import replace

from faultlab.c10d.errors import is_refused_pickle
from faultlab.checks import final_state, lost_checkpoints, lost_state, outcome, resize
from faultlab.checks.analysis.endings import is_programming_error
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import (
    TORN_CHECKPOINT,
    FileBlame,
    blame_unfinished_file,
    file_blame,
    loaded_unfinished,
    with_cause,
)
from faultlab.checks.final_state import comparison_of, read_lines, training_of
from faultlab.checks.printed_errors import printed_error
from faultlab.findings import Finding, Note, Place, Untested
from faultlab.protocol.events import Error
from faultlab.scenario import Resumes
from faultlab.training import commits, lost_saves
from faultlab.training.model import Training, has_succeeded
from faultlab.training.reference import FAULT_FREE_FAILED, Comparison, not_compared
from faultlab.training.saves import pattern_of
from faultlab.wording import counted, source_text

_WRITE_EARLIER = (
    "Finish this file before the checkpoint that the job resumes from, or write it again on resume."
)
_EXPECT_LEFTOVERS = "An earlier launch may have left this path behind. Remove it first, or allow it to exist."
_ALLOW_OBJECTS = (
    "The checkpoint holds a Python object, such as the job's configuration, which torch.load refuses by "
    "default. Save that as a plain dict, or pass `weights_only=False` for a checkpoint that you trust."
)
_NO_LOOP = Untested(
    "no-loop", "`max_lost` was not tested: the job has no optimizer, and repeats no collective"
)


def check_resume(facts: LaunchFacts) -> Results:
    for result in _check(facts):
        if isinstance(result, Finding) and result.check == "resume" and not result.site:
            yield _with_save_and_load(facts, result)
        else:
            yield result


def _check(facts: LaunchFacts) -> Results:
    if facts.is_relaunch:
        resumes = facts.earlier[-1].expect.resumes
        assert resumes
        if facts.launch.finished:
            yield from _judge_relaunch(facts, resumes)
    elif facts.expect.resumes and facts.ran_as_written and not final_state.needs_relaunch(facts):
        comparison = comparison_of(facts)
        if isinstance(comparison, Untested):
            yield comparison
        elif final_state.has_restarted(facts):
            yield from _judge_final_state(facts, comparison, facts.expect.resumes)
        else:
            yield final_state.NOTHING_TO_RESUME


def _judge_relaunch(facts: LaunchFacts, resumes: Resumes) -> Results:
    """Judge the relaunch. Its `outcome` check runs here, to report a crash as a failure to resume."""
    results = list(outcome.check(facts))
    yield from (result for result in results if not isinstance(result, Finding))
    failures = sorted((r for r in results if isinstance(r, Finding)), key=lambda f: (f.consequence, f.t))
    comparison = comparison_of(facts)
    if isinstance(comparison, Untested) and comparison.code == FAULT_FREE_FAILED.code:
        yield comparison  # The program fails anyway, so resuming is not to blame.
        yield from failures
    elif failures:
        yield _as_failure_to_resume(facts, failures[0])
    elif facts.launch.stuck:
        yield _never_finished(facts)
    elif isinstance(comparison, Untested):
        yield comparison
    elif has_succeeded(facts.launch):
        yield from _judge_final_state(facts, comparison, resumes)
    else:
        yield not_compared("relaunch-exit-unknown", "the relaunch's exit status could not be observed")


def _as_failure_to_resume(facts: LaunchFacts, failure: Finding) -> Finding:
    training, by_file = training_of(facts), file_blame(facts, failure.processes)
    effect = failure.message.removeprefix(f"{by_file.cause}; ") if by_file else failure.message
    error = next((process.error for process in failure.processes if process.error), None)
    detail = failure.detail
    if not error and (error := next(filter(None, map(printed_error, failure.processes)), None)):
        detail = ()  # They are the last lines of the output, which may have nothing to do with the error.
    detail = (*read_lines(training), *detail)
    failure = replace(
        failure, check="resume", code="resume-fails", own_title="", detail=detail, consequence=False
    )
    if blamed := _blame_failure(facts, by_file):
        return with_cause(facts, replace(failure, message=f"in the relaunch, {effect}"), blamed)
    # Any other error of a loader may as well be a mistake in what was saved.
    loads = {read.call.site for read in training.reads}
    mistake = error if error and is_programming_error(error) and error.site not in loads else None
    if error and error.type == "FileExistsError" and not _names_loaded_save(training, error):
        mistake, failure = error, replace(failure, hint=_EXPECT_LEFTOVERS)
    if error and is_refused_pickle(error.message):
        mistake, failure = error, replace(failure, hint=_ALLOW_OBJECTS)
    return replace(
        failure,
        message=f"the relaunch failed: {effect}",
        site=mistake.site if mistake else None,
        library=mistake.library if mistake else None,
        signature=f"resume||{error.site or ''}|{error.type}" if error else f"resume|{failure.signature}",
    )


def _names_loaded_save(training: Training, error: Error) -> bool:
    """Return whether an error is about the numbered save that the job resumed from, as if it lost count."""
    loaded = (read.file for read in training.reads if read.file)
    paths = (path for file in loaded for path in (file.path, os.path.dirname(file.path)))
    return any(pattern_of(path) != path and path in error.message for path in paths)


def _blame_failure(facts: LaunchFacts, by_file: FileBlame | None) -> FileBlame | None:
    """Return the flaw in saving that kept the relaunch from resuming, if there is one."""
    by_loss = lost_checkpoints.blame_failure_to_start(facts)
    # A torn file explains the error best, unless the job had first thrown the old one away.
    if by_loss and not (by_file and by_loss.flaw.call and by_loss.flaw.call.op.startswith("write:")):
        return by_loss
    return by_file or _blame_missed_files(facts)


def _blame_missed_files(facts: LaunchFacts) -> FileBlame | None:
    """Explain a job whose ranks went different ways, because only some of them found their files."""
    save = commits.unfinished_save(training_of(facts))
    return loaded_unfinished(facts) if save and save.is_missed else None


def _never_finished(facts: LaunchFacts) -> Finding:
    message, detail = "the relaunch never finished", read_lines(training_of(facts))
    finding = facts.finding(
        "resume", message, kind="stuck", code="resume-hangs", detail=detail, may_follow=True
    )
    blamed = _blame_missed_files(facts)
    return with_cause(facts, finding, blamed) if blamed else finding


def _judge_final_state(facts: LaunchFacts, comparison: Comparison, resumes: Resumes) -> Results:
    training = comparison.training
    if resize.is_resized(training):
        yield from resize.findings(facts, training, comparison.reference.first)
        return
    yield from map(Note, comparison.notes)
    yield from comparison.untested
    if not training.attempts:
        return
    lost = lost_checkpoints.findings(facts, comparison, resumes)
    yield from lost
    # What else goes wrong after a checkpoint was destroyed may follow from that. Another run will tell.
    if all(map(lost_checkpoints.is_ignored_save, lost)):
        yield from _unless_accepted(_lost_state_or_torn_save(facts, comparison), resumes)
    if not training.rule.has_optimizer and training.has_loop:
        yield Note("the job has no optimizer, so each collective counts as a step")
    if resumes.max_lost is not None and not training.has_loop:
        yield _NO_LOOP
    elif resumes.max_lost is not None and training.steps_lost > resumes.max_lost and not lost:
        repeated = f"repeated {counted(training.steps_lost, 'step')} (allowed: {resumes.max_lost})"
        message = f"{final_state.how_it_resumed(training)}, and {repeated}"
        detail = read_lines(training)
        yield facts.finding(
            "resume", message, kind="steps lost", code="steps-lost", processes=facts.ranks, detail=detail
        )


def _unless_accepted(results: Results, resumes: Resumes) -> Results:
    for result in results:
        if isinstance(result, Finding):
            texts = result.title, result.message, source_text(result.site, result.library)
            if entry := next((entry for entry in resumes.accept if entry.covers(result.code, texts)), None):
                result = replace(result, severity="warning", hint=f"This is accepted: {entry.reason}")
        yield result


def _lost_state_or_torn_save(facts: LaunchFacts, comparison: Comparison) -> Results:
    """Report what the job failed to restore, unless the cause is that it resumed from an unfinished save."""
    results = list(lost_state.findings(facts, comparison))
    found = [result for result in results if isinstance(result, Finding)]
    save = commits.unfinished_save(comparison.training)
    # A job that does no worse for a file that its checkpoint lacks has not needed that file.
    may_lack_generators = bool(save and save.is_missed and save.lacking)
    harms = [
        f for f in found if f.severity == "failure" or (may_lack_generators and f.code == "random-state")
    ]
    blamed = loaded_unfinished(facts) if harms and not comparison.went_past_end else None
    if blamed:
        others = [f"also: {finding.message}" for finding in harms[1:]]
        yield with_cause(facts, replace(harms[0], detail=(*others, *harms[0].detail)), blamed)
        yield from (result for result in results if not isinstance(result, Finding))
    else:
        yield from results
        yield from _left_torn(facts, comparison)


def _left_torn(facts: LaunchFacts, comparison: Comparison) -> Results:
    """Find a file of tensors that the finished job leaves half-written, or under its temporary name."""
    training, results = comparison.training, comparison.reference.first.folder.present
    pairs = [(diff.part.file, diff.file) for diff in comparison.differences if diff.problem == "torn"]
    # A file that differs between fault-free runs is not among the differences, but it must still be whole.
    pairs += [(results.get(path), file) for path, file in training.folder.present.items() if file.is_torn]
    found = {}
    for usual, file in pairs:
        if not (usual and file and usual.is_serialized) or usual.is_torn:
            continue
        went = "trained on" if training.is_stopped else "finished"
        message = f"{training.attempts[-1].name} {went}, and never wrote {usual.path} again"
        finding = facts.finding(
            "resume",
            f"{file.history()}, and the file was not renamed; {message}",
            kind="never renamed",
            code=TORN_CHECKPOINT,
            blame=(file.write.site, file.write.library),
            site=file.write.site,
            processes=facts.ranks,
            culprits=[file.writer],
            hint=_WRITE_EARLIER,
        )
        if file.is_torn and (file.was_renamed or not usual.was_renamed):
            blamed = blame_unfinished_file(facts, training, file)
            finding = with_cause(facts, replace(finding, message=message), blamed)
        found[finding.signature] = finding
    yield from found.values()


def _with_save_and_load(facts: LaunchFacts, finding: Finding) -> Finding:
    """Show where the checkpoint is saved and where it is loaded, since the mistake may be at either."""
    training = training_of(facts)
    if len(training.attempts) < 2:
        return finding
    attempt = training.attempts[-1]
    loaded = commits.loaded_to_resume(training, attempt)
    saves = commits.saves_before(training, attempt)
    files = loaded or (saves[-1].files if saves else [])
    if not files:
        return finding
    file = lost_saves.main_file(training, files)
    read = next((read.call for read in training.reads if read.file is file), None)
    lines = (("saved", file.write), ("loaded", read))
    places = tuple(
        Place(f"the checkpoint was {verb} here", call.site, call.library)
        for verb, call in lines
        if call and call.site
    )
    unread = () if read else ("the checkpoint was not loaded",)
    return replace(finding, places=places, detail=(*unread, *finding.detail))
