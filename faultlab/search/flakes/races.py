"""Names the two lines that race: where a rank was paused, and what another thread did meanwhile."""

from __future__ import annotations

from typing import NamedTuple

from faultlab.history.model import Call, Firing, Launch, Process
from faultlab.observe.sites import is_users
from faultlab.protocol.existing_tests import LOOK_UP, SLEEP
from faultlab.protocol.points import path_of
from faultlab.search.flakes.happens_before import HappensBefore, thread_of
from faultlab.search.flakes.leads import Kind, Lead, leads_in
from faultlab.search.flakes.pauses import Pauses
from faultlab.search.flakes.runs import PytestRun


class Race(NamedTuple):
    firing: Firing
    when: str
    late: Call | None  # The pause delayed this call, which is not the paused point itself.
    early: Call | None  # This call overtook it.
    failed: Process | None = None  # If no such call is known, this rank raised an error meanwhile.
    check: Call | None = None  # The paused thread had made this check, which was out of date when it went on.
    has_failed_call: bool = False  # The two calls are on one file, and one of them has failed.


def race_in(run: PytestRun, pauses: Pauses) -> Race | None:
    """Explain the pause that ended last in a failed run. The best evidence is a lead."""
    launch = run.launch
    firing = max(reversed(launch.firings), key=lambda firing: firing.until or launch.end, default=None)
    if not (firing and (paused := firing.call)):
        return None
    fault, order = run.scenario.faults[firing.index], HappensBefore(launch)
    until = firing.until or launch.end
    others = [call for call in launch.calls if thread_of(call) != thread_of(paused) and call.parent is None]
    # A peer may leave a collective after the paused rank has, but it was not ahead of that rank there.
    met = (wait.end for wait in launch.waits if wait.process is firing.process and wait.call.group)
    met_t = max((end for end in met if end and end <= firing.t), default=0.0)
    unordered = [c for c in others if not (order.orders(c, paused) or (c.group and c.t <= met_t))]
    meanwhile = [call for call in unordered if call.t <= until]

    if found := _overtaken(leads_in(launch, order), paused, firing, until):
        delayed, overtaking, check = found
        late, has_failed = None if delayed is paused else delayed, bool(delayed.failure or overtaking.failure)
        return Race(firing, fault.when, late, overtaking, check=check, has_failed_call=has_failed)
    due = pauses.calls_due(fault, paused.process)  # The rank may have been ended before it got to these.
    for lead in pauses.leads:
        if lead.first in due and (early := next((c for c in meanwhile if _is_same(c, lead.second)), None)):
            return Race(firing, fault.when, None if _is_same(paused, lead.first) else lead.first, early)
    late = next((call for call in due if path_of(call.op)), None) if not path_of(paused.op) else None
    failed = [rank for rank in launch.ranks if rank.error and rank.error.site and not rank.error.origin]
    if failed and paused.process not in failed:
        return Race(firing, fault.when, late, None, failed[0])
    # An idle rank, as in a Pool, can only be first to the next piece of work.
    afterwards = (call for call in unordered if call.process.role == "rank" and call.t > until)
    return Race(firing, fault.when, late, _most_telling(launch, meanwhile, firing) or next(afterwards, None))


def _overtaken(
    leads: list[Lead], paused: Call, firing: Firing, until: float
) -> tuple[Call, Call, Call | None] | None:
    """Return a call that the pause delayed, the call that overtook it, and the check that it rested on."""
    pairs = []
    for lead in leads:
        for late, early in ((lead.second, lead.first), (lead.first, lead.second)):
            is_delayed = thread_of(late) == thread_of(paused) and (late is paused or late.t >= firing.t)
            if is_delayed and early.t <= until:
                pairs.append(
                    (not (late.failure or early.failure), early.op == LOOK_UP, lead.kind, late, early)
                )
    if not pairs:
        return None
    *_, late, early = min(pairs, key=lambda pair: pair[:3])
    checks = (lead.check for lead in leads if lead.kind is Kind.CHECK_THEN_ACT and lead.first is late)
    return late, early, next(checks, None)


def _is_same(call: Call, in_survey: Call) -> bool:
    """Return whether a call is the one that the same rank made in the survey. File names may differ."""
    return (call.process.name, call.op.partition(":")[0], str(call.site)) == (
        in_survey.process.name,
        in_survey.op.partition(":")[0],
        str(in_survey.site),
    )


def _most_telling(launch: Launch, meanwhile: list[Call], firing: Firing) -> Call | None:
    """Choose the call that best shows what went on during a pause, if nothing names a file or key.

    Another thread of the paused rank shares its memory, so it comes first if that rank has failed.
    """
    ongoing = [call for call in meanwhile if (call.done or launch.end) >= firing.t]
    of_ranks = [call for call in ongoing if call.process.role == "rank"]
    if firing.process.error and not firing.process.error.origin:
        of_ranks = [call for call in of_ranks if call.process is firing.process] or of_ranks
    in_users_code = [
        call
        for call in of_ranks or meanwhile
        if call.site and is_users(call.site.file) and call.op not in ("start", "exit")
    ]
    sleeps = [call for call in in_users_code if call.op == SLEEP]
    return next(reversed(sleeps or in_users_code or of_ranks), None)
