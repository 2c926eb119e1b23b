import ctypes
import fcntl
import os
import re
import socket
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from faultlab import recovery
from faultlab.c10d import census, native
from faultlab.c10d.facts import GLOO_LOOP_THREAD, STORE_THREAD_PREFIX
from faultlab.recovery import pinned, teardown
from tests.recovery.ranks import in_thread, run, store_is_released, until, until_blocked

KEPT = []


def socket_inodes():
    return set(census.sockets().values())


def exit_and_show(before):
    """Exits with 7, after printing the native evidence."""

    def report(remained):
        print("evidence:", remained, census.native_threads(), len(socket_inodes() - before))

    teardown.exit_after_teardown(7, 10, report)


def assert_clean(ended):
    assert ended.exit == 7, ended.output
    assert "evidence: [] [] 0\n" in ended.output, ended.output
    assert "went on" not in ended.output


def exit_when(condition, before):
    threading.Thread(target=lambda: (until(condition), exit_and_show(before))).start()


def unpinned(before):
    exit_and_show(before)


def pinned_by_ddp(before):
    exit_and_show(before)


def pinned_by_work_after_destroy(before):
    KEPT.append(dist.irecv(torch.ones(1), src=1))
    dist.destroy_process_group()
    exit_and_show(before)


def inside_a_kernel(before):
    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", lambda *_: exit_and_show(before), "BackendSelect")
    dist.all_reduce(torch.ones(1))


def beside_a_blocked_collective(before):
    threading.Thread(target=lambda: (until_blocked(2), exit_and_show(before))).start()
    in_thread(lambda: dist.recv(torch.ones(1)))
    dist.all_reduce(torch.ones(1))


def beside_a_blocked_backward(before):
    threading.Thread(target=lambda: (until_blocked(), exit_and_show(before))).start()
    KEPT[0](torch.ones(2)).sum().backward()


def beside_a_blocked_destroy(before):
    dist.all_reduce(torch.ones(1), async_op=True)
    exit_when(lambda: not dist.is_initialized(), before)
    dist.destroy_process_group()


def beside_a_blocked_store_call(before):
    store = dist.group.WORLD.get_group_store()
    exit_when(lambda: native.is_asleep(os.getpid()), before)
    store.get("never")


def beside_a_blocked_new_group(before):
    loops = census.native_threads().count(GLOO_LOOP_THREAD)
    exit_when(lambda: census.native_threads().count(GLOO_LOOP_THREAD) > loops, before)
    dist.new_group()


def beside_a_busy_thread(before):
    exit_when(lambda: True, before)
    while True:
        dist.all_reduce(torch.ones(1), group=KEPT[0])


def exit_from(job, situation, store):
    before = socket_inodes() - {os.fstat(job.listener.fileno()).st_ino}
    if store == "file":
        job.listener.close()
    job.init(store)
    if situation in (pinned_by_ddp, beside_a_blocked_backward):
        KEPT.append(DistributedDataParallel(torch.nn.Linear(2, 2)))
    if situation is beside_a_busy_thread:
        KEPT.append(dist.new_group([0]))
    job.meet()
    if job.rank == 1:
        job.outlive_first_rank()
        assert store == "tcp" or job.store_file.exists(), "this rank still uses it"
        exit_and_show(before)
    try:
        situation(before)
    finally:
        os.write(1, b"went on\n")


@pytest.mark.parametrize("store", ["file", "tcp"])
@pytest.mark.parametrize(
    "situation",
    [
        unpinned,
        pinned_by_ddp,
        pinned_by_work_after_destroy,
        inside_a_kernel,
        beside_a_blocked_collective,
        beside_a_blocked_backward,
        beside_a_blocked_destroy,
        beside_a_blocked_store_call,
        beside_a_blocked_new_group,
        beside_a_busy_thread,
    ],
)
def test_the_exit_is_clean(tmp_path, situation, store):
    for ended in run(exit_from, tmp_path, situation, store):
        assert_clean(ended)
    assert store_is_released(tmp_path)


def exit_while_hosting(job, use_libuv):
    address = job.listener.getsockname()

    def report(remained):
        with socket.socket() as probe:
            print("evidence:", remained, census.native_threads(), int(probe.connect_ex(address) == 0))

    def side():
        until(lambda: census.native_threads())
        teardown.exit_after_teardown(7, 10, report)

    job.size = 2  # so that the constructor waits for a rank that never comes
    threading.Thread(target=side).start()
    job.tcp_store(use_libuv=use_libuv)


