"""The data that all searches share, and what their runs add up to.

A planner proposes an `Experiment`, and the job runs it. The planner reads the run and reports each `Symptom`.
The engine groups the symptoms that have one signature or cause into a `Bug`, and sums the run up as
a `Trial` with an `Outcome`. A `Rate` says how often something fails.
"""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from faultlab import checks, codes
from faultlab.findings import TO_CHANGE, Finding, Place, Severity, Untested
from faultlab.history.model import Process
from faultlab.protocol.events import Site
from faultlab.runner.result import Run, Verdict
from faultlab.scenario import Fault, KnownBug, Scenario

# "known" means that the scenario's known bug showed. "fixed" means that a strict known bug did not.
Outcome = Verdict | Literal["known", "fixed"]

WORST_LAST: tuple[Outcome, ...] = ("skip", "pass", "invalid", "known", "fixed", "fail", "error")
RUNS_FOR_A_RATE = 10

# A rate takes fewer runs if they are slow. Each pair gives enough runs, once so many seconds have passed.
_ENOUGH_SLOW_RUNS = ((5, 6.0), (3, 60.0))
_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations.

ExpectKeys = Mapping[str, Any]  # The keys and values of a scenario's `expect`.


class Priority(enum.IntEnum):
    """The order in which experiments run. A search is complete once those up to `EVERY_POINT` have run."""

    KNOWN = 0  # Profiling has already made the run, or an earlier search found a failure with it.
    LIKELIEST = 1
    EVERY_POINT = 2
    ALIKE = 3  # A required experiment tests the same code, so this runs only while there is time.
    DEPTH = 4  # Further ranks, iterations and combinations come after those.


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
    setting: tuple[str, ...] = ()  # what else is special about the run, such as "on NFS"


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
    own_hash_seeds: bool = False  # The ranks start cold, as `hash_seeds` describes.
    parts: tuple[Experiment, ...] = ()  # The experiments whose faults this one combines, if it does.
    # Once a failure has been found in one member of a family, the others would only show it again.
    family: Hashable = None
    keys: Mapping[str, Any] = field(
        default_factory=dict
    )  # These replace keys of the scenario, such as `nodes`.
    control: Experiment | None = None  # If the last launch fails, this shows whether it does so anyway.
    is_like_profile: bool = False  # With these keys and no fault, the job is known to end as it does without.

    @classmethod
    def of(cls, *faults: Fault, ranks: int | None = None, **fields: Any) -> Experiment:
        """Return an experiment with one launch."""
        return cls((LaunchPlan(faults, ranks),), **fields)

    @classmethod
    def combining(cls, parts: Sequence[Experiment]) -> Experiment:
        """Return one experiment with the faults of several, each of which has one launch and a target."""
        first, target = parts[0], parts[0].target
        if len(parts) == 1 or not target:
            return first
        launch = LaunchPlan(tuple(fault for part in parts for fault in part.faults))
        target = target._replace(point=f"{target.point}, and {len(parts) - 1} more in the same run")
        return replace(first, launches=(launch,), target=target, parts=tuple(parts))

    def with_keys(self, description: str, **keys: Any) -> Experiment:
        """Return this experiment with more scenario keys, and with words for them on the map."""
        target = self.target and self.target._replace(setting=(*self.target.setting, description))
        parts = tuple(part.with_keys(description, **keys) for part in self.parts)
        return replace(self, keys={**self.keys, **keys}, target=target, parts=parts)

    @property
    def identity(self) -> Hashable:
        """A value that is equal for two experiments if they make the same run."""
        resumes = (self.expect or {}).get("resumes")
        moved = (
            [resumes.get(key) for key in ("ranks", "hosts")] if isinstance(resumes, Mapping) else [None, None]
        )
        return self.launches, tuple(map(self.keys.get, ("storage", "ranks"))) if self.keys else None, *moved

    @property
    def may_share_relaunch(self) -> bool:
        """Whether its relaunch depends on nothing but the files that its only launch leaves."""
        return bool(self.target) and self.identity == (self.launches[:1], None, None, None)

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
        return self.priority <= Priority.EVERY_POINT

    def applied_to(self, scenario: Scenario) -> Scenario:
        """Return the scenario with these launches in it. Its own faults and ignored checks stay."""
        scenario = scenario.replace(**self.keys) if self.keys else scenario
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


