"""Describes what the search of an existing test has found, and what it could not try."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator

from faultlab.history.model import Call
from faultlab.protocol.points import path_of
from faultlab.report.text import one_line, tag
from faultlab.search.experiments import Bug, Rate, describe_rate
from faultlab.search.flakes.races import Race, race_in
from faultlab.search.flakes.runs import PytestRun
from faultlab.search.flakes.search import FlakeSearch, pytest_run
from faultlab.wording import at, counted, limit, source_text

_MOST_NOTES = 2


def replay_of(search: FlakeSearch, suspect: Bug) -> str:
    """Return the command that runs the test under a suspect's schedule."""
    test = search.job.test
    start = ["torchrun", f"--nproc-per-node={test.processes}", "-m"] if test.processes else []
    faults = (word for fault in suspect.experiment.faults for word in ("--fault-inject", fault.describe()))
    return shlex.join([*start, "pytest", test.name, *faults, *search.job.suite.sandbox.pytest_args()])


def describe_failure(search: FlakeSearch) -> list[str]:
    """Return the lines of a failure: the exception first, then the cause, and then what to type next."""
    assert search.shown
    find = search.planner.find
    lines = [f"{'flaky' if search.verdict == 'flaky' else 'fails with no fault'}: {search.shown.exception}"]
    if find and (race := race_in(pytest_run(find.run), search.planner.pauses)):
        lines += _race(race)
    if find:
        lines += _delay(search.planner.delay_s)
        cold = "; it also failed with real spawn" if find.cold else "; not confirmed with real spawn"
        lines.append(f"  with the schedule: {_rate(find.rate)}{cold}")
    lines.append(f"  {'without it' if find else 'alone, with no fault'}: {_rate(search.job.fault_free)}")
    if find:
        lines.append(f"  replay: {replay_of(search, find)}")
    elif search.job.why_only_cold:
        lines.append(f"  {search.job.why_only_cold}")
    elif search.verdict == "flaky":
        lines.append(f"  no schedule makes it certain; {coverage(search)}")
    return lines


def coverage(search: FlakeSearch) -> str:
    text = f"tried {search.planner.tried:,} of {counted(search.planner.planned, 'single pause')}"
    if search.planner.combined:
        text += f" and {counted(search.planner.combined, 'further schedule')}"
    if search.planner.missed and search.job.refusals:
        text += f"; {search.planner.missed:,} never fired, or the sandbox refused what the test then did"
    elif search.planner.missed:
        text += (
            f"; {search.planner.missed:,} never fired, as the test does not reach the same points in each run"
        )
    return text


def notes(search: FlakeSearch) -> Iterator[str]:
    if search.verdict != "searched" or not search.job.survey:
        return
    for suspect in search.planner.suspects[:_MOST_NOTES]:
        how = "but not with real spawn" if suspect.cold is False else "too few to tell"
        yield (
            f"failed in {suspect.rate.failures} of {counted(suspect.rate.runs, 'run')}, {how} "
            f"({suspect.symptom.message}): {replay_of(search, suspect)}"
        )
    if search.job.rests_on_forks:
        yield "it was run only with forks as ranks, which share one hash seed"
    if refusals := search.job.refusals:
        yield f"{counted(len(refusals), 'run')} proved nothing: {refusals[0]}"
    if search.planner.timed_out:
        pauses = counted(search.planner.timed_out, "pause")
        yield f"{pauses} made a wait time out, which does not count as flaky"
    if not (mode := search.job.mode).virtual_clock:
        yield f"it fails {'on the virtual clock' if mode.warm else 'as a fork'}, so its runs were slow"
    yield from findings(search.job.survey)
    yield from search.planner.examples.warnings
    if search.errors:
        yield f"faultlab broke in a run: {one_line(search.errors[0])}"


def findings(run: PytestRun) -> list[str]:
    """Return what faultlab's own checks say, apart from the exit status of pytest itself."""
    causes = [finding for finding in run.findings if not finding.consequence]
    of_ranks = [f for f in causes if f.check != "outcome" or any(p.role == "rank" for p in f.processes)]
    return [f"{tag(finding)}: {finding.message}" for finding in of_ranks[:_MOST_NOTES]]


def _rate(rate: Rate) -> str:
    if rate.failures in (0, rate.runs):
        return f"{rate.failures} of {counted(rate.runs, 'run')} failed"
    return describe_rate(rate.failures, rate.runs)


def _delay(delay_s: tuple[float, float] | None) -> list[str]:
    if not delay_s:
        return []
    passing, failing = (limit(float(f"{seconds:.2g}")) for seconds in delay_s)
    return [
        f"  a delay of {failing} there is enough" + (f", and one of {passing} is not" if delay_s[0] else "")
    ]


def _race(race: Race) -> Iterator[str]:
    firing = race.firing
    assert firing.call
    line = f"  {firing.process.name} was paused {race.when} {_action(firing.call)}"
    yield line + (f", which delayed {_action(race.late)}" if race.late else "")
    if race.early:
        other = race.early.process
        who = other.name if other.role == "rank" else "the launcher"
        if other is firing.process:
            who = "another thread"
        if race.early.t > (firing.until or math.inf):
            verb = "went ahead to"
        elif race.early.failure:
            verb = "meanwhile failed in"
        else:
            verb = "meanwhile got past" if race.early.done else "meanwhile got to"
        yield f"  {who} {verb} {_action(race.early)}"
    elif race.failed and (error := race.failed.error):
        yield f"  {race.failed.name} meanwhile failed at {source_text(error.site, error.library)}"


def _action(call: Call) -> str:
    if path := path_of(call.op):
        what = f"its {call.op.partition(':')[0]} of {one_line(os.path.basename(path), 60)}"
    else:
        what = call.op.rpartition(".")[2] if call.op.startswith("call:") else call.op
        what += f" #{call.nth}" if call.nth > 1 else ""
    return what if call.op == "exit" else what + at(call.site, call.library)
