import contextlib
import ctypes
import importlib
import os
import signal
import subprocess
import threading
import warnings
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from faultlab import recovery
from faultlab.c10d import census, native
from faultlab.c10d.facts import SWEEPER_THREAD
from faultlab.recovery import aborting, gloo
from tests.recovery.ranks import LIMIT_S, in_thread, passes, store_is_released, until, until_blocked

WAITS = {
    "all_reduce": lambda: dist.all_reduce(torch.ones(4)),
    "async": lambda: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "broadcast": lambda: dist.broadcast(torch.ones(4), src=1),
    "all_gather": lambda: dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1)),
    "barrier": dist.barrier,
    "send": lambda: dist.send(torch.ones(1), dst=1),
    "recv": lambda: dist.recv(torch.ones(1), src=1),
    "any_source": lambda: dist.recv(torch.ones(1)),
    "monitored_barrier": dist.monitored_barrier,
}


def was_aborted(future):
    return aborting.ABORT_MARK in str(future.result(LIMIT_S))


def sweeper_runs():
    return any(thread.name == SWEEPER_THREAD for thread in threading.enumerate())


def wake_one(job, name):
    job.init()
    if job.rank == 0:
        waiter = in_thread(WAITS[name])
        until_blocked()
        recovery.abort()
        assert was_aborted(waiter), waiter.result()
        assert was_aborted(in_thread(WAITS[name])), "a wait that begins later"
    job.meet()
    dist.destroy_process_group()
    until(lambda: not census.native_threads() and not sweeper_runs())


@pytest.mark.parametrize("name", WAITS)
def test_abort_wakes_the_waiter_and_later_ones_and_leaves_nothing(tmp_path, name):
    passes(wake_one, tmp_path, name)
    assert store_is_released(tmp_path)