COLD_RUN = Experiment(priority=Priority.KNOWN, own_hash_seeds=True)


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
    # If there is no finding, these say which processes caused the symptom, and at which line.
    culprits: tuple[Process, ...] = ()
    site: Site | None = None
    library: Site | None = None
    code: str = ""  # This is the public name of the kind of symptom, if it is not that of the first finding.

    @classmethod
    def of(cls, *findings: Finding, severity: Severity = "failure", hint: str | None = None) -> Symptom:
        """Return the symptom that the first finding describes. `hint` is used if that finding has none."""
        first = findings[0]
        return cls(severity, first.signature, first.message, first.hint or hint, findings)

    @property
    def public_code(self) -> str:
        return self.code or next((finding.code for finding in self.findings), "")

    @property
    def title(self) -> str:
        """A few words that say what is wrong. A finding's own title holds only under its own code."""
        if self.findings and self.findings[0].code == self.public_code:
            return self.findings[0].title
        return codes.title(self.public_code)

    @property
    def place_to_change(self) -> Place | None:
        """The line to change, if it is known. Under another code, an exception is only an effect."""
        first = self.findings[0] if self.findings else None
        if first and (first.site or (first.code == self.public_code and not self.site)):
            return first.place_to_change
        return Place(TO_CHANGE, self.site, self.library) if self.site else None

    @property
    def cause(self) -> Hashable | None:
        """The code and the line to change, if both are known. Symptoms with one cause are one bug."""
        blamed = self.findings[0] if self.findings and self.findings[0].site else self
        line = str(blamed.site), blamed.library
        return (self.public_code, line) if self.public_code and blamed.site else None

    def shows(self, signature: str) -> bool:
        return signature == self.signature or any(finding.signature == signature for finding in self.findings)


@dataclass(eq=False)
class Bug:
    """All symptoms with one signature or cause, represented by the experiment and run that show it best."""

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


def worst(outcomes: list[Outcome]) -> Outcome:
    """Return the outcome of several cases. One case's known bug does not hide another's invalid run."""
    return max(outcomes, key=lambda outcome: WORST_LAST.index("pass" if outcome == "known" else outcome))


def outcome_of(run: Run) -> Outcome:
    """Return the run's verdict, or "known" if it fails as its `known_bug` says and in no other way.

    Such a run is still "invalid" if one of its faults did nothing, because the program may have broken
    before it reached the fault.
    """
    if run.verdict != "fail":
        return run.verdict
    for _, known_bug, findings in _known_bugs_and_findings(run):
        if findings and (not known_bug or checks.unexpected(known_bug, findings)):
            return "fail"
    shown = known_bugs_shown(run)
    if not shown:
        return "fail"
    launches = run.launches()[: max(shown)]
    return "known" if all(checks.took_place(scenario, launch) for scenario, launch in launches) else "invalid"


def known_bugs_shown(run: Run) -> dict[int, KnownBug]:
    """Return the known bugs that the run reproduced, by the number of their launch."""
    return {
        number: known_bug
        for number, known_bug, findings in _known_bugs_and_findings(run)
        if known_bug and checks.reproduces(known_bug, findings)
    }


def _known_bugs_and_findings(run: Run) -> Iterator[tuple[int, KnownBug | None, list[Finding]]]:
    for number, launch in enumerate(run.scenario.launches(), 1):
        yield number, launch.known_bug, [finding for finding in run.findings if finding.launch == number]


@dataclass
class Rate:
    """A count of runs, and of the failures among them."""

    failures: int = 0
    runs: int = 0

    @property
    def always_failed(self) -> bool:
        return self.failures == self.runs

    def add(self, has_failed: bool) -> None:
        self.failures += has_failed
        self.runs += 1

    def further_runs(self, most: int = RUNS_FOR_A_RATE) -> Iterator[None]:
        """Yield once for each run that the caller should add, up to `most` in all."""
        started_s = time.monotonic()
        for begun in range(self.runs, most):
            elapsed_s = time.monotonic() - started_s
            if any(begun >= runs and elapsed_s > seconds for runs, seconds in _ENOUGH_SLOW_RUNS):
                return
            yield


def interval(failures: int, runs: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, which also holds for few runs and for rates near 0 or 1."""
    centre = failures + _Z**2 / 2
    spread = _Z * math.sqrt(failures * (runs - failures) / runs + _Z**2 / 4)
    return max(0.0, (centre - spread) / (runs + _Z**2)), min(1.0, (centre + spread) / (runs + _Z**2))


def bound(runs: int) -> float:
    """Return the failure rate at which this many runs in a row would all pass only 5% of the time."""
    return float(1 - 0.05 ** (1 / runs))


def describe_rate(failures: int, runs: int) -> str:
    if not failures:
        return f"0 of {runs:,} runs failed: the failure rate is below {percent(bound(runs))} (95% confidence)"
    low, high = map(percent, interval(failures, runs))
    return f"{failures:,} of {runs:,} runs failed: {percent(failures / runs)} (95% interval: {low} to {high})"


def percent(share: float) -> str:
    """Format a share, with more digits near 0% and 100%."""
    if 0.1 <= share < 0.99 or share > 0.9995:
        return f"{share:.0%}"
    return f"{share * 100:.{3 if share > 0.5 else 2}g}%"
