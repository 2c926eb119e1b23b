"""However a program blocks, `unblocked_within` does not pass. Work that overlaps soundly still does."""

import asyncio
import contextlib
import os
import queue
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import faultlab
from faultlab.checks.analysis.deadlines import overdue
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.validity import unobserved
from tests.support import checks_of, fault, launch_of, script

LATE_S, ALLOWED_S = 0.5, 0.25
DYNAMO = ["torch._dynamo"]
FUNCTIONAL = torch.ops._c10d_functional


def with_a_late_peer(lab, program, **keys):
    """Rank 1 is late from its point `go` on, which both reach together."""
    late = fault("delay", at="point:go", duration=LATE_S)
    return lab.run(program, faults=[late], expect={"unblocked_within": ALLOWED_S}, check=False, **keys)


def go():
    dist.barrier()
    faultlab.point("go")


def after_go(run):
    """Return the late calls of rank 0, and what was untested. A loaded machine changes neither."""
    launch = launch_of(run)
    trial = LaunchFacts(run.scenario, launch)
    waits = [wait for wait in launch.waits if wait.rank == 0 and wait.start < launch.firings[0].until]
    return [late.wait.op for late in overdue(trial, ALLOWED_S, waits)], "\n".join(
        why.message for why in unobserved(trial)
    )


def issue():
    go()
    return dist.all_reduce(torch.ones(1), async_op=True)


def compute():
    """Goes on until the peer is surely through, without waiting for it in any way that faultlab sees."""
    open(f"issued-{dist.get_rank()}", "w").close()
    while not os.path.exists(f"issued-{1 - dist.get_rank()}"):
        time.sleep(0.01)


def jit_wait():
    torch.jit._wait(issue().get_future())


def chained_wait():
    issue().get_future().then(lambda done: done.value()).wait()


def wait_all():
    torch.futures.wait_all([issue().get_future(), dist.barrier(async_op=True).get_future()])


def functional_irecv(rank):
    go()
    tensor, name = torch.ones(2), dist.group.WORLD.group_name
    FUNCTIONAL.wait_tensor((FUNCTIONAL.isend if rank else FUNCTIONAL.irecv)(tensor, 1 - rank, 0, name))


def functional_isend(rank):
    go()
    tensor, name = torch.ones(2), dist.group.WORLD.group_name
    FUNCTIONAL.wait_tensor((FUNCTIONAL.irecv if rank else FUNCTIONAL.isend)(tensor, 1 - rank, 0, name))


needs_functional_p2p = pytest.mark.skipif(not hasattr(FUNCTIONAL, "irecv"), reason="not in this torch")


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (jit_wait, "all_reduce"),
        pytest.param(chained_wait, "all_reduce", marks=pytest.mark.slow),
        pytest.param(wait_all, "all_reduce", marks=pytest.mark.slow),
        pytest.param(functional_irecv, "recv", marks=needs_functional_p2p),
        pytest.param(functional_isend, "send", marks=[needs_functional_p2p, pytest.mark.slow]),
    ],
)
def test_a_wait_on_a_future_or_a_tensor_is_timed(lab, program, op):
    late, untested = after_go(with_a_late_peer(lab, program))
    assert op in late
    assert not untested


def ddp_backward(hook, static_graph):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8), static_graph=static_graph)
    if hook == "powerSGD":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook:
        model.register_comm_hook(None, getattr(default_hooks, hook))
    for step in range(3):
        loss = model(torch.ones(8)).sum()
        if step == (0 if static_graph else 2):
            go()
        loss.backward()


