"""What a job's history shows of its design, so that a question gives the right remedy and line.

A remedy never advises what the job already does. These functions find out what that is.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from faultlab.audit import symptoms
from faultlab.audit.profile import Profile
from faultlab.checks.analysis.blame import stack_site
from faultlab.grouping import grouped
from faultlab.history.model import Call, Launch
from faultlab.protocol.events import Site
from faultlab.runner.result import Run
from faultlab.search.experiments import Symptom
from faultlab.wording import describe_ranks, exit_text, source_text


def blaming(symptom: Symptom, site: Site | None, library: Site | None = None) -> Symptom:
    """Return the symptom with this line to change."""
    findings = [replace(finding, site=site, library=library) for finding in symptom.findings[:1]]
    return replace(symptom, site=source_text(site, library), findings=(*findings, *symptom.findings[1:]))


def flag_reduction(profile: Profile) -> Call | None:
    """Return an all_reduce that the job makes in every step, and that looks like a vote on a flag."""
    steps = len(profile.main_loop.highest) if profile.main_loop else 0
    votes = grouped(filter(_is_vote, profile.launch.calls), lambda call: (call.process, call.site))
    return next((calls[0] for calls in votes if len(calls) >= steps), None)


def _is_vote(call: Call) -> bool:
    detail = call.detail
    if call.op != "all_reduce" or detail.get("native") or sum(map(prod, detail.get("shapes", ()))) != 1:
        return False
    return "float" not in detail.get("dtype", "") or detail.get("reduce") in ("MAX", "MIN")


def dropped_status(launch: Launch) -> str | None:
    """Return the remedy for a command that exited 0 although one of its ranks did not."""
    for rank in launch.last_attempts if launch.commands else ():
        if rank.exit and not rank.exit.ended_as and (rank.exit.code or rank.exit.signal):
            return (
                f"The command exited 0 although {describe_ranks([rank])} {exit_text(rank.exit)}. Have the "
                "script or process that starts the ranks check their statuses, and pass a failure on."
            )
    return None


def never_ending(run: Run) -> Iterator[Symptom]:
    """Find a job that never ends. If a survivor lingers outside any wait, as in a loop, blame that line."""
    launch = symptoms.faulty_launch(run)
    victims = {target for firing in launch.firings for target in firing.targets}
    waiting = {wait.process for wait in launch.waits if wait.end is None}
    lingering = [p for p in launch.ranks if p not in victims and p not in waiting and p.stacks]
    site = next(filter(None, map(stack_site, lingering)), None)
    for symptom in symptoms.never_ending(run):
        yield blaming(symptom, site) if site else symptom
