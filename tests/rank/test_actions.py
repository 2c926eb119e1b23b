"""Each action, on real ranks."""

import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import faultlab
from tests.support import checks_of, fault, launch_of, results, script, three_steps


def test_with_no_fault_every_rank_finishes(lab):
    run = lab.run(three_steps, ranks=3)
    assert results(run) == [[3, 3, 3]] * 3
    assert [rank.exit for rank in run.ranks] == [0, 0, 0]


def test_kill(lab):
    run = lab.run(three_steps, faults=[faultlab.Fault(do="kill", rank=1, at="all_reduce", nth=3)])
    assert (run.ranks[1].exit, run.ranks[1].signal) == (None, "SIGKILL")
    assert run.ranks[0].error.type == "RuntimeError"
    assert run.waits(rank=0)[-1].ended == "raised"
    assert [wait.ended for wait in run.waits(rank=1) if wait.op == "all_reduce"] == ["completed"] * 2


def test_signal_reaches_the_programs_handler(lab):
    def program():
        caught = []
        signal.signal(signal.SIGUSR1, lambda number, _: caught.append(number))
        three_steps()
        return caught

    assert results(lab.run(program, faults=[fault("signal", signal="SIGUSR1")])) == [[], [signal.SIGUSR1]]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_signal_with_no_handler_ends_the_rank(lab, name):
    assert lab.run(three_steps, faults=[fault("signal", signal=name)]).ranks[1].signal == name


@pytest.mark.parametrize("error", ["OSError", "torch.distributed.DistNetworkError"])
def test_raise(lab, error):
    run = lab.run(three_steps, faults=[fault("raise", error=error, message="boom")])
    raised = run.ranks[1].error
    assert (raised.type, raised.message, raised.origin) == (error.split(".")[-1], "boom", "injected")
    assert "faultlab/rank" not in raised.traceback


def test_raise_of_what_does_not_exist_proves_nothing(lab):
    run = lab.run(three_steps, faults=[fault("raise", error="torch.NoSuchError")], check=False)
    assert run.verdict == "invalid"
    assert "torch.NoSuchError" in run.reasons[0]


@pytest.mark.parametrize("gil", [False, True])
def test_hang_stops_other_threads_only_with_the_gil(lab, gil):
    def tick():
        while True:
            faultlab.point("tick")
            time.sleep(0.01)

    def program(rank):
        if rank == 1:
            threading.Thread(target=tick, daemon=True).start()
        three_steps()

    run = lab.run(program, faults=[fault("hang", gil=gil)], comm_timeout="2s")
    hung = launch_of(run).ranks[1]
    assert (hung.calls[-1].t > launch_of(run).firings[0].t + 1) is not gil
    assert hung.exit.ended_as == "stopped"
    assert "Timed out" in run.ranks[0].error.message


@pytest.mark.parametrize("do", ["delay", "freeze"])
def test_a_pause_holds_the_peer_up_and_then_all_goes_on(lab, do):
    run = lab.run(three_steps, faults=[fault(do, nth=2, duration="300ms")])
    (firing,) = launch_of(run).firings
    peers_wait = [wait for wait in run.waits(rank=0) if wait.op == "all_reduce"][1]
    assert peers_wait.end >= firing.until >= firing.t + 0.3
    assert results(run) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("at", ["all_reduce", "monitored_barrier", "recv", "store.get", "new_group"])
def test_timeout_is_the_backends_own_and_comes_at_once(lab, at):
    def program(rank):
        store = dist.distributed_c10d._get_default_store()
        store.set(f"key{rank}", "value")
        faultlab.point("ready")
        operations = {
            "all_reduce": lambda: dist.all_reduce(torch.ones(1)),
            "monitored_barrier": dist.monitored_barrier,
            "recv": lambda: dist.recv(torch.ones(1), 1),
            "store.get": lambda: store.get("key0"),
            "new_group": dist.new_group,
        }
        if rank == 0:
            operations[at]()
        threading.Event().wait()

    faults = [
        fault("hang", at="point:ready"),
        fault("timeout", rank=0, at=at, **({"key": "*key0"} if at == "store.get" else {})),
    ]
    run = lab.run(program, faults=faults, comm_timeout="10 min", check=False)
    assert re.search("Timed out waiting 1ms|timeout after 1ms", run.ranks[0].error.message)
    assert not run.findings


