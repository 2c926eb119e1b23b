"""baseline: a value differs from that of a fault-free run."""

from __future__ import annotations

from math import inf
from typing import Any

from faultlab.checks.analysis.endings import is_clean
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.values import Values, canonical, values_of, versions, why_incomparable
from faultlab.findings import Untested
from faultlab.history.model import History, Launch, Process
from faultlab.protocol.points import COLLECTIVES
from faultlab.training.reference import fault_free_runs
from faultlab.wording import quoted

_Number = tuple[int, int | None]

_STEP = frozenset({"step"})


def check(facts: LaunchFacts) -> Results:
    if not (facts.ran_as_written and facts.expect.same_as_baseline):
        return
    runs = fault_free_runs(facts.baselines, facts.launch.number, _all_ranks_ended_cleanly)
    if isinstance(runs, Untested):
        yield Untested(runs.code, f"same_as_baseline had nothing to compare with: {runs.message}")
        return
    if any(_was_cut_short(facts, baseline) for baseline in facts.baselines):
        yield (
            "same_as_baseline had nothing to compare with: a fault-free run did less than half of this one's "
            "work, as if it had resumed from this one's checkpoint; keep checkpoints in ${workdir}"
        )
        return
    values = Values(facts)
    for name in facts.expect.same_as_baseline:
        first, *others = (_reference(facts, baseline, name) for baseline in facts.baselines)
        if incomparable := why_incomparable(name, first.values()):
            yield f"same_as_baseline had nothing to compare with: {incomparable}"
        elif _is_ambiguous(values, name):
            yield (
                f"same_as_baseline cannot pair the ranks: two jobs below one command share rank numbers and "
                f"differ in {quoted(name)}; list each job as a `command` of its own"
            )
        elif any(_canonical(other) != _canonical(first) for other in others):
            yield f"two fault-free runs disagree on {quoted(name)}; seed the program"
        elif not first:
            yield f"same_as_baseline had nothing to compare with: a fault-free run has no {quoted(name)}"
        else:
            yield from _compare(values, name, first)


def _number(process: Process) -> _Number:
    """Across runs, a value goes with the rank's number at the end, whichever attempts led there."""
    return process.launcher or 0, process.rank


def _all_ranks_ended_cleanly(launch: Launch) -> bool:
    """Values come from the ranks, so the exit status of a command that started them does not matter."""
    return launch.finished and all(rank.exit and is_clean(rank, rank.exit) for rank in launch.last_attempts)


def _was_cut_short(facts: LaunchFacts, baseline: History) -> bool:
    """After a restart only steps count, as recovery has collectives of its own."""
    launches, fault_free = (
        [one.launch for one in (*facts.earlier, facts)],
        baseline.launches[: facts.launch.number],
    )
    first_attempts = [process for process in launches[0].ranks if process.attempt == 1]
    steps = max(_most_work(launch, launch.ranks, _STEP) for launch in launches)
    collectives = _most_work(launches[0], first_attempts, COLLECTIVES)
    return any(
        done > 2 * sum(_most_work(launch, launch.ranks, ops) for launch in fault_free)
        for done, ops in ((steps, _STEP), (collectives, COLLECTIVES))
    )


def _most_work(launch: Launch, processes: list[Process], ops: frozenset[str]) -> int:
    """The most calls that one of them made before the first fault of its life."""

    def work(process: Process) -> int:
        until_s = next((firing.t for firing in launch.firings if firing.t > process.started), inf)
        return sum(call.op in ops and call.t <= until_s for call in process.calls)

    return max(map(work, processes), default=0)


def _reference(facts: LaunchFacts, baseline: History, name: str) -> dict[_Number, Any]:
    """With no fault the first launch may do all the work, and leave the later ones nothing to report.

    A relaunch of the same program is compared with the first of the series, which ran uninterrupted. The
    fault-free run's own relaunch resumes too, and so has any bug that resuming has.
    """
    launches, first = baseline.launches[: facts.launch.number], facts.first_of_series.launch.number - 1
    candidates = launches[first:] + launches[:first][::-1]
    if name == "weights":  # as trained, rather than as a launch with no step left has loaded them
        candidates.sort(key=lambda launch: not any(call.op == "step" for call in launch.calls))
    for launch in candidates:
        everyone = {_number(process): values_of(facts.scenario, process) for process in launch.last_attempts}
        if found := {key: values[name] for key, values in everyone.items() if name in values}:
            return found
    return {}


def _is_ambiguous(values: Values, name: str) -> bool:
    held = {(_number(process), canonical(value)) for process, value in values.held(name).items()}
    return len(held) > len({number for number, _ in held})


def _canonical(reference: dict[_Number, Any]) -> dict[_Number, str]:
    return {key: canonical(value) for key, value in reference.items()}


def _compare(values: Values, name: str, reference: dict[_Number, Any]) -> Results:
    held, wanted = values.held(name), _canonical(reference)
    # An elastic job can renumber its ranks. A value that all had in common still holds for them.
    common = set(wanted.values()) if len(wanted) > 1 and len(set(wanted.values())) == 1 else set()
    expected = {
        p: want for p in held if (want := wanted.get(_number(p), next(iter(common), None))) is not None
    }
    if lacking := [process for process in values.lacking(name) if _number(process) in reference]:
        yield values.missing("baseline", name, lacking)
    elif not expected:
        yield f"same_as_baseline had no value: no rank that has {quoted(name)} without faults survived"
    if differing := [process for process in expected if canonical(held[process]) != expected[process]]:
        without = reference.get(_number(differing[0]), next(iter(reference.values())))
        found = versions({process: held[process] for process in differing})
        message = f"{quoted(name)} is {found}, but {quoted(without)} without faults"
        yield values.finding("baseline", message, f"{name} differs", differing, [])
