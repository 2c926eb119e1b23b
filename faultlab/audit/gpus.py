"""Whether a job needs simulated GPUs. One that runs well without them is audited as it is."""

from __future__ import annotations

import re

from faultlab.audit.questions import clean
from faultlab.checks.analysis import gpus
from faultlab.history.model import Launch
from faultlab.protocol.points import OPERATIONS
from faultlab.runner.result import Run
from faultlab.system import linux

_NAMES_GPUS = re.compile(rb"cuda|nccl|accelerator", re.IGNORECASE)


def are_worth_trying(run: Run) -> bool:
    """After a fault-free run that had none: whether it failed, or did less than a training job does."""
    if run.scenario.gpus or run.verdict == "error":
        return False
    if not run.history.launches:  # the machine lacks its backend
        return run.verdict == "skip"
    launch = run.history.launches[0]
    has_met, has_operations, has_steps = _progress(launch)
    if gpus.lacked_gpu(launch.processes) or not (has_met and has_operations):
        return True
    files = {call.site.file for call in launch.calls if call.site}
    return not has_steps and any(_NAMES_GPUS.search(linux.read(file)) for file in files)


def why_needed(plain: Run, simulated: Run) -> str | None:
    """A note for the report. None if the job did no better with them."""
    if not simulated.history.launches:
        return None
    if not plain.history.launches:
        return _note(plain.reasons[0])
    without, launch = plain.history.launches[0], simulated.history.launches[0]
    if gpus.lacked_gpu(without.processes):
        return _note("the job fails without them")
    if simulated.verdict != "skip" and _progress(launch) <= _progress(without):
        return None
    if not any(finding.check in clean.FATAL for finding in plain.findings):
        return _note("without them the job exits 0 with its work undone, or its ranks train alone")
    # Or else a failure that comes and goes would be taken for a lack of GPUs.
    has_used_them = simulated.verdict == "skip" or any(p.simulates_nccl for p in launch.processes)
    return _note("the job fails without them") if has_used_them else None


def _note(reason: str) -> str:
    return f"the audit turned on `gpus: simulated`, as {reason}; pass `--gpus simulated` to save a run"


def _progress(launch: Launch) -> tuple[bool, bool, bool]:
    """Whether the ranks met in a group, communicated, and took an optimizer step."""
    ops = {call.op for call in launch.calls}
    has_met = any(group.size > 1 for group in launch.groups)
    return has_met, not ops.isdisjoint(OPERATIONS), "step" in ops
