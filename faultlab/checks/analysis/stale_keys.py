"""Finds a rendezvous that read an address which an earlier attempt or launch had left in the store."""

from __future__ import annotations

from typing import NamedTuple

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.analysis.order import completed
from faultlab.history.model import Call, Process, Wait


class StaleRead(NamedTuple):
    reader: Process
    key: str
    writer: Process | None  # None if the key is from an earlier launch


def stale_read(facts: LaunchFacts, wait: Wait) -> StaleRead | None:
    """The first such read by any member of the group that `wait` is creating."""
    creation = wait.call.parent or wait.call
    if creation.op not in ("init", "new_group") or creation.group is None:
        return None
    address = creation.group.store
    creations = {member.call for member in creation.group.members.values()}
    files = {store.address for store in wait.process.stores if store.kind == "FileStore"}
    inherited = address in files and address not in facts.launch.store_files
    writers: dict[str, Process] = {}
    for call in sorted(facts.store_calls.get(address, ()), key=_took_effect):
        keys = call.detail.get("keys", ())
        if call.op in ("store.set", "store.add") and not call.left_out:
            writers |= dict.fromkeys(keys, call.process)
        elif call.detail.get("method") == "get" and keys and call.parent in creations and completed(call):
            writer = writers.get(keys[0])
            if writer.exit and writer.exit.t < call.process.started if writer else inherited:
                return StaleRead(call.process, keys[0], writer)
    return None


def _took_effect(call: Call) -> float:
    return call.done if call.op == "store.get" and call.done is not None else call.t
