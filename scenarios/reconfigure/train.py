"""Training that survives dead peers by reconfiguring its gloo group. It needs torch 2.14 or later.

After any error the ranks hold a roll call in the store, and those that answer form the group anew. They take
their new numbers in reverse order, so that every survivor's number can change.
"""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from faultlab import recovery

STEPS = 4
TIMEOUT_S = 1.5
PATIENCE_S = 6 * TIMEOUT_S  # gloo may take five times its timeout to give up on a connection.
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def roll_call(store, members):
    """Return the handles of the members that answer in time. All adopt the first list in the store."""
    store.set(str(RANK), dist._get_reconfigure_handle())
    deadline = time.monotonic() + PATIENCE_S
    while not (
        store.check(list(map(str, members))) or store.check(["members"]) or time.monotonic() > deadline
    ):
        time.sleep(0.1)
    answered = " ".join(str(rank) for rank in members if store.check([str(rank)]))
    agreed = sorted(map(int, store.compare_set("members", "", answered).split()), reverse=True)
    return {rank: store.get(str(rank)).decode() for rank in agreed}


def main():
    store, members, step, uuid = dist.group.WORLD.get_group_store(), range(SIZE), 0, 0
    while step < STEPS:
        uuid += 1
        members = roll_call(dist.PrefixStore(f"roll call {uuid}", store), members)
        try:
            dist._reconfigure(uuid, list(members.values()), timeout=timedelta(seconds=TIMEOUT_S)).wait()
            while step < STEPS:
                total = torch.tensor([step])
                dist.all_reduce(total, dist.ReduceOp.MIN)
                step = int(total) + 1
        except RuntimeError as error:
            print(f"round {uuid} failed: {error}")
            recovery.abort()  # A peer that waits for this rank gets an error too.
    print(f"finished as rank {dist.get_rank()} of {dist.get_world_size()}")
    dist.barrier()


dist.init_process_group("gloo", timeout=timedelta(seconds=30), enable_reconfigure=True)
# A reconfigure can succeed on one survivor and fail on another. The first must time out before the roll call.
dist.set_timeout(timedelta(seconds=2 * TIMEOUT_S))
main()
dist.destroy_process_group()
