"""Training that outlives a hung peer: the survivors abort, form a smaller group and finish."""

import contextlib
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from faultlab import recovery

STEPS = 5
PATIENCE_S = 1.0


def reduced(tensor, group):
    guard = threading.Timer(PATIENCE_S, recovery.abort, [group])
    guard.start()
    try:
        dist.all_reduce(tensor, group=group)
    finally:
        guard.cancel()
    return tensor


def roll_call(store, members):
    """Return the ranks that answer in time. All ranks adopt the first list that reaches the store."""
    store.set(f"here/{dist.get_rank()}", "")
    with contextlib.suppress(dist.DistStoreError):
        store.wait([f"here/{rank}" for rank in members], timedelta(seconds=PATIENCE_S))
    answered = " ".join(str(rank) for rank in members if store.check([f"here/{rank}"]))
    return [int(rank) for rank in store.compare_set("survivors", "", answered).split()]


def main():
    members = list(range(dist.get_world_size()))
    group = dist.new_group(members)
    step = 0
    while step < STEPS:
        try:
            total = reduced(torch.ones(1), group)
            step += 1
        except RuntimeError:  # our own abort, or the closed connection of a peer that aborted first
            recovery.abort(group)
            dist.destroy_process_group(group)
            store = dist.PrefixStore(f"shrink/{len(members)}", dist.group.WORLD.get_group_store())
            members = roll_call(store, members)
            group = dist.new_group(members, use_local_synchronization=True)
    print(f"finished with {total.item():.0f} ranks")
    dist.barrier(group)


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
