"""Reads gloo's flight recorder, to list the pending operations and to write a dump for `torchfrtrace`."""

import os
import pickle
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d as c10d

# Where a hook does the recording, as in torch 2.16, it never retires an operation that failed, nor one whose
# group was destroyed just as it ended.
KEEPS_ENDED = hasattr(c10d._world, "pg_flight_recorder_hooks")


class Pending(NamedTuple):
    age_s: float
    description: str


def pending() -> list[Pending]:
    """Return the operations that are not retired, oldest first. Some releases do not record send and recv."""
    return [_pending(entry) for entry in _trace()["entries"] if not entry["retired"]]


def _pending(entry: dict[str, Any]) -> Pending:
    operation = entry["profiling_name"].removeprefix("gloo:")
    name, description = entry["process_group"]
    group = "the default group" if description == "default_pg" else f"group {name}"
    age_s = (time.time_ns() - entry["time_created_ns"]) / 1e9
    return Pending(age_s, f"{operation} #{entry['collective_seq_id']} of {group}")


def write_dump(path: Path) -> bool:
    """Write the dump to `path` atomically, and return whether it holds any operation.

    Scenarios inject faults into this function by its name, so it must not move.
    """
    trace = _for_torchfrtrace(_trace())
    path.parent.mkdir(parents=True, exist_ok=True)
    # torchfrtrace reads every file whose name holds the dumps' prefix, and guesses that from final digits.
    partial = path.with_name(f".{uuid.uuid4().int}~")
    try:
        with open(partial, "wb") as file:
            pickle.dump(trace, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return bool(trace["entries"])


def store_connection() -> Any:
    """Return a new connection to the default group's store. The program may be blocked in the shared one."""
    store: Any = c10d._get_default_store()
    try:
        return store.clone()
    except RuntimeError:  # A store that is written in Python need not have clone().
        return store


def _trace() -> dict[str, Any]:
    # Stacks are left out. Their first dump takes seconds, and its imports pin the default group until exit.
    dump = torch._C._distributed_c10d._dump_fr_trace  # type: ignore[attr-defined]
    return {"entries": [], **pickle.loads(dump(True, False, False))}


def _for_torchfrtrace(trace: dict[str, Any]) -> dict[str, Any]:
    """Add the groups' members and the operations' states, which gloo leaves out of its trace."""
    config = {
        group.group_name: {"name": group.group_name, "desc": group.group_desc, "ranks": str(list(ranks))}
        for group, ranks in list(c10d._world.pg_group_ranks.items())
    }
    # A name is given out again after destroy_process_group().
    latest = {entry["process_group"][0]: entry["pg_id"] for entry in trace["entries"]}
    live: list[object] = []
    destroyed: list[object] = []
    for entry in trace["entries"]:
        name = entry["process_group"][0]
        completed = {**entry, "frames": [], "state": "completed" if entry["retired"] else entry["state"]}
        (live if name in config and latest[name] == entry["pg_id"] else destroyed).append(completed)
    return {**trace, "pg_config": config, "entries": live, "entries_of_destroyed_groups": destroyed}
