"""Recognizes known causes of a failure, and says what to do about them.

A hint is given only if the history holds its evidence, it never advises what the history shows that the
program did, and it never changes a verdict or a culprit. There are three groups of hints.
`final_hint` looks for causes that lie well before a finding, such as in an earlier launch.
`clash_hint` explains mismatched operations. `hint` explains a wait that failed or lasted too long.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from math import inf

from faultlab.c10d.errors import is_connect_timeout, is_lost_connection
from faultlab.c10d.wrappers import WRAPPERS
from faultlab.checks import nccl_hints
from faultlab.checks.analysis import gpus
from faultlab.checks.analysis.blame import Diagnosis
from faultlab.checks.analysis.blockers import is_gone, stale_read, store_host
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.analysis.order import failed_wait
from faultlab.checks.analysis.stray_calls import Stray, in_background
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Call, Process, Wait
from faultlab.observe.sites import package_of
from faultlab.protocol.points import CREATIONS, OPERATIONS, counts_bytes, path_of
from faultlab.wording import (
    AGREE_ON_FLAG,
    at,
    call_at,
    call_name,
    describe_ranks,
    limit,
    listed,
    quoted,
    rank_numbers,
)

_WORKER_TERMINATED = re.compile(r"DataLoader worker .* killed by signal: Terminated")
_MANY_GROUPS = 5  # A program has little reason to keep this many groups of the same ranks from one line.


def final_hint(facts: LaunchFacts, finding: Finding) -> str | None:
    """Return the hint that a finding is reported with."""
    if not facts.scenario.gpus and gpus.lacked_gpu(finding.processes):
        return gpus.HINT
    if finding.hint:
        return finding.hint
    errors = [process.error for process in finding.processes if process.error]
    crashed = finding.check == "outcome" and any(not error.origin for error in errors)
    too_much = finding.value_problem == "too_high"
    if too_much or (crashed and any("Too many open files" in error.message for error in errors)):
        return next(filter(None, map(_piled_groups, finding.processes)), None)
    if crashed and any(_WORKER_TERMINATED.match(error.message) for error in errors):
        return (
            "torchrun sends SIGTERM to the DataLoader's workers too, and torch raises once one has died. "
            "Ignore SIGTERM in `worker_init_fn`, so that the rank can save first."
        )
    return _torn_files(facts, finding) if crashed else None


def _torn_files(last: LaunchFacts, finding: Finding) -> str | None:
    started = min(process.started for process in finding.processes)
    files = {
        path_of(firing.call.op) or "": firing.call.detail.get("mode")
        for facts in last.so_far
        for firing in facts.launch.firings
        if firing.call and counts_bytes(firing.call.op) and firing.process in firing.targets
        if facts.fault(firing).makes_victim and facts.fault(firing).bytes is not None
        if facts is not last or firing.t < started
    }
    if not files:
        return None
    if rename := _rename_of(last, files):
        return (
            f"A fault had cut short the writing of {listed(list(files))}, which the job renames"
            f"{at(rename.site, rename.library)} once it is whole. If that is what failed to load, have the "
            "loader pass over such temporary names."
        )
    if set(files.values()) == {"replace"}:
        return (
            f"A fault had kept {listed(list(files))} from being saved. If the checkpoint failed to load "
            "without it, write the whole folder under another name, and move it into place with os.replace."
        )
    return (
        f"A fault had cut short the writing of {listed(list(files))}. If that is what failed to load, write "
        "under another name, and move the file into place with os.replace."
    )


def _rename_of(last: LaunchFacts, paths: Iterable[str]) -> Call | None:
    """Return a call by which the job moved one of these files, or its folder, into place at another time."""
    ops = {f"rename:{name}" for path in paths for name in (path, os.path.dirname(path))}
    return next((call for facts in last.so_far for call in facts.launch.calls if call.op in ops), None)


def _piled_groups(process: Process) -> str | None:
    destroyed = {call.group for call in process.calls if call.op == "destroy"}
    made = [(call.site, call.group) for call in process.calls if call.op == "new_group"]
    kept = [(site, tuple(group.ranks)) for site, group in made if group and group not in destroyed]
    most = max(grouped(kept, lambda site_and_ranks: site_and_ranks), key=len, default=[])
    if len(most) < _MANY_GROUPS:
        return None
    site, ranks = most[0]
    return (
        f"new_group{at(site)} made {len(most)} groups of {rank_numbers(ranks)}, and none was destroyed "
        "on its own. torch keeps each, with its sockets and threads, until destroy_process_group(group)."
    )


ONLY_SET_A_FLAG = (
    "A signal handler runs wherever its rank happens to be, and only on the ranks that got the signal. "
    f"Let it only set a flag. {AGREE_ON_FLAG}"
)


def end_the_others(facts: LaunchFacts, failed: Process, held: Process) -> str:
    """Return the remedy for a job that goes on waiting for one rank after another has failed."""
    top_of = facts.launch.top_of
    if facts.scenario.scheduled_by == "slurm" and top_of(failed) is not top_of(held):
        return (
            "srun waits for all its tasks even after one has failed, unless the cluster sets KillOnBadExit. "
            "Give it `--kill-on-bad-exit=1`."
        )
    return "Have the script or process that starts the ranks end the others as soon as one has failed."


_UNWRAP = "To run the model on only some ranks, call `model.module` in place of the DDP wrapper."
_SAVE_ON_ONE = "Call it on every rank, and keep only the writing of the file on one."
_WRAPPER_REMEDIES = {
    "ddp-buffers": _UNWRAP,
    "ddp-forward": _UNWRAP,
    "ddp-init": "Construct the wrapper on every rank, or leave a model that only some ranks use unwrapped.",
    "sync-batch-norm": "It communicates only in training mode, so call `model.eval()` first.",
    "fsdp-state-dict": _SAVE_ON_ONE,
    "fsdp-optim-state": _SAVE_ON_ONE,
    "fsdp-forward": "Each rank holds only a shard of the weights, so run the forward pass on every rank.",
    "checkpoint": "Call it on every rank, or pass `no_dist=True` to save or load on one.",
}


def clash_hint(
    calls: Sequence[Call], stray: Stray | None = None, *, are_unrelated: bool = True
) -> str | None:
    """Return a hint for mismatched operations, given the call of each member.

    Calls are unrelated if they differ in more than an argument, so that they were never meant to meet.
    """
    if 0 < sum("handler" in call.detail for call in calls) < len(calls):
        return ONLY_SET_A_FLAG
    if stray:
        return stray_hint(stray)
    return (_two_threads(calls) or _uneven_steps(calls)) if are_unrelated else None


def stray_hint(stray: Stray) -> str:
    """Explain a collective that only some ranks make, and say how to avoid it if a wrapper issued it."""
    call, name = stray.call, stray.call.detail.get("by", "")
    text = f"Only {describe_ranks(stray.processes)} got to {stray.line}. "
    if name in WRAPPERS:
        text += f"The {call.op} there is {WRAPPERS[name].what}, and needs every rank of the group. "
    elif call.library:
        text += f"There {package_of(call.library.file)} issues {call.op}, which needs every rank. "
    text += _WRAPPER_REMEDIES.get(name, "Make that call on every rank of the group, or on none.")
    if not stray.is_certain:
        text += " If all ranks are meant to get there, check that they have equally many batches."
    return text


def _two_threads(calls: Sequence[Call]) -> str | None:
    background = list(filter(in_background, calls))
    if len(background) in (0, len(calls)) or any(call.detail.get("native") for call in background):
        return None  # autograd has threads of its own, but the main thread waits for them.
    first = background[0]
    return (
        f"The {first.op} of {first.process.name} came from a background thread. Threads that share a group "
        "reach it in a different order on each rank: give that thread a group of its own."
    )


def _uneven_steps(calls: Sequence[Call]) -> str | None:
    training = [call for call in calls if call.op == "all_reduce" and call.detail.get("native")]
    others = [call for call in calls if not call.detail.get("native")]
    if not training or not others or not all(map(_has_reduced_gradients, others)):
        return None
    text = (
        f"DDP was reducing gradients on {describe_ranks(call.process for call in training)}, and not on "
        f"{describe_ranks(call.process for call in others)}. "
    )
    if any(earlier.detail.get("by") == "join" for call in calls for earlier in call.process.calls):
        return text + "join() stands in only for DDP's own collectives, so issue no other inside it."
    return text + "If the ranks have unequal numbers of batches, train inside `with model.join():`."


def _has_reduced_gradients(call: Call) -> bool:
    earlier = (other for other in call.process.calls if other.t < call.t and other.group is call.group)
    return any(other.op == "all_reduce" and other.detail.get("native") for other in earlier)


_NOTICE_S = 0.25  # A closed connection wakes its peer within milliseconds.
_ENDING_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_OVERRUN = 2  # No late timer explains a wait of this many times its timeout.


def hint(facts: LaunchFacts, waits: Sequence[Wait], diagnosis: Diagnosis) -> str | None:
    """Return a hint for waits that failed or lasted too long, if their cause is a known one."""
    for recognize in _WAIT_HINTS:
        # The waits are alike, so it is enough to examine the first and the last.
        for wait in dict.fromkeys([*waits[:1], *waits[-1:]]):
            if text := recognize(facts, wait, diagnosis):
                return text
    return None


def _stale_keys(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if (read := stale_read(facts, wait)) is None:
        return None
    return (
        f"{read.reader.name} read a stale address from the store: {quoted(read.key)} was left by "
        f"{read.writer.name if read.writer else 'an earlier launch'}. Give each attempt a store, a "
        "PrefixStore or a file of its own."
    )


def _retried_init(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if (wait.call.parent or wait.call).op != "init":
        return None
    names = {
        member.process: (group.name, member.call.nth)
        for group in facts.launch.groups
        for member in group.members.values()
        if member.call and member.call.op == "init"
    }
    retried = [process for process, (name, nth) in names.items() if nth > 1 and name != "0"]
    if not retried or len({name for name, _ in names.values()}) < 2:
        return None
    return (
        "A failed init_process_group still uses up a group name, so the retry on "
        f"{describe_ranks(retried)} looked for its peers under the wrong keys. Restart the process instead."
    )


def _frozen_host(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    host = store_host(facts, wait.call.detail.get("store"), wait.start)
    stop = facts.stop_at(host, facts.end_of(wait)) if host else None
    if host is None or stop is None or not facts.fault(stop).effect.freezes:
        return None
    return (
        f"{host.name} hosts the store, and a TCPStore call ignores its timeout while the server is stopped. "
        "Bound the call from another thread."
    )


def _host_left(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    creation = wait.call.parent or wait.call
    address = creation.group.store if creation.op in CREATIONS and creation.group else None
    host = store_host(facts, wait.call.detail.get("store", address), wait.start if address is None else inf)
    if host is None or host.role != "rank" or host is wait.process:
        return None
    if not is_lost_connection(wait.error or ""):
        return None
    end = facts.end_of(wait)
    let_go = is_gone(host, end) or any(call.op == "destroy" and call.t < end for call in host.calls)
    if not let_go or facts.is_victim(host) or host.exit is None or host.exit.code != 0:
        return None
    text = f"{host.name} hosts the store, and finished while {wait.process.name} still needed it. "
    last = next((call for call in reversed(host.calls) if call.op in OPERATIONS), None)
    if last and last.op.endswith("barrier"):
        return text + f"Its last barrier, {call_at(last)}, must come after that use of the store."
    return text + "Keep the host until all are done, as with a barrier before its end."


def _delayed_handler(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    """Recognize a signal handler that a wait kept from running. Without a handler the wait would end."""
    process = wait.process
    sent = [(hit.t, facts.fault(hit).effect.signal) for hit in facts.hits(process)]
    sent += [(signal.t, signal.signal) for signal in facts.launch.signals if signal.target is process]
    for t, signal in sent:
        handled = signal in _ENDING_SIGNALS and not (process.exit and process.exit.signal == signal)
        if handled and wait.start < t and facts.blocked_s(wait, t) > _NOTICE_S:
            return (
                f"{process.name} got {signal} in {call_name(wait.call)}, and a Python signal handler does "
                "not run while the main thread waits in torch. Issue the operation with async_op=True and "
                "poll it."
            )
    return None


def _lazy_connection(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    if wait.op not in OPERATIONS or not wait.timeout_s or wait.ended != "raised":
        return None
    overran = facts.blocked_s(wait, wait.start) > _OVERRUN * wait.timeout_s
    if not overran or not is_connect_timeout(wait.error or ""):
        return None
    return (
        f"gloo was still connecting in {call_name(wait.call)}, which can take five times the timeout. "
        "Without TORCH_GLOO_LAZY_INIT=1 it connects when the group is created, and notices a death at once."
    )


def _default_timeout(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    view = wait.call.member
    if view is None or view.call is None or view.call.op == "init" or not view.has_default_timeout:
        return None
    views = (m for group in facts.launch.groups for m in group.members.values() if m.process is wait.process)
    world_s = [m.asked_s for m in views if m.call and m.call.op == "init" and m.t < view.t]
    if not world_s or world_s[-1] >= view.asked_s:
        return None
    return (
        f"new_group{at(view.call.site)} was given no timeout, so it has torch's {limit(view.asked_s)}, "
        f"not the {limit(world_s[-1])} of init_process_group. Pass `timeout=` to it."
    )


def _dead_long_before(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> list[Process]:
    """Return the culprits that had died so long before the wait ended that it should have noticed."""
    return [
        process
        for process in diagnosis.culprits
        if process.exit
        and not process.exit.ended_as
        and facts.end_of(wait) - max(process.exit.t, wait.start) > _NOTICE_S
    ]


def _peers_that_noticed(facts: LaunchFacts, wait: Wait) -> list[Process]:
    """Return the peers that lost a connection in the same operation well before this wait ended."""
    failures = map(failed_wait, facts.order.counterparts(wait.call))
    return [
        failure.process
        for failure in failures
        if failure
        and is_lost_connection(failure.error or "")
        and facts.end_of(failure) < facts.end_of(wait) - _NOTICE_S
    ]


def _forked_child(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    owners = {leak.owner for leak in facts.launch.leaks}
    parents = [p for p in _dead_long_before(facts, wait, diagnosis) if p.children or p in owners]
    if not parents or _peers_that_noticed(facts, wait):
        return None
    return (
        f"{describe_ranks(parents)} had forked, and no peer saw a connection close: a forked child keeps its "
        "parent's sockets open. Start children with `spawn`, or have them die with their parent."
    )


def _kept_open(facts: LaunchFacts, wait: Wait, diagnosis: Diagnosis) -> str | None:
    dead = _dead_long_before(facts, wait, diagnosis)
    stayed = [
        p for p in _peers_that_noticed(facts, wait) if facts.gone_at(p) > facts.end_of(wait) - _NOTICE_S
    ]
    if not dead or not stayed:
        return None
    text = (
        f"{wait.process.name} exchanges no data with {describe_ranks(dead)} here, and "
        f"{describe_ranks(stayed)} got the error but kept the group open. "
    )
    in_time = facts.end_of(wait) - _NOTICE_S
    if all(any(call.op == "destroy" and call.t < in_time for call in p.calls) for p in stayed):
        return text + (
            "destroy_process_group closes no socket while anything refers to the group, such as a DDP module "
            "or the exception. Drop those references, or exit."
        )
    return text + "When an operation fails, exit, or call faultlab.recovery.abort()."


_WAIT_HINTS = (
    _stale_keys,
    _retried_init,
    _frozen_host,
    _host_left,
    _delayed_handler,
    _lazy_connection,
    *nccl_hints.CAUSES,
    _default_timeout,
    _forked_child,
    _kept_open,
    *nccl_hints.LAST_RESORTS,
)
