"""The questions of an audit, one to a file, in the order in which they are reported.

Each has `why_not`, which says why it cannot be asked of a job and what to do about that; `probes`, which
plans its runs; and `symptoms`, which reads one of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

from faultlab.audit.probes import Probe, Symptom
from faultlab.audit.profile import Profile
from faultlab.audit.questions import crash, disk, nan, preempt, race, resume, stall
from faultlab.runner.result import Run
from faultlab.scenario import Problem, ScenarioError, vocabulary


class Question(Protocol):
    def why_not(self, profile: Profile) -> str | None: ...

    def probes(self, profile: Profile) -> Iterator[Probe]: ...

    def symptoms(self, profile: Profile, run: Run) -> Iterator[Symptom]: ...


CLEAN = "clean"  # needs no fault, so the runs that profile the job answer it: see `clean.py`
WITH_FAULTS: dict[str, Question] = {
    "crash": crash,
    "resume": resume,
    "stall": stall,
    "preempt": preempt,
    "disk": disk,
    "race": race,
    "nan": nan,
}
QUESTIONS = (CLEAN, *WITH_FAULTS)


def questions_in(words: Iterable[str]) -> tuple[str, ...]:
    """Each word may be a list with commas. No word means all. Raises ScenarioError."""
    names = [name.strip() for word in words for name in word.split(",") if name.strip()]
    try:
        return tuple(vocabulary.choose("question", name, QUESTIONS) for name in names) or QUESTIONS
    except ValueError as error:
        raise ScenarioError([Problem(f"--only: {error}")]) from None
