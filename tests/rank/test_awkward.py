"""Awkward programs get the right verdict."""

import os
import resource
import signal
import sys
import threading
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import faultlab
from tests.support import checks_of, fault, launch_of, results, script, three_steps


def test_one_that_closes_every_descriptor(lab, tmp_path):
    body = """
        os.closerange(3, 1 << 16)
        mine = [open(f"mine-{RANK}-{n}", "w") for n in range(20)]
        dist.init_process_group("gloo")
        for _ in range(2000):  # more than fits in one window of the spool
            dist.all_reduce(torch.ones(1))
    """
    run = lab.run(script(tmp_path, body), faults=[fault("kill", nth=1500)])
    assert launch_of(run).firings[0].call.nth == 1500
    assert {path.stat().st_size for path in (run.dir / "work").iterdir()} == {0}


def test_one_that_changes_folder_and_handles_every_signal(lab):
    def program():
        os.chdir("/")
        for number in set(range(1, signal.SIGRTMIN - 2)) - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda *_: None)
        three_steps()

    run = lab.run(program, faults=[fault("hang")], comm_timeout="10 min", check=False)
    assert checks_of(run) == {"hang"}
    assert "three_steps" in launch_of(run).ranks[0].stacks


def test_one_with_data_loader_workers(lab):
    def program():
        for batch in torch.utils.data.DataLoader(torch.ones(4, 1), num_workers=1):
            dist.all_reduce(batch)
        return batch.item()

    assert results(lab.run(program)) == [2, 2]
    assert lab.run(program, faults=[fault("raise", nth=2)], comm_timeout="5s").verdict == "pass"


def test_values_that_neither_pickle_nor_json_can_hold(lab):
    def program():
        loop = []
        loop.append(loop)
        faultlab.record("loop", loop)
        faultlab.record("odd", {1: float("nan"), "set": {2, 1}, "tensor": torch.ones(2), "text": "\ud800\n"})
        return threading.Lock()

    values = lab.run(program, ranks=1).ranks[0].values
    assert values["odd"] == {"1": "nan", "set": [1, 2], "tensor": [1, 1], "text": "\ud800\n"}
    assert "lock" in values["result"]
    assert "..." in str(values["loop"])


def test_values_whose_text_leaves_out_their_state_prove_no_agreement(lab):
    def program(rank):
        faultlab.record("module", torch.nn.Linear(1, 1))
        faultlab.record("object", object())
        faultlab.record("dtype", torch.float32)
        close = torch.tensor(1 + rank * 1e-6)
        faultlab.record("rounded", slice(close))
        return SimpleNamespace(held=deque([{1: close}.values()]))

    run = lab.run(program, expect={"agree": ["module", "object", "dtype", "rounded"]}, check=False)
    assert run.ranks[0].values["result"] == {"held": [[1]]}
    assert (run.verdict, [reason.split("'")[1] for reason in run.reasons]) == (
        "invalid",
        ["module", "object", "rounded"],
    )


@pytest.mark.slow
def test_a_dtensor_is_recorded_as_its_shard(lab):
    def program(rank):
        from torch.distributed.tensor import DTensor, init_device_mesh

        return DTensor.from_local(torch.full((1,), rank), init_device_mesh("cpu", (2,)))

    assert [rank.values["result"] for rank in lab.run(program).ranks] == [[0], [1]]


@pytest.mark.parametrize("megabytes", [20, pytest.param(2100, marks=pytest.mark.slow)])
def test_one_that_prints_a_flood(lab, megabytes):
    def program():
        print("first=1")
        for _ in range(megabytes):
            sys.stdout.write(("x" * 1023 + "\n") * 1024)
        print("last=2")

    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    values = {"first": r"first=(\d)", "last": r"last=(\d)"}
    run = lab.run(program, ranks=1, values=values, expect={"ranks": {0: {"output": "first"}}}, time_limit=300)
    try:
        assert (run.ranks[0].values["first"], run.ranks[0].values["last"]) == (1, 2)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb < 200_000
    finally:
        (run.dir / "rank-0.stdout").unlink()


def test_events_from_many_threads_are_all_kept(lab):
    def program():
        def mark():
            for _ in range(3000):
                faultlab.point("mark")

        sys.setswitchinterval(1e-5)
        threads = [threading.Thread(target=mark) for _ in range(4)]
        [thread.start() for thread in threads]
        faultlab.record("long", "x" * 3_000_000)
        [thread.join() for thread in threads]

    run = lab.run(program, ranks=1)
    assert sum(call.op == "point:mark" for call in launch_of(run).calls) == 12_000
    assert len(run.ranks[0].values["long"]) == 3_000_000


def test_a_generator_has_not_run_and_does_not_pass(lab):
    def program():
        yield three_steps()

    assert "generator" in lab.run(program, check=False).ranks[0].error.message


@pytest.mark.slow
def test_sixty_four_ranks(lab):
    run = lab.run(three_steps, ranks=64, comm_timeout="2 min", time_limit="4 min")
    assert results(run) == [[64] * 3] * 64
