"""The two checks that compare a job's final state with that of a fault-free run.

- `resume`: an unfinished job, launched again, crashes or hangs, ends in another state, or repeats more steps
  than `max_lost`. It judges the relaunch, or the first launch if its launcher restarted the job.
- `completion`: the job reports success without having reached the final state.
"""

from __future__ import annotations

from dataclasses import replace

from faultlab.checks import final_state, lost_state, outcome
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import file_blame
from faultlab.checks.final_state import comparison_of, read_lines, training_of
from faultlab.findings import Finding, Note, Untested
from faultlab.scenario import Resumes
from faultlab.training.model import Training, has_succeeded
from faultlab.training.reference import FAULT_FREE_FAILED, Comparison, not_compared
from faultlab.wording import counted

_KEEP_ONE = "Remove a checkpoint only once all ranks have written the next one, as after a barrier."
_NO_LOOP = Untested(
    "no-loop", "`max_lost` was not tested: the job has no optimizer, and repeats no collective"
)


def check_resume(facts: LaunchFacts) -> Results:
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
        message, detail = "the relaunch never finished", read_lines(training_of(facts))
        yield facts.finding("resume", message, kind="stuck", detail=detail, may_follow=True)
    elif isinstance(comparison, Untested):
        yield comparison
    elif has_succeeded(facts.launch):
        yield from _judge_final_state(facts, comparison, resumes)
    else:
        yield not_compared("relaunch-exit-unknown", "the relaunch's exit status could not be observed")


def _as_failure_to_resume(facts: LaunchFacts, failure: Finding) -> Finding:
    blamed = file_blame(facts, failure.processes)
    error = next((process.error for process in failure.processes if process.error), None)
    if blamed and blamed.is_incomplete_save:
        # The loader's error depends on where the save stopped, so it would split one bug into many.
        signature = "resume|||incomplete save"
    elif error:
        signature = f"resume||{error.site or ''}|{error.type}"
    else:
        signature = f"resume|{failure.signature}"
    effect = failure.message.removeprefix(f"{blamed.cause}; ") if blamed else failure.message
    fault = facts.earlier[-1].latest_harm() if blamed else None
    line = fault.call if fault else error
    return replace(
        failure,
        check="resume",
        site=line.site if line else None,
        library=line.library if line else None,
        message=f"{blamed.cause}; in the relaunch, {effect}" if blamed else f"the relaunch failed: {effect}",
        detail=(*read_lines(training_of(facts)), *failure.detail),
        hint=blamed.hint if blamed else failure.hint,
        consequence=False,
        signature=signature,
    )


def _judge_final_state(facts: LaunchFacts, comparison: Comparison, resumes: Resumes) -> Results:
    training = comparison.training
    yield from map(Note, comparison.notes)
    yield from comparison.untested
    if not training.attempts:
        return
    yield from lost_state.findings(facts, comparison)
    if not training.rule.has_optimizer and training.has_loop:
        yield Note("the job has no optimizer, so each collective counts as a step")
    if resumes.max_lost is not None and not training.has_loop:
        yield _NO_LOOP
    elif resumes.max_lost is not None and training.steps_lost > resumes.max_lost:
        yield _lost_steps_finding(facts, training, resumes.max_lost)


def _lost_steps_finding(facts: LaunchFacts, training: Training, max_lost: int) -> Finding:
    """Report too many repeated steps. If nothing was left to load, blame who last removed a checkpoint."""
    changes = [] if training.loads else final_state.last_changes(training)
    removers = [change.process for change in changes if change.kind == "remove"]
    repeated = counted(training.steps_lost, "step")
    return facts.finding(
        "resume",
        f"{final_state.how_it_resumed(training)}, and repeated {repeated} (allowed: {max_lost})",
        kind="steps lost",
        processes=facts.ranks,
        culprits=removers[-1:],
        detail=read_lines(training),
        hint=_KEEP_ONE if removers else None,
    )
