"""Every operation is seen, in any spelling, whoever issues it."""

from collections import Counter
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import faultlab
from faultlab.c10d.taps.operators import POINTS
from tests.support import checks_of, fault, launch_of, results, three_steps

DYNAMO = ["torch._dynamo"]


def test_torch_has_no_operator_that_we_do_not_know():
    names = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    assert "allreduce_" in names
    assert names - set(POINTS) <= {"check_for_nan"}, "add the new operators to faultlab.c10d.taps.operators"


def every_spelling(rank):
    def one():
        return torch.ones(2)

    def two():
        return [one(), one()]

    peer = 1 - rank
    dist.all_reduce(one())
    dist.all_reduce(one(), async_op=True).wait()
    dist.group.WORLD.allreduce_coalesced(two()).wait()
    dist.broadcast(one(), 0)
    dist.all_gather(two(), one())
    dist.group.WORLD._allgather_base(torch.ones(4), one()).wait()
    dist.group.WORLD._reduce_scatter_base(one(), torch.ones(4)).wait()
    dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
    dist.reduce(one(), 0)
    dist.gather(one(), two() if rank == 0 else None)
    dist.scatter(one(), two() if rank == 0 else None, src=0)
    dist.barrier()
    dist.monitored_barrier()
    sent = dist.isend(one(), peer)
    dist.recv(one())
    sent.wait()


def test_each_is_recorded_with_its_wait_and_source_line(lab):
    run = lab.run(every_spelling)
    calls = [call for call in launch_of(run).ranks[1].calls if call.group and call.detail.get("variant")]
    once = ["broadcast", "reduce_scatter", "all_to_all", "reduce", "gather", "scatter", "barrier"]
    expected = dict.fromkeys([*once, "monitored_barrier", "send", "recv"], 1)
    assert Counter(call.op for call in calls) == expected | {"all_reduce": 3, "all_gather": 2}
    assert {(call.site.file, *(wait.ended for wait in call.waits)) for call in calls} == {
        (__file__, "completed")
    }


@pytest.mark.parametrize("do", ["delay", "skip"])
def test_collective_covers_them_all(lab, do):
    keys = {"duration": 0} if do == "delay" else {}
    run = lab.run(every_spelling, faults=[fault(do, rank="all", at="collective", times="always", **keys)])
    assert len(launch_of(run).firings) == 2 * 15


def ddp_steps():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for _ in range(3):
        model(torch.ones(2, 4)).sum().backward()


def test_ddps_own_operations_and_waits_are_seen(lab):
    run = lab.run(ddp_steps, preload=DYNAMO, store="file")
    waits = [wait for wait in run.waits(rank=0) if wait.call.detail.get("native")]
    assert Counter(wait.op for wait in waits)["all_reduce"] == 3
    assert {wait.ended for wait in waits} == {"completed"}


@pytest.mark.parametrize("do", ["kill", "raise", "timeout", "exit"])
def test_a_fault_in_ddps_backward(lab, do):
    run = lab.run(ddp_steps, preload=DYNAMO, faults=[fault(do, nth=2)], expect={"unblocked_within": "8s"})
    assert (run.waits(rank=0)[-1].op, run.waits(rank=0)[-1].ended) == ("all_reduce", "raised")


def test_ddp_blocked_in_backward_can_be_aborted_and_is_blamed_rightly(lab):
    keys = {"preload": DYNAMO, "comm_timeout": "10 min"}
    abort = fault("abort", rank=0, nth=2, when="blocked", via="faultlab")
    run = lab.run(ddp_steps, faults=[fault("hang", nth=2), abort], expect={"abort_within": "10s"}, **keys)
    assert run.waits(rank=0)[-1].ended == "aborted"
    run = lab.run(ddp_steps, faults=[fault("hang", nth=2)], check=False, **keys)
    assert [(f.check, f.ranks, f.culprits) for f in run.findings] == [("hang", (0,), (1,))]


def test_functional_collectives(lab):
    def program():
        from torch.distributed import _functional_collectives as functional

        return functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item()

    run = lab.run(program, preload=DYNAMO, faults=[fault("delay", duration=0, when="after")])
    assert results(run) == [2, 2]
    assert [wait.ended for wait in run.waits(rank=0) if wait.op == "all_reduce"] == ["completed"]


@pytest.mark.parametrize(
    ("store", "start_method"),
    [
        *[(store, "warm") for store in ("tcp", "external", "file")],
        ("external", "cold"),
        *[pytest.param(store, "cold", marks=pytest.mark.slow) for store in ("tcp", "file")],
    ],
)
def test_each_store(lab, store, start_method):
    run = lab.run(three_steps, store=store, start_method=start_method)
    hosts = [p.name for p in launch_of(run).processes if any(made.hosted for made in p.stores)]
    assert hosts == {"tcp": ["rank 0"], "external": ["store"], "file": []}[store]
    assert results(run) == [[2, 2, 2]] * 2


def test_everything_listens_on_loopback(lab):
    def program():
        import psutil

        own = dist.TCPStore("localhost", 0, is_master=True)
        return own.port, [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]

    port, listening = results(lab.run(program))[0]
    assert ["127.0.0.1", port] in listening
    assert {address for address, _ in listening} == {"127.0.0.1"}


WAITS = {
    "new_group": lambda group, store: dist.barrier(group),
    "work": lambda group, store: dist.irecv(torch.ones(1), 1).wait(timedelta(hours=1)),
    "monitored_barrier": lambda group, store: dist.monitored_barrier(timeout=timedelta(hours=1)),
    "store.wait": lambda group, store: store.wait(["never"], timedelta(hours=1)),
    "set_timeout": lambda group, store: (store.set_timeout(timedelta(hours=1)), store.get("never")),
}


@pytest.mark.parametrize("name", WAITS)
def test_comm_timeout_caps_every_timeout_and_the_history_says_what_was_asked(lab, name):
    def program():
        group, store = dist.new_group(), dist.distributed_c10d._get_default_store()
        faultlab.point("ready")
        WAITS[name](group, store)

    keys = {"comm_timeout": "2s", "time_limit": "30s", "clock": "virtual"}
    run = lab.run(program, faults=[fault("hang", at="point:ready")], **keys)
    wait = run.waits(rank=0)[-1]
    assert (wait.ended, wait.timeout_s) == ("raised", 2)
    assert wait.asked_s >= 1800


def test_a_silent_dtype_mismatch_is_caught(lab):
    def program(rank):
        dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank == 2 else torch.float32))

    run = lab.run(program, ranks=3, check=False)
    assert (checks_of(run), run.findings[0].culprits) == ({"mismatch"}, (2,))
    assert [rank.exit for rank in run.ranks] == [0, 0, 0]
