"""Known causes that lie well before a finding: in an earlier launch or attempt, or spread over a run."""

from __future__ import annotations

import re
from collections.abc import Sequence

from faultlab.checks.analysis import gpus
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Process
from faultlab.protocol.points import counts_bytes, path_of
from faultlab.wording import at, listed, rank_numbers

_WORKER_TERMINATED = re.compile(r"DataLoader worker .* killed by signal: Terminated")
_MANY_GROUPS = 5  # of the same members, from one line


def final_hint(all_facts: Sequence[LaunchFacts], finding: Finding) -> str | None:
    """`all_facts` ends with the finding's own."""
    if not all_facts[-1].scenario.gpus and gpus.lacked_gpu(finding.processes):
        return gpus.HINT
    return finding.hint or _aftermath_hint(all_facts, finding)


def _aftermath_hint(all_facts: Sequence[LaunchFacts], finding: Finding) -> str | None:
    errors = [process.error for process in finding.processes if process.error]
    crashed = finding.check == "outcome" and any(not error.origin for error in errors)
    too_much = finding.value_problem == "too_high"
    if too_much or (crashed and any("Too many open files" in error.message for error in errors)):
        return next(filter(None, map(_piled_groups, finding.processes)), None)
    if crashed and any(_WORKER_TERMINATED.match(error.message) for error in errors):
        return (
            "SIGTERM reaches the DataLoader's workers too, and torch raises as soon as one has died. "
            "Ignore SIGTERM in `worker_init_fn`, so that the rank can save first."
        )
    return _torn_files(all_facts, finding) if crashed else None


def _torn_files(all_facts: Sequence[LaunchFacts], finding: Finding) -> str | None:
    started = min(process.started for process in finding.processes)
    files = {
        path_of(firing.call.op) or "": firing.call.detail.get("mode")
        for facts in all_facts
        for firing in facts.launch.firings
        if firing.call and counts_bytes(firing.call.op) and firing.process in firing.targets
        if facts.fault(firing).makes_victim and facts.fault(firing).bytes is not None
        if facts is not all_facts[-1] or firing.t < started
    }
    if not files:
        return None
    if set(files.values()) == {"replace"}:
        return (
            f"A fault had kept {listed(list(files))} from being saved. If the checkpoint failed to load "
            "without it, write the whole folder under another name, and move it into place with os.replace."
        )
    return (
        f"A fault had cut short the writing of {listed(list(files))}. If that is what failed to load, write "
        "under another name, and move the file into place with os.replace."
    )


def _piled_groups(process: Process) -> str | None:
    destroyed = {call.group for call in process.calls if call.op == "destroy"}
    made = [(call.site, call.group) for call in process.calls if call.op == "new_group"]
    kept = [(site, tuple(group.ranks)) for site, group in made if group and group not in destroyed]
    most = max(grouped(kept, lambda one: one), key=len, default=[])
    if len(most) < _MANY_GROUPS:
        return None
    site, ranks = most[0]
    return (
        f"new_group{at(site)} made {len(most)} groups of {rank_numbers(ranks)}, and none was destroyed "
        "on its own. torch keeps each, with its sockets and threads, until destroy_process_group(group)."
    )
