"""Whether NCCL's watchdog ended a process. That is how NCCL reports an operation that failed."""

from __future__ import annotations

from faultlab.c10d.errors import WATCHDOG_LOG
from faultlab.checks.analysis.order import failed_wait
from faultlab.history.model import Call, Process, Wait
from faultlab.protocol.points import OPERATIONS

DUMP_S = 65.0  # by default the watchdog sleeps for a minute after a failure, and only then acts


def is_watched(wait: Wait) -> bool:
    """Whether it is for an operation of the real NCCL."""
    return wait.call.detail.get("backend") == "nccl"


def fatal_call(process: Process) -> Call | None:
    """The operation for which the watchdog aborted a process; None if it ended in any other way.

    A SIGABRT alone could be any crash. So an operation must be unfinished, and either the watchdog has
    said so in the output, or the operation is NCCL's and had outlasted its timeout.
    """
    end = process.exit
    if end is None or end.signal != "SIGABRT" or (process.leaving and process.leaving.how != "ordinary"):
        return None
    issued = (call for call in process.calls if call.op in OPERATIONS and not call.left_out)
    unfinished = [call for call in issued if call.done is None or failed_wait(call)]
    unfinished.sort(key=lambda call: not call.waits)  # a call with no wait may have ended unseen
    if overdue := next((call for call in unfinished if _was_overdue(call, end.t)), None):
        return overdue
    return unfinished[0] if unfinished and process.output.last_match(WATCHDOG_LOG) else None


def _was_overdue(call: Call, t: float) -> bool:
    members = call.group.members.values() if call.group and call.done is None else ()
    own = next((member for member in members if member.process is call.process), None)
    return own is not None and own.backend == "nccl" and bool(call.waits) and t - call.t >= own.timeout_s
