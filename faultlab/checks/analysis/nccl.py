"""Recognizes what NCCL has done to a process, whether NCCL was real or simulated."""

from __future__ import annotations

from faultlab.c10d import backends
from faultlab.c10d.errors import MONITOR_LOG, WATCHDOG_LOG
from faultlab.checks.analysis.order import failed_wait
from faultlab.history.model import Call, Launch, Process, Wait
from faultlab.protocol.points import OPERATIONS

_REACTION_S = 5.0  # A watchdog that ends a process at once needs less than this.


def is_real(wait: Wait) -> bool:
    """Return whether a wait is for an operation on a GPU."""
    return wait.call.backend.is_queued and "backend" in wait.call.detail


def is_watched(wait: Wait) -> bool:
    return wait.op in OPERATIONS and wait.call.backend.is_queued


def reaction_s(wait: Wait) -> float:
    """Return how long a wait may last beyond its timeout, with NCCL's default settings."""
    if not is_watched(wait):
        return 0.0
    return _REACTION_S + (backends.DUMP_SLEEP_S if wait.call.backend.dumps_on_timeout else 0.0)


def has_lingered(wait: Wait, blocked_s: float) -> bool:
    """Return whether a wait went on although the watchdog had reported its timeout."""
    is_overdue = is_watched(wait) and wait.timeout_s and blocked_s >= wait.timeout_s + _REACTION_S
    return bool(is_overdue and wait.process.output.last_match(WATCHDOG_LOG))


def lacks_timeout(wait: Wait) -> bool:
    return is_watched(wait) and wait.timeout_s is None


def has_blocking_wait(wait: Wait) -> bool:
    member = wait.call.member
    return member is not None and member.has_blocking_wait


def is_connecting(wait: Wait) -> bool:
    """Return whether a wait has no timeout only because NCCL connects in that operation."""
    return lacks_timeout(wait) and not has_blocking_wait(wait)


def destroy_that_blocks(launch: Launch, wait: Wait) -> Wait | None:
    """Return the wait of a peer that went to destroy its groups, and so never came to this operation."""
    if not (is_watched(wait) and wait.call.group) or wait.ended == "completed":
        return None
    halfway = (wait.start + launch.seen_until(wait)) / 2
    peers = (member.process for member in wait.call.group.members.values())
    destroys = (
        other for peer in peers for call in peer.calls if call.op == "destroy" for other in call.waits
    )
    return next((other for other in destroys if other.start < halfway < launch.seen_until(other)), None)


def ended_by_monitor(process: Process) -> bool:
    return _was_aborted(process) and bool(process.output.last_match(MONITOR_LOG))


def watchdog_call(process: Process) -> Call | None:
    """Return the operation for which NCCL aborted a process, or None if it ended otherwise.

    NCCL reports a failed operation with SIGABRT, but a SIGABRT alone could be any crash. So an operation must
    be unfinished, and either the watchdog has said so in the output, or the operation is NCCL's and had
    outlasted its timeout.
    """
    if not (process.exit and _was_aborted(process)):
        return None
    issued = (call for call in process.calls if call.op in OPERATIONS and not call.left_out)
    unfinished = [call for call in issued if call.done is None or failed_wait(call)]
    unfinished.sort(key=lambda call: not call.waits)  # A call with no wait may have ended unobserved.
    if overdue := next((call for call in unfinished if _was_overdue(call, process.exit.t)), None):
        return overdue
    return unfinished[0] if unfinished and process.output.last_match(WATCHDOG_LOG) else None


def _was_aborted(process: Process) -> bool:
    is_forced = process.leaving and process.leaving.how != "ordinary"
    return process.exit is not None and process.exit.signal == "SIGABRT" and not is_forced


def _was_overdue(call: Call, t: float) -> bool:
    member = call.member
    if member is None or call.done is not None or not call.waits or lacks_timeout(call.waits[-1]):
        return False
    is_on_gpu = all(backend.is_queued for backend in backends.listed_in(member.backend or "gloo"))
    return is_on_gpu and t - call.t >= member.timeout_s
