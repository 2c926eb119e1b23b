"""The questions of an audit. Each is one module of this package, with a `plan` and a `judge` function.

A module may also have `follow_ups(profile, experiment, run)`, which yields further experiments for a run.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Protocol, cast

from faultlab.audit.profile import Profile
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.scenario import Problem, ScenarioError, vocabulary
from faultlab.search.experiments import Experiment, Symptom

# Reports list the questions in this order. A bug that shows under several belongs to the first.
TABLE = (
    "clean",
    "crash",
    "resume",
    "stall",
    "preempt",
    "disk",
    "race",
    "nan",
    "nodes",
    "resize",
)
QUESTIONS: tuple[str, ...] = TABLE
CLEAN = "clean"


class QuestionModule(Protocol):
    def plan(self, profile: Profile) -> Iterable[Experiment | Untested]:
        """Yield the experiments. An `Untested` says why the question cannot pass for this job."""

    def judge(self, profile: Profile, run: Run) -> Iterable[Symptom | Untested]:
        """Yield what is wrong in a run whose faults have fired, or why the run proves nothing."""


def module_of(question: str) -> QuestionModule:
    return cast(QuestionModule, importlib.import_module(f"{__name__}.{question}"))


def questions_in(words: Iterable[str]) -> tuple[str, ...]:
    """Parse `--only`, whose words may be lists with commas. No word means all. Raise ScenarioError."""
    names = [name.strip() for word in words for name in word.split(",") if name.strip()]
    try:
        return tuple(vocabulary.choose("question", name, QUESTIONS) for name in names) or QUESTIONS
    except ValueError as error:
        raise ScenarioError([Problem(f"--only: {error}")]) from None