def test_after_a_timeout_the_group_is_broken_as_after_a_real_one(lab):
    def program():
        errors = []
        for _ in range(2):
            try:
                dist.all_reduce(torch.ones(1))
            except RuntimeError as error:
                errors.append(str(error))
        return errors

    first, second = results(lab.run(program, faults=[fault("timeout", rank=0)]))[0]
    assert "Timed out" in first
    assert "pair closure" in second


def test_skip_by_all_leaves_the_tensor_alone(lab):
    run = lab.run(three_steps, faults=[fault("skip", rank="all", nth=2)])
    assert results(run) == [[2, 1, 2]] * 2


def test_skip_by_one_is_a_mismatch(lab):
    def program():
        dist.all_reduce(torch.ones(1))
        dist.barrier()

    run = lab.run(program, ranks=3, faults=[fault("skip")], comm_timeout="2s", check=False)
    assert (run.findings[0].check, run.findings[0].culprits) == ("mismatch", (1,))


@pytest.mark.parametrize("store", ["file", "tcp"])
@pytest.mark.parametrize("when", ["before", "blocked"])
def test_exit_deletes_groups_and_store_first(lab, store, when):
    faults = [fault("exit", rank=0, nth=2, when=when, code=7, id="exit")]
    if when == "blocked":
        faults.append(fault("delay", nth=2, duration="1s"))
    run = lab.run(three_steps, store=store, faults=faults, expect={"store_removed": store == "file"})
    leaving = launch_of(run).ranks[0].leaving
    assert (run.ranks[0].exit, leaving.how, leaving.remained, bool(leaving.alive)) == (
        7,
        "injected",
        (),
        False,
    )


def test_exit_without_cleanup_leaves_the_file(lab):
    faults = [fault("exit", cleanup=False)]
    run = lab.run(three_steps, store="file", faults=faults, expect={"store_removed": True}, check=False)
    assert checks_of(run) == {"leak"}
    assert all(map(os.path.exists, launch_of(run).store_files))


def test_abort_of_a_group_frees_its_waiter(lab):
    faults = [fault("hang"), fault("abort", rank=0, when="blocked", via="faultlab")]
    run = lab.run(three_steps, faults=faults, comm_timeout="10 min", expect={"abort_within": "10s"})
    (abort,) = launch_of(run).aborts
    assert [(wait.op, wait.ended) for wait in abort.waits] == [("all_reduce", "aborted")]


def test_abort_of_a_work_makes_its_wait_return_false(lab):
    def program(rank):
        return (dist.irecv if rank == 0 else dist.isend)(torch.ones(1), 1 - rank).wait()

    abort = fault("abort", rank=0, at="recv", when="blocked", via="faultlab", scope="work")
    run = lab.run(program, faults=[fault("hang", at="send"), abort], expect={"abort_within": "10s"})
    assert results(run)[0] is False


def test_abort_that_meets_no_waiter_is_invalid(lab):
    run = lab.run(three_steps, faults=[fault("abort", at="exit", via="torch")], check=False)
    assert run.verdict == "invalid"
    assert "waiter" in run.reasons[0]


@pytest.mark.parametrize("start_method", ["warm", "cold"])
def test_raise_before_the_first_line_and_after_the_last(lab, tmp_path, start_method):
    program = tmp_path / "program.py"
    program.write_text("print('ran')")
    faults = [fault("raise", rank=0, at="start"), fault("raise", rank=1, at="exit")]
    run = lab.run(program, faults=faults, start_method=start_method, check=False)
    assert (run.findings, ["never met" in reason for reason in run.reasons]) == ((), [True])
    assert [(rank.exit, rank.error.origin, "ran" in rank.output) for rank in run.ranks] == [
        (1, "injected", False),
        (1, "injected", True),
    ]


def test_faults_at_init_and_destroy(lab, tmp_path):
    program = script(
        tmp_path, "dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group()"
    )
    faults = [fault("delay", rank=0, at="init", duration="10ms"), fault("kill", at="destroy", when="after")]
    run = lab.run(program, faults=faults)
    assert [(firing.call.op, firing.call.done is not None) for firing in launch_of(run).firings] == [
        ("init", True),
        ("destroy", True),
    ]
