"""The time limit, the early verdict, and what is done to the ranks then."""

import faulthandler
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import faultlab
from faultlab.observe import tap
from faultlab.system.linux import is_running
from tests.support import checks_of, fault, launch_of, three_steps

FOREVER = {"comm_timeout": "30 min", "check": False}


@pytest.mark.parametrize(
    ("stall", "needed"),
    [(fault("hang"), "teardown"), (fault("hang", gil=True), "kill"), (fault("freeze"), "kill")],
    ids=["hang", "gil", "freeze"],
)
def test_a_wait_that_nothing_can_end_is_reported_early_with_all_stacks(lab, stall, needed):
    run = lab.run(three_steps, faults=[stall], time_limit="10 min", **FOREVER)
    launch = launch_of(run)
    assert launch.stuck.early
    assert [(f.check, f.ranks, f.culprits) for f in run.findings] == [("hang", (0,), (1,))]
    assert "30 min" in run.findings[0].message
    assert [rank.exit.needed for rank in launch.ranks] == ["teardown", needed]
    assert all("three_steps" in rank.stacks for rank in launch.ranks)


@pytest.mark.slow
def test_at_the_limit_ranks_get_to_release_their_store(lab):
    run = lab.run(lambda: time.sleep(1000), store="file", time_limit="3s", check=False)
    launch = launch_of(run)
    assert (checks_of(run), launch.stuck.early) == ({"hang"}, False)
    assert [rank.exit.needed for rank in launch.ranks] == ["teardown"] * 2
    assert list(launch.store_files.values()) == [False]


RESCUES = {
    "timer": lambda: threading.Timer(1.5, os._exit, [9]).start(),
    "alarm": lambda: signal.setitimer(signal.ITIMER_REAL, 1.5),
    "faulthandler": lambda: faulthandler.dump_traceback_later(1.5, exit=True),
    "child": lambda: subprocess.Popen(["sh", "-c", f"sleep 1.5; kill {os.getpid()}"]),
}


@pytest.mark.parametrize("rescue", RESCUES)
@pytest.mark.parametrize("in_rank", [0, 1])
def test_no_early_verdict_while_something_could_end_the_wait(lab, rescue, in_rank):
    def program(rank):
        kept = RESCUES[rescue]() if rank == in_rank else None
        three_steps()
        return kept

    run = lab.run(program, faults=[fault("hang")], **FOREVER)
    assert launch_of(run).stuck is None
    assert launch_of(run).ranks[in_rank].exit.ended_as is None


@pytest.mark.parametrize(
    "faults",
    [
        [fault("freeze", duration="1.5s")],
        [fault("delay", duration="1.5s", at="store.get")],
        [fault("delay", rank=0, duration="4s", at="init")],  # its peer sleeps ever longer between tries
        [fault("kill", later="1.5s"), fault("hang")],
    ],
    ids=["thaw", "delay in init", "late host", "later"],
)
@pytest.mark.slow
def test_no_early_verdict_while_a_fault_is_not_over(lab, faults):
    assert lab.run(three_steps, faults=faults, **FOREVER).verdict == "pass"


def test_a_stopped_rank_gets_the_time_that_within_allows_it(lab):
    def program(rank):
        if rank == 1:
            threading.Timer(1, os._exit, [9]).start()

    keys = {"faults": [fault("hang", at="exit")], "check": False}
    expect = {"ignore": ["cleanup"], "ranks": {1: {"exit": 9, "within": "30s"}}}
    assert lab.run(program, expect=expect, **keys).verdict == "pass"
    assert checks_of(lab.run(lambda: None, expect={"ranks": {1: {"within": "300ms"}}}, **keys)) == {"outcome"}


def outlive_a_peer_beside_a_thread(rank):
    threading.Thread(target=faultlab.point, args=["beat"], daemon=True).start()
    while not tap.observer.triggers.acting and rank == 0:
        time.sleep(0.01)
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    while rank == 0 and is_running(pids[1]):
        time.sleep(0.01)
    return "went on"


def test_a_hang_in_a_side_thread_lets_the_main_one_go_on(lab):
    run = lab.run(outlive_a_peer_beside_a_thread, faults=[fault("hang", rank=0, at="point:beat")])
    assert (run.ranks[0].values["result"], launch_of(run).ranks[0].exit.code) == ("went on", 0)


def train_in_a_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(three_steps).result()


def test_a_rank_that_waits_for_its_hung_thread_is_ended_early_and_not_blamed(lab):
    run = lab.run(train_in_a_thread, ranks=1, faults=[fault("hang", rank=0)], time_limit="10 min")
    assert launch_of(run).stuck.early


def wait_for_a_slow_callback(rank):
    gate = dist.distributed_c10d._get_default_store()
    if rank == 1:
        gate.wait(["hung on"])
    future = dist.barrier(async_op=True).get_future()
    if rank == 0:
        future = future.then(lambda _: time.sleep(2))
        gate.set("hung on", "")
    future.wait()
    dist.barrier()


def test_a_callback_in_gloos_thread_is_no_hang(lab):
    assert lab.run(wait_for_a_slow_callback, **FOREVER).verdict == "pass"


def answer_late(opened):
    """From outside the run, and later than an early verdict would come."""

    def answer():
        store = opened()
        store.wait(["asked"])
        time.sleep(1.5)
        store.set("answer", "1")

    threading.Thread(target=answer, daemon=True).start()


def ask(store):
    store.set("asked", "1")
    store.get("answer")


@pytest.mark.slow
def test_no_early_verdict_while_connected_to_a_peer_outside_the_run(lab):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = server.port
    answer_late(lambda: server)
    assert lab.run(lambda: ask(dist.TCPStore("127.0.0.1", port)), **FOREVER).verdict == "pass"


@pytest.mark.slow
def test_no_early_verdict_at_a_file_store_outside_the_run(lab, tmp_path):
    path = str(tmp_path / "store")
    kept = dist.FileStore(path, -1)
    answer_late(lambda: kept)
    run = lab.run(lambda: ask(dist.FileStore(path, -1)), **FOREVER)
    assert (launch_of(run).stuck, checks_of(run)) == (None, set())


@pytest.mark.slow
def test_no_early_verdict_while_a_client_from_outside_could_connect(lab, tmp_path):
    def host():
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        (tmp_path / "port").write_text(str(store.port))
        store.get("answer")

    def answer():
        while not (tmp_path / "port").exists():
            time.sleep(0.01)
        time.sleep(1.5)
        dist.TCPStore("127.0.0.1", int((tmp_path / "port").read_text())).set("answer", "1")

    threading.Thread(target=answer, daemon=True).start()
    assert lab.run(host, ranks=1, **FOREVER).verdict == "pass"


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_a_key_that_nobody_sets_in_the_runs_own_store_is_reported_early(lab, store):
    run = lab.run(lambda: dist.distributed_c10d._get_default_store().get("never"), store=store, **FOREVER)
    assert launch_of(run).stuck.early
