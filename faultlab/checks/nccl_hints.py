"""The hints for waits that last too long because of how NCCL works. `hints` has the rules for all hints."""

from __future__ import annotations

from faultlab.checks.analysis import nccl
from faultlab.checks.analysis.blame import Diagnosis
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.history.model import Call, Wait
from faultlab.observe.sites import is_users, package_of
from faultlab.wording import at, call_at

TIME_THE_CONNECTION = (
    "NCCL connects in a group's first operation, and the group's timeout does not cover that. Pass "
    "`device_id=` to init_process_group, so that the ranks connect there, before any other work."
)


def instead_of(destroy: Call) -> str:
    """Return the remedy for a destroy_process_group() after an error. It works on gloo and on NCCL."""
    site = destroy.library or destroy.site
    if site and not is_users(site.file):
        return (
            f"That call is {package_of(site.file)}'s own. Catch the error around your training, print it, "
            "and call faultlab.recovery.forced_exit(1), which waits for no peer."
        )
    return (
        "Destroy the group only when the job has succeeded, and let an error end the process without that. "
        "To clean up after an error too, print it and call faultlab.recovery.forced_exit(1)."
    )


def _peer_in_destroy(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if (destroy := nccl.destroy_that_blocks(facts.launch, wait)) is None:
        return None
    text = (
        f"{destroy.process.name} was in destroy_process_group(){at(destroy.call.site, destroy.call.library)}"
    )
    why = "On NCCL that waits for the other ranks, so the launcher does not see the rank leave."
    if error := destroy.call.detail.get("after_error"):
        return f"{text}, with a {error} that it had not reported yet. {why} {instead_of(destroy.call)}"
    return f"{text}. {why} Have all ranks leave at the same step."


def _blocked_in_destroy(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if not (wait.op == "destroy" and wait.call.group and wait.call.group.is_queued):
        return None
    text = "On NCCL, destroy_process_group() waits for the other ranks on the host, and has no timeout. "
    if wait.call.detail.get("after_error"):
        return text + instead_of(wait.call)
    return text + "A barrier before it has one."


def _without_timeout(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if not nccl.lacks_timeout(wait):
        return None
    if nccl.is_connecting(wait):
        return TIME_THE_CONNECTION
    return (
        "TORCH_NCCL_BLOCKING_WAIT turns NCCL's watchdog off, and times only an explicit `work.wait()`. So "
        f"{call_at(wait.call)} has no timeout at all. Unset that variable."
    )


def _send_behind_receive(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if wait.op != "recv" or not nccl.is_watched(wait):
        return None
    for send in facts.order.counterparts(wait.call):
        if any(_holds_back(facts, call, send, wait.call) for call in send.process.calls):
            return (
                "Two ranks share one NCCL stream for their sends and receives, so each send waits behind the "
                "receive before it. Issue them together with `dist.batch_isend_irecv`."
            )
    return None


def _holds_back(facts: LaunchFacts, call: Call, send: Call, awaited: Call) -> bool:
    """Return whether `call` is a receive before `send`, whose own send comes only after `awaited`."""
    if call.op != "recv" or call.group is not send.group or call.t > send.t:
        return False
    own = facts.order.counterpart(call, awaited.process)
    return own is not None and own.t > awaited.t and call.detail.get("peer") == send.detail.get("peer")


def _watchdog_lingers(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if not nccl.has_lingered(wait, facts.blocked_s(wait, wait.start)):
        return None
    text = f"NCCL's watchdog reported the failure on {wait.process.name}, and the process lived on. "
    if not wait.call.backend.dumps_on_timeout:
        return text + "It ends no process if TORCH_NCCL_ASYNC_ERROR_HANDLING is 0 or 2."
    return text + (
        "It waits a minute for debug dumps, unless TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC is lower. If "
        "TORCH_NCCL_ASYNC_ERROR_HANDLING is 0 or 2, only the heartbeat monitor ends the process, after 8 min."
    )


CAUSES = (_peer_in_destroy, _blocked_in_destroy, _send_behind_receive, _without_timeout)
LAST_RESORTS = (_watchdog_lingers,)
