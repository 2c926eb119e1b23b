"""Groups that are made from others, and mismatches that once went unseen."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.support import checks_of, launch_of


def reduce_in_a_split_group(rank, members):
    group = dist.group.WORLD.split_group(members, group_name=f"part{members[0]}")
    group.allreduce([torch.ones(2)]).wait()


def test_split_groups_are_told_apart(lab):
    """gloo often fails to connect a split group of several ranks, with or without faultlab."""
    members = [[0], [1, 2], [1, 2]]
    keys = {"ranks": 3, "comm_timeout": 30, "clock": "virtual", "time_limit": 300, "check": False}
    run = lab.run(lambda rank: reduce_in_a_split_group(rank, members[rank]), **keys)
    split = [
        (g.ranks, [m.process.rank for _, m in sorted(g.members.items())]) for g in launch_of(run).groups[1:]
    ]
    assert sorted(split) == [((0,), [0]), ((1, 2), [1, 2])]


def test_a_call_in_a_split_group_belongs_to_it_and_so_is_matched_there(lab):
    run = lab.run(lambda rank: reduce_in_a_split_group(rank, [rank]))
    assert sorted(call.group.ranks for call in launch_of(run).calls if call.op == "all_reduce") == [
        (0,),
        (1,),
    ]


def shrink_to_rank_0(rank):
    """Only NCCL can shrink, so a gloo group of one stands for its result."""
    group = dist.new_group()
    if rank == 0:
        backend = mock.Mock(**{"shrink.return_value": dist.ProcessGroupGloo(dist.HashStore(), 0, 1)})
        with mock.patch.object(
            distributed_c10d, "_validate_shrink_backend_requirements", return_value=backend
        ):
            dist.all_reduce(torch.ones(1), group=distributed_c10d.shrink_group([1], group))


@pytest.mark.skipif(not hasattr(distributed_c10d, "shrink_group"), reason="not in this torch")
def test_a_shrunk_group_has_the_ranks_that_remain(lab):
    [call] = [call for call in launch_of(lab.run(shrink_to_rank_0)).calls if call.op == "all_reduce"]
    assert (call.group.ranks, call.group.members[0].call.op) == ((0,), "new_group")


def refused_in_turn():
    dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)


def refused_at_issue():
    if dist.get_rank() == 0:
        dist.all_to_all_single(torch.ones(2, 2), torch.ones(2, 2).t())


@pytest.mark.parametrize("refused", [refused_in_turn, refused_at_issue])
@pytest.mark.parametrize(("dtype", "checks"), [(torch.float32, set()), (torch.int32, {"mismatch"})])
def test_a_refused_call_neither_hides_a_mismatch_nor_makes_one(lab, refused, dtype, checks):
    def program(rank):
        with contextlib.suppress(RuntimeError, ValueError):
            refused()
        dist.all_reduce(torch.ones(1, dtype=dtype if rank else torch.float32))

    assert checks_of(lab.run(program, check=False)) == checks


@pytest.mark.slow
def test_the_mismatch_after_a_refused_call_is_the_first_cause(lab):
    def program(rank):
        with contextlib.suppress(RuntimeError):
            refused_in_turn()
        dist.all_reduce(torch.ones(1)) if rank else dist.barrier()

    assert lab.run(program, comm_timeout="2s", clock="virtual", check=False).findings[0].check == "mismatch"