@pytest.mark.parametrize("use_libuv", [True, False])
def test_the_port_closes_while_the_store_is_being_built(tmp_path, use_libuv):
    assert_clean(*run(exit_while_hosting, tmp_path, use_libuv, ranks=1))


def exit_while_a_constructor_polls(job, use_libuv):
    """Holds the teardown, once it has found the server, until the constructor has used its socket again."""
    main, start_record = threading.get_native_id(), native.start_record

    def sleeps():
        status = Path(f"/proc/self/task/{main}/status").read_text()
        return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[1])

    def held(call, thread_name):
        record, before = start_record(call, thread_name), sleeps()
        if record and thread_name == STORE_THREAD_PREFIX and not pinned._stopped_servers:
            until(lambda: sleeps() > before + 5 or main in teardown._parked)
        return record

    native.start_record = held
    exit_while_hosting(job, use_libuv)


@pytest.mark.parametrize("use_libuv", [True, False])
def test_the_teardown_makes_no_constructor_free_the_server_that_it_is_stopping(tmp_path, use_libuv):
    assert_clean(*run(exit_while_a_constructor_polls, tmp_path, use_libuv, ranks=1))


def exit_inside_rendezvous(job):
    before = socket_inodes()

    class Exiting(dist.Store):
        def set(self, key, value):
            exit_and_show(before)

    KEPT.extend([Exiting(), dist.FileStore(str(job.store_file), 1)])
    dist.init_process_group("gloo", store=KEPT[0], rank=0, world_size=2)


def test_the_exit_is_clean_from_inside_gloos_rendezvous(tmp_path):
    assert_clean(*run(exit_inside_rendezvous, tmp_path, ranks=1))
    assert store_is_released(tmp_path)


def exit_plainly(job):
    job.init()
    teardown.listeners.append(lambda remained: print(" remained:", remained, end=""))
    print("buffered", end="")
    recovery.forced_exit(3, grace=timedelta(seconds=10))


def test_forced_exit_flushes_and_says_nothing_when_clean(tmp_path):
    (ended,) = run(exit_plainly, tmp_path, ranks=1)
    assert ended.exit == 3
    assert ended.output.endswith("buffered remained: []")
    assert "faultlab" not in ended.output


def exit_with_locked_store(job):
    job.init()
    fcntl.flock(os.open(job.store_file, os.O_RDONLY), fcntl.LOCK_EX)
    KEPT.append(dist.group.WORLD)
    recovery.forced_exit(3, grace=0.5)


def test_what_blocks_is_reported_after_the_grace(tmp_path):
    (ended,) = run(exit_with_locked_store, tmp_path, ranks=1)
    assert ended.exit == 3
    assert "the forced exit is not clean: the grace ran out while" in ended.output


def exit_into_deadlock(job):
    teardown.exit_after_teardown(3, 0, lambda _: ctypes.PyDLL(None).sleep(3600))


def test_the_exit_is_bounded_with_the_gil_held(tmp_path):
    assert run(exit_into_deadlock, tmp_path, ranks=1)[0].exit == 3


def exit_in_forked_child(job):
    job.init()
    if not (child := os.fork()):
        recovery.forced_exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    dist.barrier()
    assert job.store_file.exists()
    job.meet()


def test_a_forked_child_leaves_its_parents_group_alone(tmp_path):
    assert [ended.exit for ended in run(exit_in_forked_child, tmp_path)] == [0, 0]


def exit_on_unknown_build(job, pin):
    native.Function("_ZN4gloo7missingEv")
    job.init()
    KEPT.append(DistributedDataParallel(torch.nn.Linear(2, 2)))
    local = dist.group.WORLD if pin else None
    recovery.forced_exit(3, grace=60)  # the search for holders is slow on a busy machine
    del local


@pytest.mark.parametrize("pin", [False, True])
def test_an_unknown_build_drops_references_and_names_those_it_cannot(tmp_path, pin):
    (ended,) = run(exit_on_unknown_build, tmp_path, pin, ranks=1)
    assert ended.exit == 3
    assert ("variable `local` of exit_on_unknown_build()" in ended.output) == pin, ended.output
    assert (tmp_path / "store").exists() == pin


@pytest.mark.parametrize(
    ("code", "grace", "error"),
    [("1", 1, TypeError), (256, 1, ValueError), (1, "5s", TypeError), (1, -1, ValueError)],
)
def test_bad_arguments_are_refused(code, grace, error):
    with pytest.raises(error, match="must be"):
        recovery.forced_exit(code, grace=grace)