@pytest.mark.parametrize(
    ("hook", "static_graph"),
    [
        ("allreduce_hook", False),
        (None, True),
        pytest.param("fp16_compress_hook", True, marks=pytest.mark.slow),
        pytest.param("powerSGD", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_ddps_wait_is_timed_with_a_comm_hook_or_a_static_graph(lab, hook, static_graph):
    run = with_a_late_peer(lab, lambda: ddp_backward(hook, static_graph), preload=DYNAMO)
    late, untested = after_go(run)
    assert (set(late), untested) == ({"all_reduce"}, "")


async def awaited():
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    issue().get_future().add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
    await done


def event_and_then_wait():
    work, done = issue(), threading.Event()
    work.get_future().then(lambda _: done.set())
    done.wait()
    work.wait()


def polls_and_then_waits():
    work = issue()
    while not work.is_completed():
        time.sleep(0.01)
    work.wait()


def polls_the_future():
    future = issue().get_future()
    while not future.done():
        time.sleep(0.01)
    future.wait()


def spins_on_the_tensor():
    go()
    dist.all_reduce(tensor := torch.ones(1), async_op=True)
    while tensor.item() == 1:
        time.sleep(0.01)


def calls_the_backend():
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    go()
    backend.allreduce([torch.ones(1)]).wait()


class FileGroup(dist.ProcessGroup):
    def barrier(self, *_):
        compute()


def python_group(rank):
    group = FileGroup(rank, 2)
    go()
    group.barrier()


@pytest.mark.parametrize(
    ("program", "why"),
    [
        (awaited, "had a callback"),
        (event_and_then_wait, "had a callback"),
        (polls_and_then_waits, "polled"),
        pytest.param(polls_the_future, "polled", marks=pytest.mark.slow),
        (spins_on_the_tensor, "no wait for it was seen"),
        pytest.param(calls_the_backend, "waiting for a Work", marks=pytest.mark.slow),
        (python_group, "waiting for FileGroup.barrier"),
    ],
)
def test_blocking_that_cannot_be_timed_is_untested(lab, program, why):
    run = with_a_late_peer(lab, program)
    assert why in after_go(run)[1]
    assert run.verdict == "invalid" or checks_of(run) == {"unblock"}


def gives_up_on_an_event():
    work, done = issue(), threading.Event()
    work.get_future().add_done_callback(lambda _: done.set())
    done.wait(LATE_S / 2)
    work.wait()


def gives_up_on_a_queue():
    future, results = issue().get_future(), queue.Queue()
    future.then(results.put)
    with contextlib.suppress(queue.Empty):
        results.get(timeout=LATE_S / 2)
    future.wait()


def gives_up_polling():
    work, until = issue(), time.monotonic() + LATE_S / 2
    while not work.is_completed() and time.monotonic() < until:
        time.sleep(0.01)
    work.wait()


@pytest.mark.parametrize(
    "program",
    [gives_up_on_an_event, pytest.param(gives_up_on_a_queue, marks=pytest.mark.slow), gives_up_polling],
)
def test_giving_up_and_then_waiting_is_timed_as_a_whole(lab, program):
    late = fault("delay", at="point:go", duration=LATE_S)
    run = lab.run(program, faults=[late], expect={"unblocked_within": 0.7 * LATE_S}, check=False)
    assert "was in flight for up to" in "".join(run.reasons) or checks_of(run) == {"unblock"}


def waits_at_once_with_a_callback():
    work = issue()
    work.get_future().add_done_callback(lambda _: None)
    work.wait()


def test_a_late_wait_with_a_callback_is_only_a_failure(lab):
    assert after_go(with_a_late_peer(lab, waits_at_once_with_a_callback)) == (["all_reduce"], "")


def has_a_callback_and_waits_in_time():
    work = dist.all_reduce(torch.ones(1), async_op=True)
    work.get_future().add_done_callback(lambda _: None)
    work.is_completed()
    work.wait()
    go()
    compute()


def overlaps():
    work = issue()
    compute()
    work.wait()


def overlaps_a_chained_future():
    future = issue().get_future().then(lambda done: done.value())
    compute()
    dist.barrier()
    future.wait()


def overlaps_a_functional_collective():
    go()
    tensor = FUNCTIONAL.all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name)
    compute()
    dist.barrier()
    dist.barrier()
    FUNCTIONAL.wait_tensor(tensor)


def overlaps_in_backward():
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())

        @staticmethod
        def backward(_, gradient):
            if slow:
                compute()
                dist.barrier(aside)
            return gradient

    first, second, aside = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), dist.new_group()
    first.register_forward_hook(lambda _, __, output: Slow.apply(output))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(first, second), bucket_cap_mb=1e-5)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    for slow in (False, False, True):
        loss = model(torch.ones(8)).sum()
        if slow:
            go()
        loss.backward()


def polls_in_time():
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    go()
    compute()


def never_waits_for_what_ended_in_time():
    dist.barrier()
    dist.all_reduce(torch.ones(1), async_op=True)
    faultlab.point("go")
    compute()


@pytest.mark.parametrize(
    "program",
    [
        overlaps,
        overlaps_a_chained_future,
        overlaps_a_functional_collective,
        pytest.param(overlaps_in_backward, marks=pytest.mark.slow),
        polls_in_time,
        has_a_callback_and_waits_in_time,
        never_waits_for_what_ended_in_time,
    ],
)
def test_sound_overlap_is_neither_late_nor_untested(lab, program):
    assert after_go(with_a_late_peer(lab, program, preload=DYNAMO)) == ([], "")


def registered_python_group():
    dist.Backend.register_backend("files", lambda _, rank, size, __: FileGroup(rank, size), devices=["cpu"])
    dist.new_group(backend="files")


def test_each_groups_backend_is_recorded(lab):
    run = lab.run(registered_python_group, expect={"unblocked_within": 60}, check=False)
    assert [group.members[0].backend for group in launch_of(run).groups] == ["gloo", "FileGroup"]
    assert run.verdict == "invalid"
    assert "the program uses FileGroup" in run.reasons[0]


def remote_call(rank):
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(_transports=["shm"], _channels=["basic"])
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    rpc.rpc_sync(f"worker{1 - rank}", abs, (1,))
    rpc.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not dist.rpc.is_available(), reason="not in this torch")
def test_rpc_cannot_pass(lab):
    run = lab.run(remote_call, expect={"unblocked_within": 60}, check=False)
    assert run.verdict == "invalid"
    assert "the program uses RPC" in run.reasons[0]


SAVES_IN_A_PROCESS = """
import faultlab
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

if __name__ == "__main__":
    os.environ["DCP_USE_PREFIX_STORE"] = "1"  # or the process would host a store on every interface
    dist.init_process_group("gloo")
    for step in range(2):
        if step:
            dist.barrier()
            faultlab.point("go")
        kind = AsyncCheckpointerType.PROCESS
        dcp.async_save({"a": torch.ones(1)}, checkpoint_id=str(step), async_checkpointer_type=kind).result()
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_wait_for_the_checkpoint_process_is_untested(lab, tmp_path):
    run = with_a_late_peer(lab, script(tmp_path, SAVES_IN_A_PROCESS), time_limit=180, comm_timeout=120)
    assert "waiting for the checkpoint process" in after_go(run)[1]