@pytest.mark.parametrize(
    "env",
    [{"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, {"TORCH_GLOO_LAZY_INIT": "1"}, {"GLOO_SOCKET_IFNAME": "lo,lo"}],
)
def test_abort_under_other_settings(tmp_path, env):
    passes(wake_under_setting, tmp_path, env=env)


def wake_under_setting(job):
    dist.set_debug_level_from_env()
    job.init()
    dist.barrier()
    dist.barrier()
    if job.rank == 0:
        waiters = [in_thread(WAITS["all_reduce"]), in_thread(lambda: dist.recv(torch.ones(1), src=1, tag=1))]
        until_blocked(2)
        recovery.abort()
        # At the DETAIL level, torch replaces a collective's error with one of its own.
        assert was_aborted(waiters[0]) or "failed to pass monitoredBarrier" in waiters[0].result()
        assert was_aborted(waiters[1])
    job.meet()


def wake_backward(job):
    job.init()
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    if job.rank == 0:
        waiter = in_thread(model(torch.ones(2)).sum().backward)
        until_blocked()
        recovery.abort(model.process_group)
        assert was_aborted(waiter)
        dist.destroy_process_group()
        until(lambda: not sweeper_runs())  # although the module pins the group
    job.meet()


def test_abort_wakes_the_backward_pass_of_ddp(tmp_path):
    passes(wake_backward, tmp_path)


def wake_mid_transfer(job):
    job.init()
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    payload = torch.full((64 << 20,), job.rank, dtype=torch.uint8)
    if job.rank == 1:
        dist.recv(torch.ones(1), src=0, tag=9)  # it follows the news of the irecv, which lets the send begin
        # Only one rank runs at a time, so that no more is sent than the sockets' buffers hold.
        until(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
        work = dist.isend(payload, dst=0)
        subprocess.run(f"kill -STOP {pids[1]}; kill -CONT {pids[0]}", shell=True, check=True)
        return
    work = dist.irecv(payload, src=1)
    dist.send(torch.ones(1), dst=1, tag=9)
    os.kill(os.getpid(), signal.SIGSTOP)
    until(lambda: psutil.Process(pids[1]).status() == psutil.STATUS_STOPPED and payload[0])
    waiter = in_thread(work.wait)
    until_blocked()
    recovery.abort()
    os.kill(pids[1], signal.SIGCONT)
    assert was_aborted(waiter)
    assert payload[-1] == 0


def test_abort_wakes_a_recv_in_mid_transfer(tmp_path):
    passes(wake_mid_transfer, tmp_path)


def recover(job):
    job.init()
    doomed, bystander = dist.new_group(), dist.new_group()
    heard = []
    aborting.listeners.append(lambda target: heard.append(target is doomed))
    total = torch.ones(1)
    if job.rank == 0:
        queued = [dist.all_reduce(torch.ones(1), group=doomed, async_op=True) for _ in range(5)]
        other = dist.all_reduce(total, group=bystander, async_op=True)
        until_blocked(3)
        for twin in [in_thread(lambda: recovery.abort(doomed)) for _ in range(2)]:
            assert twin.result(LIMIT_S) is None
        assert all(was_aborted(in_thread(work.wait)) for work in queued)
        assert heard == [True]
    job.meet()
    other.wait() if job.rank == 0 else dist.all_reduce(total, group=bystander)
    dist.destroy_process_group(doomed)
    dist.all_reduce(total, group=dist.new_group())
    assert total.item() == 4
    job.meet()


def test_other_groups_go_on_and_a_new_one_works(tmp_path):
    passes(recover, tmp_path)


def abort_works(job):
    job.init()
    late = torch.zeros(1)
    if job.rank == 0:
        for start in (lambda: dist.irecv(torch.ones(1), tag=1), lambda: dist.isend(torch.ones(1), 1, tag=2)):
            work = start()
            waiter = in_thread(work.wait)
            until_blocked()
            recovery.abort(work)
            assert waiter.result(LIMIT_S) is False
        work = dist.irecv(late, src=1, tag=3)
        recovery.abort(work)
        recovery.abort(work)
        assert work.wait() is False
        work = dist.irecv(torch.ones(1), src=1, tag=4)
    job.meet()
    if job.rank == 1:
        dist.send(torch.ones(1), dst=0, tag=3)
        dist.send(torch.ones(1), dst=0, tag=4)
    dist.barrier()
    if job.rank == 0:
        assert late.item() == 1, "an abort ends the wait, not the transfer"
        aborting.listeners.append(pytest.fail)
        recovery.abort(work)
        assert work.wait() is True, "its payload had come"
        recovery.abort(work)
        del work, waiter
    job.meet()
    dist.destroy_process_group()
    until(lambda: not census.native_threads())


def test_an_aborted_send_or_recv_returns_false_and_a_finished_one_true(tmp_path):
    passes(abort_works, tmp_path)


def abort_collective(job):
    job.init()
    done = dist.barrier(async_op=True)
    done.wait()
    recovery.abort(done)
    dist.barrier()
    job.meet()
    if job.rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        recovery.abort(work)
        assert was_aborted(in_thread(work.wait))
    job.meet()


def test_aborting_a_collective_aborts_its_group_unless_it_has_finished(tmp_path):
    passes(abort_collective, tmp_path)


def abort_destroyed(job):
    job.init()
    idle, busy = dist.new_group(), dist.new_group()
    dist.destroy_process_group(idle)
    recovery.abort(idle)
    idle.barrier().wait()
    if job.rank == 0:
        waiter = in_thread(lambda: dist.barrier(busy))
        until_blocked()
        dist.destroy_process_group(busy)
        recovery.abort(busy)
        assert was_aborted(waiter)
    job.meet()


def test_a_destroyed_group_is_left_alone_unless_it_has_waiters(tmp_path):
    passes(abort_destroyed, tmp_path)


def bad_input(job):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    recovery.abort()
    recovery.abort(dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(TypeError, match="a ProcessGroup or a Work, not str"):
        recovery.abort("world")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    with pytest.raises(NotImplementedError, match="not 'fake'"):
        recovery.abort()
    recovery.forced_exit(0)


def test_bad_input(tmp_path):
    passes(bad_input, tmp_path, ranks=1)


def fall_back(job):
    native.Function("_ZN4gloo7missingEv")
    importlib.reload(recovery)
    job.init()
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
    assert dist.recv(total) == 1 if job.rank == 0 else dist.isend(total, 0).wait()
    if job.rank == 0:
        work = dist.irecv(torch.ones(1), src=1, tag=1)
        waiters = [in_thread(wait) for wait in (work.wait, WAITS["all_reduce"], WAITS["any_source"])]
        until_blocked(3)
        with pytest.warns(RuntimeWarning, match="fell back to pure Python, as torch does not export"):
            recovery.abort(work)
        assert waiters[0].result(LIMIT_S) is False
        with pytest.warns(RuntimeWarning, match="fell back to pure Python"):
            recovery.abort()
        later = [in_thread(WAITS[name]) for name in ("barrier", "send", "any_source", "monitored_barrier")]
        assert all(map(was_aborted, waiters[1:] + later))
        dist.destroy_process_group()
    job.meet()


def test_an_unknown_build_falls_back_and_says_so(tmp_path):
    passes(fall_back, tmp_path)


def fall_back_late(job):
    gloo._BUFFER_ERROR += 8
    job.init()
    if job.rank == 0:
        with pytest.raises(NotImplementedError, match="abort its group"):
            recovery.abort(dist.irecv(torch.ones(1), src=1))
        waiter = in_thread(WAITS["all_reduce"])
        until_blocked()
        with pytest.warns(RuntimeWarning, match="UnboundBuffer is laid out in an unknown way"):
            recovery.abort()
        assert "pair closure" in waiter.result(LIMIT_S)
        dist.destroy_process_group()
    job.meet()


def test_an_unknown_layout_is_found_before_it_is_used(tmp_path):
    passes(fall_back_late, tmp_path)


def reusable_blocks(size):
    """Zeroed blocks from malloc, among them all of this size that this thread has just freed."""
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    return [ctypes.memset(malloc(size), 0, size) for _ in range(2000)]


def end_wait_between_check_and_write(job, timeout_s):
    job.init()
    if job.rank == 0:
        works = [dist.irecv(torch.ones(1))]
        work = native.pointer_of(works[0])
        buffer = gloo.buffer_of(work)
        size = ctypes.CDLL(None).malloc_usable_size(ctypes.c_void_p(buffer))
        fail, written = gloo._fail, []

        def wait_and_delete():
            owners = gloo.counts_of(buffer) + gloo._USE_COUNT
            before = native.int32(owners)
            with contextlib.suppress(RuntimeError):
                works.pop().wait(timedelta(seconds=timeout_s or LIMIT_S))
            blocks = reusable_blocks(size)
            assert native.int32(owners) == before - 1, (
                "the buffer is destructed, and has released its context"
            )
            return blocks

        def fail_late(target, message):
            if message == aborting.MESSAGE:
                if not timeout_s:
                    gloo.TRANSFERS[native.class_of(work)].abort(work)
                waiter.result(LIMIT_S)
                written.append(target)
            fail(target, message)

        gloo._fail = fail_late
        waiter = in_thread(wait_and_delete)
        until_blocked()
        recovery.abort()
        assert written == [buffer]
        assert not any(any(native.read(block, size)) for block in waiter.result())
        assert buffer not in waiter.result()
        deleting = native.word(native.vtable(gloo._BUFFER) + native.WORD)
        assert deleting == native.address_of(gloo._DELETING_DESTRUCTOR), "later buffers are freed"
    job.meet()
    dist.destroy_process_group()
    until(lambda: not census.native_threads() and not sweeper_runs())


@pytest.mark.parametrize("timeout_s", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_a_wait_that_ends_just_before_it_is_woken_leaves_no_freed_buffer_to_write_to(tmp_path, timeout_s):
    passes(end_wait_between_check_and_write, tmp_path, timeout_s)


def race_timeouts(job):
    warnings.simplefilter("error")
    job.init()
    for step in range(150):
        group = dist.new_group()
        job.meet()
        if job.rank == 0:
            work = dist.irecv(torch.ones(1), group=group)
            timer = threading.Timer(step % 30 / 1000, recovery.abort, [group])
            timer.start()
            with pytest.raises(RuntimeError, match=f"Timed out|{aborting.ABORT_MARK}"):
                work.wait(timedelta(milliseconds=30))
            timer.join()
        job.meet()
        dist.destroy_process_group(group)


@pytest.mark.slow
def test_aborts_that_race_with_timeouts_do_not_crash(tmp_path):
    passes(race_timeouts, tmp_path)
