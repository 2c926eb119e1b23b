"""Matches the symptoms of an audit against the entries of a scenario's `audit.accept`.

Some findings keep an audit from looking further. While such a finding fails the audit, that does no harm.
Once it is accepted, what lies behind it must be reported as not tested.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from faultlab.audit import symptoms
from faultlab.audit.profile import Profile
from faultlab.audit.questions import CLEAN
from faultlab.scenario import Acceptance, Scenario
from faultlab.scenario.problems import shown
from faultlab.search.experiments import Symptom, Trial
from faultlab.wording import source_text

# A check that fails with no fault is turned off. After a fault, these would find other things than before.
_CHECKS_OF_ENDINGS = ("leak", "completion")


def accepts(entry: Acceptance, symptom: Symptom) -> bool:
    """Return whether the code is the entry's, and `match` occurs in the title, message or line."""
    first = next(iter(symptom.findings), None)
    lines = (source_text(each.site, each.library) for each in (first, symptom) if each)
    return entry.covers(symptom.public_code, [symptom.title, symptom.message, *lines])


def carried_into(reproducer: Scenario, entries: Sequence[Acceptance], symptom: Symptom) -> Scenario:
    """Let a reproducer accept what the job gets wrong in every resume, so that its own fix makes it pass."""
    own = [symptom, *map(Symptom.of, symptom.findings)]
    others = [entry for entry in entries if not any(accepts(entry, each) for each in own)]
    expect = reproducer.written_launches()[-1].expect
    if not (others and expect.resumes):
        return reproducer
    resumes = expect.resumes.given_keys() | {"accept": others}
    return reproducer.replace_in_launch(-1, expect=expect.given_keys() | {"resumes": resumes})


def describe_idle(entry: Acceptance) -> str:
    matching = f" that matches {shown(entry.match)}" if entry.match else ""
    return (
        f"the questions that were asked found no {entry.code}{matching}; remove the entry once that is fixed"
    )


def gaps(
    profile: Profile,
    question: str,
    trials: Sequence[Trial],
    entry_accepting: Callable[[Symptom], Acceptance | None],
) -> Iterator[str]:
    """Say what accepted findings have kept a question from testing. No other failure has been found by it."""
    failures = [bug.symptom for trial in trials for bug in trial.bugs if bug.is_failure]
    if question == CLEAN:
        for finding in profile.run.findings:
            entry = entry_accepting(Symptom.of(finding))
            if entry and entry.match and finding.check in _CHECKS_OF_ENDINGS:
                yield (
                    f"{entry.code} shows with no fault, so no other was looked for after a fault: "
                    "fix it, or accept the code without `match`"
                )
    elif question == "resume" and failures and symptoms.fails_to_resume(profile):
        yield "the job does not resume even after a kill between saves, so what it restores was not compared"
    elif failures and not any(trial.experiment.faults for trial in trials):
        yield "the job fails there with no fault, so no fault was tried"
