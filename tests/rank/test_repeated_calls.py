"""What repeats from call to call is worked out once, and each call is still recorded as it was."""

import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support import fault, launch_of, results

AIMED_AT_RANK_1 = fault("delay", rank=1, at="collective", duration=0)


def operations(process):
    return [call for call in process.calls if call.detail.get("variant")]


def described(call):
    waits = [(wait.ended, wait.timeout_s, wait.asked_s, wait.thread == call.thread) for wait in call.waits]
    return call.op, call.nth, call.site, call.group, call.detail, call.done is not None, waits


def one_line_many_ways():
    groups = [dist.group.WORLD, dist.new_group(timeout=timedelta(seconds=4))]
    for seconds in (None, 3):
        if seconds:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
        for group in groups:
            for tensor in (torch.ones(2), torch.ones(3), torch.ones(3, dtype=torch.int64)):
                for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MAX):
                    dist.all_reduce(tensor, op, group)
                for root in (0, 1, 1):
                    dist.broadcast(tensor, root, group)
                dist.all_gather([tensor.clone(), tensor.clone()], tensor, group)
                dist.barrier(group)


def test_a_rank_with_a_fault_records_the_same_as_one_without(lab):
    run = lab.run(one_line_many_ways, faults=[AIMED_AT_RANK_1])
    plain, aimed = ([described(call) for call in operations(rank)] for rank in launch_of(run).ranks)
    assert plain == aimed
    assert len(plain) == 96
    assert {waits[0][1] for *_, waits in plain} == {3, 4, 10}


def one_line_many_operations():
    for _ in range(2):
        for operation, args in [
            (dist.all_reduce, ()),
            (dist.broadcast, (0,)),
            (dist.reduce, (0,)),
            (dist.reduce, (1,)),
            (dist.reduce, (1, dist.ReduceOp.MIN)),
        ]:
            operation(torch.ones(2), *args)


def test_operations_on_one_line_are_told_apart(lab):
    plain = launch_of(lab.run(one_line_many_operations)).ranks[0]
    assert [(call.op, call.detail.get("root"), call.detail.get("reduce")) for call in operations(plain)] == [
        ("all_reduce", None, "SUM"),
        ("broadcast", 0, None),
        ("reduce", 0, "SUM"),
        ("reduce", 1, "SUM"),
        ("reduce", 1, "MIN"),
    ] * 2


def reduce_through_the_group():
    dist.group.WORLD.allreduce(torch.ones(2), dist.ReduceOp.MAX).wait()
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MIN
    dist.group.WORLD.allreduce([torch.ones(2)], opts=options).wait()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the dispatcher does not tell the reduction")
def test_a_direct_callers_reduction_is_known(lab):
    rank = launch_of(lab.run(reduce_through_the_group, ranks=1)).ranks[0]
    assert [call.detail["reduce"] for call in operations(rank)] == ["MAX", "MIN"]


def meet_again():
    store = dist.PrefixStore('100%d "é"', dist.distributed_c10d._get_default_store())
    dist.ProcessGroupGloo(
        store, dist.get_rank(), dist.get_world_size(), timedelta(seconds=4)
    ).barrier().wait()


def test_a_fault_at_the_store_leaves_the_rendezvous_as_it_is(lab):
    def rendezvous(*faults):
        run = lab.run(meet_again, ranks=3, faults=faults)
        calls = [call for call in launch_of(run).ranks[1].calls if call.op.startswith("store.")]
        return [
            (
                call.op,
                call.site,
                call.detail | {"store": 0},
                call.parent and call.parent.op,
                described(call)[-1],
            )
            for call in calls
        ]

    plain = rendezvous()
    aimed = rendezvous(fault("delay", rank=1, at="store", duration=0))
    assert plain == aimed
    assert sum(op != "store.set" and op != "store.add" for op, *_ in plain) >= 8
    assert '100%d "é"/' in plain[-1][2]["keys"][0]


def outlive_a_peer(rank):
    for step in range(3):
        if (rank, step) == (2, 2):
            return
        dist.all_reduce(torch.ones(2))


def test_an_error_has_the_same_traceback(lab):
    run = lab.run(outlive_a_peer, ranks=3, faults=[AIMED_AT_RANK_1], check=False)
    plain, aimed, _ = launch_of(run).ranks
    frames = [rank.error.traceback.partition("RuntimeError")[0] for rank in (plain, aimed)]
    assert frames[0] == frames[1]
    assert "work.wait()" in frames[0]
    assert [call.waits[0].ended for call in operations(plain)] == ["completed", "completed", "raised"]


def count_waits():
    waited, wait = [], dist.Work.wait
    for step in range(4):
        if step == 2:
            dist.Work.wait = lambda work: waited.append(wait(work))
        dist.all_reduce(torch.ones(2))
    return len(waited)


def test_a_program_that_replaces_wait_sees_every_wait(lab):
    assert results(lab.run(count_waits)) == [2, 2]


def block_without_waiting():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    works = [dist.group.WORLD.allreduce([torch.ones(2)], options) for _ in range(2)]
    dist.barrier()
    return [type(work) is dist.Work for work in works]


def test_a_direct_caller_gets_its_work_and_is_not_taken_to_wait(lab):
    run = lab.run(block_without_waiting)
    assert results(run) == [[True, True]] * 2
    assert [len(call.waits) for call in operations(launch_of(run).ranks[0])] == [0, 0, 1]


def reduce_in_a_signal_handler(same_line):
    issued = []

    def reduce():
        issued.append(1)
        dist.all_reduce(torch.ones(2))

    def handle(*_):
        if same_line:
            reduce()
        else:
            issued.append(1)
            dist.barrier()
        handled.append(1)

    handled = []
    signal.signal(signal.SIGALRM, handle)
    for count in range(300):
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + count * 1e-6)
        while len(handled) == count:
            reduce()
    return len(issued)


@pytest.mark.parametrize("same_line", [False, True])
def test_a_signal_handler_may_issue_an_operation_at_any_moment(lab, same_line):
    run = lab.run(lambda: reduce_in_a_signal_handler(same_line), ranks=1)
    calls = operations(launch_of(run).ranks[0])
    assert [len(calls)] == results(run)
    assert {tuple(wait.ended for wait in call.waits) for call in calls} == {("completed",)}
