"""The deadlines that passed while something was still waiting. The others would only be noise."""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.checks.analysis.delays import within_start
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.unblock import overdue
from faultlab.history.model import Process
from faultlab.report.moments import Moment
from faultlab.wording import limit


def deadlines(facts: LaunchFacts) -> Iterator[Moment]:
    launch, expect = facts.launch, facts.expect
    for wait in launch.waits:
        end = facts.end_of(wait)
        if wait.timeout_s is not None and end - wait.start >= wait.timeout_s:
            yield from _passed("timeout", wait.process, wait.start, wait.timeout_s, end)
    if (allowed_s := expect.unblocked_within) is not None:
        for wait, since, _ in overdue(facts, allowed_s):
            yield from _passed("unblocked_within", wait.process, since, allowed_s, facts.end_of(wait))
    for abort in launch.aborts:
        end = max(map(facts.end_of, abort.waits), default=0.0)
        yield from _passed("abort_within", abort.process, abort.t, expect.abort_within, end)
    for rank, asked in facts.asked.items():
        if asked.within is not None and (start := within_start(facts, rank, asked.within)):
            yield from _passed("within", rank, start.t, asked.within, facts.gone_at(rank))


def _passed(name: str, process: Process, since: float, allowed_s: float, end: float) -> Iterator[Moment]:
    """Checks count on past an early verdict, but the time axis ends with the process."""
    if since + allowed_s <= min(end, process.exit.t if process.exit else end):
        yield Moment(since + allowed_s, "deadline", process, f"{name} {limit(allowed_s)}")
