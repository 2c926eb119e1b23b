"""What a recovery cost."""

from __future__ import annotations

from collections.abc import Sequence

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import Recovery
from faultlab.history.model import Process
from faultlab.protocol.points import COLLECTIVES
from faultlab.training.job import Job, has_succeeded
from faultlab.training.judging import comparison_of, has_restarted


def steps_lost(job: Job) -> int:
    """Of those that every rank had completed. One that only some had is not lost, as it was never whole."""
    return sum(min(attempt.lost.values()) for attempt in job.attempts[1:])


def recovery_of(all_facts: Sequence[LaunchFacts]) -> Recovery | None:
    """None unless a relaunch or a restart followed a harmful fault."""
    if not all_facts or (fault_s := _fault_s(all_facts)) is None:
        return None
    last = all_facts[-1]
    working_s = _working_again_s(last)
    seconds = None if working_s is None else working_s - fault_s
    comparison = comparison_of(last) if last.baselines and last.launch.records_state else ""
    if (
        isinstance(comparison, str)
        or seconds is None
        or not (comparison.job.attempts and comparison.job.has_loop)
    ):
        return Recovery(None, seconds, None)
    inherited = comparison.job.attempts[-1].inherited
    return Recovery(steps_lost(comparison.job), seconds, max(map(len, inherited.values())))


def _newest_ranks(facts: LaunchFacts) -> list[Process]:
    newest = max((process.attempt for process in facts.launch.ranks), default=1)
    return [process for process in facts.launch.ranks if process.attempt == newest]


def _fault_s(all_facts: Sequence[LaunchFacts]) -> float | None:
    """In the last launch's time, as if that had begun as soon as the one before was over."""
    last = all_facts[-1]
    if has_restarted(last) and (harm := last.latest_harm(min(p.started for p in _newest_ranks(last)))):
        return harm.t
    if len(all_facts) > 1 and (harm := all_facts[-2].latest_harm()):
        return harm.t - all_facts[-2].launch.end
    return None


def _working_again_s(facts: LaunchFacts) -> float | None:
    """When the last attempt completed its first step, or finished with none left to do."""
    ranks, succeeded = _newest_ranks(facts), has_succeeded(facts.launch)
    for ops in ({"step"}, COLLECTIVES if succeeded else ()):
        firsts = [
            next((c.done for c in p.calls if c.op in ops and c.done and not c.parent), None) for p in ranks
        ]
        if any(firsts):
            return max(filter(None, firsts))
    return facts.launch.end if succeeded else None
