"""The `baseline` check: a value named in `same_as_baseline` differs from its value in a fault-free run.

The comparison proves something only if the fault-free runs ended well, did the whole job, and agree with each
other. Otherwise the run is invalid.
"""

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

_Number = tuple[int, int | None]  # launcher and rank

_STEP = frozenset({"step"})


def check(facts: LaunchFacts) -> Results:
    if not (facts.ran_as_written and facts.expect.same_as_baseline):
        return
    runs = fault_free_runs(facts.baselines, facts.launch.number, _all_ranks_ended_cleanly)
    if isinstance(runs, Untested):
        yield _no_baseline(runs.message, runs.code)
        return
    if any(_did_too_little(facts, baseline) for baseline in facts.baselines):
        yield _no_baseline(
            "a fault-free run did less than half of this one's work, as if it had resumed from this one's "
            "checkpoint; keep checkpoints in ${workdir}"
        )
        return
    values = Values(facts)
    for name in facts.expect.same_as_baseline:
        first, *others = (_reference(facts, baseline, name) for baseline in facts.baselines)
        if why := why_incomparable(name, first.values()):
            yield _no_baseline(why)
        elif _is_ambiguous(values, name):
            yield Untested(
                "ambiguous-ranks",
                "same_as_baseline cannot pair the ranks: two jobs below one command share rank numbers and "
                f"differ in {quoted(name)}; list each job as a `command` of its own",
            )
        elif any(canonical(other) != canonical(first) for other in others):
            yield Untested(
                "unusable-baseline", f"two fault-free runs disagree on {quoted(name)}; seed the program"
            )
        elif not first:
            yield _no_baseline(f"a fault-free run has no {quoted(name)}")
        else:
            yield from _compare(values, name, first)


def _no_baseline(why: str, code: str = "unusable-baseline") -> Untested:
    return Untested(code, f"same_as_baseline had nothing to compare with: {why}")


def _number(process: Process) -> _Number:
    """Return the key that pairs a rank across runs: its number at the end, whichever attempts led there."""
    return process.launcher or 0, process.rank


def _all_ranks_ended_cleanly(launch: Launch) -> bool:
    """Look only at the ranks, because the values come from them and not from their command."""
    ranks = launch.last_attempts
    return launch.finished and all(r.was_cut_off or (r.exit and is_clean(r, r.exit)) for r in ranks)


def _did_too_little(facts: LaunchFacts, baseline: History) -> bool:
    """Return whether a fault-free run did less than half as many steps or collectives as this run.

    After a restart only steps count, because recovering takes collectives of its own.
    """
    launches = [each.launch for each in facts.so_far]
    fault_free = baseline.launches[: facts.launch.number]
    first_attempts = [process for process in launches[0].ranks if process.attempt == 1]
    steps = max(_most_work(launch, launch.ranks, _STEP) for launch in launches)
    collectives = _most_work(launches[0], first_attempts, COLLECTIVES)
    return any(
        done > 2 * sum(_most_work(launch, launch.ranks, ops) for launch in fault_free)
        for done, ops in ((steps, _STEP), (collectives, COLLECTIVES))
    )


def _most_work(launch: Launch, processes: list[Process], ops: frozenset[str]) -> int:
    """Return the most calls of these kinds that any process made before the first fault in its lifetime."""

    def work(process: Process) -> int:
        until_s = next((firing.t for firing in launch.firings if firing.t > process.started), inf)
        return sum(call.op in ops and call.t <= until_s for call in process.calls)

    return max(map(work, processes), default=0)


def _reference(facts: LaunchFacts, baseline: History, name: str) -> dict[_Number, Any]:
    """Return a value of a fault-free run by rank, from the launch that corresponds best to this one.

    With no fault, the first launch may do all the work and leave the later ones nothing to report. A relaunch
    of the same program is compared with the first launch of the series, which ran uninterrupted. The
    fault-free run's own relaunch resumes too, and so shares any bug in resuming.
    """
    launches, first = baseline.launches[: facts.launch.number], facts.first_of_series.launch.number - 1
    candidates = launches[first:] + launches[:first][::-1]
    if name == "weights":  # Prefer a launch that trained the weights to one that only loaded them.
        candidates.sort(key=lambda launch: not any(call.op == "step" for call in launch.calls))
    for launch in candidates:
        everyone = {_number(process): values_of(facts.scenario, process) for process in launch.last_attempts}
        if found := {key: values[name] for key, values in everyone.items() if name in values}:
            return found
    return {}


def _is_ambiguous(values: Values, name: str) -> bool:
    held = {(_number(process), canonical(value)) for process, value in values.held(name).items()}
    return len(held) > len({number for number, _ in held})


def _compare(values: Values, name: str, reference: dict[_Number, Any]) -> Results:
    held, wanted = values.held(name), {number: canonical(value) for number, value in reference.items()}
    # An elastic job can renumber its ranks. A value that all had in common still holds for them.
    distinct = set(wanted.values())
    common = distinct.pop() if len(wanted) > 1 and len(distinct) == 1 else None
    expected = {p: wanted.get(_number(p), common) for p in held if common or _number(p) in wanted}
    if lacking := [process for process in values.lacking(name) if _number(process) in reference]:
        yield values.missing("baseline", name, lacking)
    elif not expected:
        message = f"same_as_baseline had no value: no rank that has {quoted(name)} without faults survived"
        yield Untested("nothing-to-check", message)
    if differing := [process for process in expected if canonical(held[process]) != expected[process]]:
        without = reference.get(_number(differing[0]), next(iter(reference.values())))
        found = versions({process: held[process] for process in differing})
        message = f"{quoted(name)} is {found}, but {quoted(without)} without faults"
        yield values.facts.finding(
            "baseline",
            message,
            kind=f"{name} differs",
            code="differs-from-baseline",
            processes=differing,
            may_follow=True,
        )
