"""What the search of an existing test has found, or could not try."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator

from faultlab.history.model import Call
from faultlab.protocol.points import path_of
from faultlab.report.text import one_line
from faultlab.search.flakes.proof import Suspect
from faultlab.search.flakes.races import Race, race_in
from faultlab.search.flakes.runs import Result, Schedule
from faultlab.search.flakes.search import FlakeSearch
from faultlab.search.flakes.trials import Rate
from faultlab.search.outcomes import describe_rate
from faultlab.wording import at, counted, limit, source_text

_MOST_NOTES = 2


def replay_of(search: FlakeSearch, schedule: Schedule) -> str:
    test = search.test
    start = ["torchrun", f"--nproc-per-node={test.processes}", "-m"] if test.processes else []
    faults = (word for fault in schedule for word in ("--fault-inject", fault.describe()))
    return shlex.join([*start, "pytest", test.name, *faults, *search.sandbox.pytest_args()])


def describe_failure(search: FlakeSearch) -> list[str]:
    """The exception first, then the cause, then what to type next."""
    assert search.shown
    find = search.find
    lines = [f"{'flaky' if search.verdict == 'flaky' else 'fails with no fault'}: {search.shown.exception}"]
    if find and (race := race_in(find.result, search.schedules)):
        lines += _race(race)
    if find:
        lines += _delay(find)
        cold = "; it also failed with real spawn" if find.cold else "; not confirmed with real spawn"
        lines.append(f"  with the schedule: {_rate(find.rate)}{cold}")
    lines.append(f"  {'without it' if find else 'alone, with no fault'}: {_rate(search.trials.fault_free)}")
    if find:
        lines.append(f"  replay: {replay_of(search, find.schedule)}")
    elif search.verdict == "flaky":
        lines.append(f"  no schedule makes it certain; {coverage(search)}")
    return lines


def coverage(search: FlakeSearch) -> str:
    text = f"tried {search.tried:,} of {counted(search.planned, 'single pause')}"
    if search.combined:
        text += f" and {counted(search.combined, 'further schedule')}"
    if search.missed and search.trials.refusals:
        text += f"; {search.missed:,} never fired, or the sandbox refused what the test then did"
    elif search.missed:
        text += f"; {search.missed:,} never fired, as the test does not reach the same points in each run"
    return text


def notes(search: FlakeSearch) -> Iterator[str]:
    if search.verdict != "searched" or not search.own:
        return
    for suspect in search.suspects[:_MOST_NOTES]:
        how = "but not with real spawn" if suspect.cold is False else "too few to tell"
        yield (
            f"failed in {suspect.rate.failures} of {counted(suspect.rate.runs, 'run')}, {how} "
            f"({suspect.result.exception}): {replay_of(search, suspect.schedule)}"
        )
    if refusals := search.trials.refusals:
        yield f"{counted(len(refusals), 'run')} proved nothing: {refusals[0]}"
    if search.tripped:
        yield f"{counted(search.tripped, 'pause')} made a wait time out, which does not count as flaky"
    if not (mode := search.trials.mode).virtual_clock:
        yield f"it fails {'on the virtual clock' if mode.warm else 'as a fork'}, so its runs were slow"
    yield from findings(search.own)
    yield from search.examples.warnings
    yield from (f"faultlab broke in a run: {one_line(error)}" for error in search.trials.errors[:1])


def findings(result: Result) -> list[str]:
    """What faultlab's own checks say. pytest's exit status is no news."""
    causes = [finding for finding in result.run.findings if not finding.consequence]
    of_ranks = [f for f in causes if f.check != "outcome" or any(p.role == "rank" for p in f.processes)]
    return [f"{finding.check}: {finding.message}" for finding in of_ranks[:_MOST_NOTES]]


def _rate(rate: Rate) -> str:
    if rate.failures in (0, rate.runs):
        return f"{rate.failures} of {counted(rate.runs, 'run')} failed"
    return describe_rate(rate.failures, rate.runs)


def _delay(find: Suspect) -> list[str]:
    if not find.delay_s:
        return []
    passing, failing = (limit(float(f"{seconds:.2g}")) for seconds in find.delay_s)
    return [
        f"  a delay of {failing} there is enough"
        + (f", and one of {passing} is not" if find.delay_s[0] else "")
    ]


def _race(race: Race) -> Iterator[str]:
    firing = race.firing
    assert firing.call
    line = f"  {firing.process.name} is late {race.when} {_action(firing.call)}"
    yield line + (f", and so for {_action(race.late)}" if race.late else "")
    if race.early:
        other = race.early.process
        who = (
            "another thread"
            if other is firing.process
            else other.name
            if other.role == "rank"
            else "the launcher"
        )
        verb = "fails in" if race.early.failure else "gets past" if race.early.done else "gets to"
        is_later = race.early.t > (firing.until or math.inf)
        yield f"  {who} {'goes ahead to' if is_later else f'meanwhile {verb}'} {_action(race.early)}"
    elif race.failed and (error := race.failed.error):
        yield f"  {race.failed.name} meanwhile fails at {source_text(error.site, error.library)}"


def _action(call: Call) -> str:
    if path := path_of(call.op):
        what = f"its {call.op.partition(':')[0]} of {one_line(os.path.basename(path), 60)}"
    else:
        what = call.op.rpartition(".")[2] if call.op.startswith("call:") else call.op
        what += f" #{call.nth}" if call.nth > 1 else ""
    return what if call.op == "exit" else what + at(call.site, call.library)
