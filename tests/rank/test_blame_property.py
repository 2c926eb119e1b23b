"""Generated programs on real ranks: with one rank at fault, exactly that rank is blamed."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import fault

programs = st.lists(st.sampled_from(["all_reduce", "broadcast", "all_gather", "barrier"]), max_size=4)
quick = settings(
    max_examples=6, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def generated(before, after, odd=None):
    """An all_reduce, on which `odd` uses another dtype of the same width, among other operations."""

    def issue(name):
        tensor = torch.ones(2)
        arguments = {"broadcast": (tensor, 0), "barrier": (), "all_reduce": (tensor,)}
        gathering = ([torch.ones(2) for _ in range(dist.get_world_size())], tensor)
        getattr(dist, name)(*arguments.get(name, gathering))

    def program(rank):
        list(map(issue, before))
        dist.all_reduce(torch.ones(7, dtype=torch.int32 if rank == odd else torch.float32))
        list(map(issue, ["barrier", *after]))

    return program


@quick
@given(programs, programs, st.integers(3, 4), st.integers(0, 2), st.sampled_from(["hang", "skip", "dtype"]))
@pytest.mark.slow
def test_the_rank_at_fault_is_blamed(lab, before, after, ranks, culprit, trouble):
    faults = [] if trouble == "dtype" else [fault(trouble, rank=culprit, nth=before.count("all_reduce") + 1)]
    program = generated(before, after, culprit if trouble == "dtype" else None)
    run = lab.run(program, ranks=ranks, faults=faults, comm_timeout="10 min", check=False)
    assert run.findings[0].check == ("hang" if trouble == "hang" else "mismatch")
    assert run.findings[0].culprits == (culprit,)


@quick
@given(programs, programs, st.integers(2, 4))
def test_with_no_fault_nothing_is_found(lab, before, after, ranks):
    assert lab.run(generated(before, after), ranks=ranks).findings == ()
