"""The data that all searches share.

A planner proposes an `Experiment`, and the job runs it. The planner reads the run and reports each `Symptom`.
The engine groups the symptoms that have one signature into a `Bug`, and sums the run up as a `Trial`.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from faultlab.findings import Finding, Untested
from faultlab.history.model import Process
from faultlab.runner.result import Run
from faultlab.scenario import Fault, Scenario
from faultlab.search.outcomes import Outcome, Rate, describe_rate

Severity = Literal["failure", "warning"]
ExpectKeys = Mapping[str, Any]  # The keys and values of a scenario's `expect`.


class Priority(enum.IntEnum):
    """The order in which experiments run. A search is complete once only `DEPTH` is left."""

    KNOWN = 0  # Profiling has already made the run, or an earlier search found a failure with it.
    LIKELIEST = 1
    EVERY_POINT = 2
    DEPTH = 3  # Further ranks, iterations and combinations run only while there is time.


@dataclass(frozen=True)
class LaunchPlan:
    """What an experiment changes about one launch of the program."""

    faults: tuple[Fault, ...] = ()
    ranks: int | None = None
    args: tuple[str, ...] = ()  # These words are added to the program's command line.

    def scenario_keys(self, scenario: Scenario) -> dict[str, Any]:
        keys: dict[str, Any] = {"faults": self.faults} if self.faults else {}
        if self.ranks:
            keys["ranks"] = self.ranks
        if self.args and scenario.command:
            keys["command"] = [(*words, *self.args) for words in scenario.command]
        elif self.args and scenario.run:
            keys["run"] = (*scenario.run, *self.args)
        return keys


class Target(NamedTuple):
    """Where an experiment's fault is aimed, as the map of a sweep or an audit shows it."""

    point: str  # An example is "before all_reduce #3".
    site: str
    rank: str
    position: tuple[float, int]  # Sorting by this gives the order of the program.


@dataclass(frozen=True, eq=False)
class Experiment:
    """One run that a planner wants: one or more launches in the same folder, each with its own faults."""

    launches: tuple[LaunchPlan, ...] = (LaunchPlan(),)
    expect: ExpectKeys | None = None  # This replaces the expectations of the last of these launches.
    priority: Priority = Priority.EVERY_POINT
    target: Target | None = None
    may_not_fire: bool = False  # The fault may find nothing to act on, and that leaves nothing untested.
    survey: bool = False  # The run also records every file operation, with call stacks.
    seed: int | None = None  # This replaces the job's seed.

    @classmethod
    def of(cls, *faults: Fault, ranks: int | None = None, **fields: Any) -> Experiment:
        """Return an experiment with one launch."""
        return cls((LaunchPlan(faults, ranks),), **fields)

    @property
    def faults(self) -> tuple[Fault, ...]:
        """The faults of all launches, in order."""
        return tuple(fault for launch in self.launches for fault in launch.faults)

    @property
    def ranks(self) -> int | None:
        """The world size of the first launch, if it is not the scenario's."""
        return self.launches[0].ranks

    @property
    def is_required(self) -> bool:
        """Whether a search that does not run this experiment is incomplete."""
        return self.priority < Priority.DEPTH

    def applied_to(self, scenario: Scenario) -> Scenario:
        """Return the scenario with these launches in it. Its own faults and ignored checks stay."""
        launches = [launch.scenario_keys(scenario) for launch in self.launches]
        first, *later = launches
        ignore = {"ignore": scenario.expect.ignore} if scenario.expect.ignore else {}
        for keys in later:
            keys["expect"] = ignore
        if self.expect is not None:
            launches[-1]["expect"] = {**self.expect, **ignore}
        if "faults" in first:
            first["faults"] = (*scenario.faults, *first["faults"])
        if later:
            first["then"] = (*later, *scenario.then)
        return scenario.replace(**first) if first else scenario

    def with_one_fault_fewer(self) -> Iterator[Experiment]:
        """Yield this experiment without each of its faults in turn."""
        for number, launch in enumerate(self.launches):
            for index in range(len(launch.faults)):
                fewer = replace(launch, faults=launch.faults[:index] + launch.faults[index + 1 :])
                launches = (*self.launches[:number], fewer, *self.launches[number + 1 :])
                yield replace(self, launches=launches, target=None, survey=False)


@dataclass(frozen=True)
class Symptom:
    """Something that is wrong in one run."""

    severity: Severity
    signature: str  # Symptoms with the same signature are one bug.
    message: str
    hint: str | None = None
    findings: tuple[Finding, ...] = ()
    # If no check reports the symptom, these are the expectations that make its reproducer fail.
    expect: ExpectKeys = field(default_factory=dict)
    # If there is no finding, these two say which processes caused the symptom, and at which line.
    culprits: tuple[Process, ...] = ()
    site: str = ""

    @classmethod
    def of(cls, *findings: Finding, severity: Severity = "failure", hint: str | None = None) -> Symptom:
        """Return the symptom that the first finding describes. `hint` is used if that finding has none."""
        first = findings[0]
        return cls(severity, first.signature, first.message, first.hint or hint, findings)

    def shows(self, signature: str) -> bool:
        return signature == self.signature or any(finding.signature == signature for finding in self.findings)


@dataclass(eq=False)
class Bug:
    """All symptoms that have one signature, represented by the experiment and the run that show it best."""

    number: int  # Bugs are numbered from 1, in the order in which the search found them.
    planner: str
    symptom: Symptom
    experiment: Experiment
    run: Run
    reproducer: Path = Path()  # This is set only if the search has a folder.
    seen: int = 1  # This many of the search's experiments showed the bug.
    rate: Rate = field(default_factory=lambda: Rate(1, 1))  # This counts `run` and its warm repeats.
    cold: bool | None = None  # Whether it showed from a cold start, if that was tried and could be judged.

    @property
    def is_failure(self) -> bool:
        return self.symptom.severity == "failure"

    def describe_confirmation(self) -> str:
        if self.rate.runs == 1:
            return "not repeated"
        cold = {None: "", True: "; it also failed from a cold start", False: "; one cold start did not fail"}
        return describe_rate(self.rate.failures, self.rate.runs) + cold[self.cold]


@dataclass(eq=False)
class Trial:
    """What came of one experiment. It holds no history, so that a search can keep many of them."""

    planner: str
    experiment: Experiment
    outcome: Outcome
    dir: Path | None
    bugs: list[Bug]
    untested: Untested | None  # This says why the run proves nothing.
