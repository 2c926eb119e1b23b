"""The questions of an audit. Each is one module of this package, with a `plan` and a `judge` function.

A module may also have `follow_ups(profile, experiment, run)`, which yields further experiments for a run.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Protocol, cast

from faultlab.audit.profile import Profile
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.scenario import Problem, Scenario, ScenarioError, vocabulary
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


def summary_of(question: str) -> str:
    """Return what a question asks, which is the first line of its module's docstring."""
    return (module_of(question).__doc__ or "").partition("\n")[0].partition(": ")[2]


def questions_in(names: Iterable[str], flag: str = "--only") -> tuple[str, ...]:
    """Return the questions that a flag names. No name means all. Raise ScenarioError."""
    return _chosen(names, lambda _, message: Problem(f"{flag}: {message}"))


def questions_of(scenario: Scenario) -> tuple[str, ...]:
    """Return the questions that a scenario's `audit.only` names, or else all. Raise ScenarioError."""
    return _chosen(scenario.audit.only, functools.partial(scenario.problem_with_audit_entry, "only"))


def _chosen(names: Iterable[str], problem: Callable[[int, str], Problem]) -> tuple[str, ...]:
    chosen = []
    for index, name in enumerate(names):
        try:
            chosen.append(vocabulary.choose("question", name, QUESTIONS))
        except ValueError as error:
            raise ScenarioError([problem(index, str(error))]) from None
    return tuple(dict.fromkeys(chosen)) or QUESTIONS
