"""`target: children`"""

import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import faultlab
from tests.support import checks_of, fault, results, three_steps


def loads():
    for batch in DataLoader(torch.ones(6), num_workers=1):
        dist.all_reduce(batch)
    return "done"


def test_a_rank_may_fail_loudly_when_its_worker_is_killed(lab):
    run = lab.run(loads, faults=[fault("kill", at="batch", target="children")])
    assert (run.ranks[1].signal, run.ranks[1].error.type) == (None, "RuntimeError")
    assert "DataLoader worker" in run.ranks[1].error.message


def test_a_bug_in_the_handler_still_fails(lab):
    def program():
        try:
            loads()
        except RuntimeError as error:
            print(error.worker)

    run = lab.run(program, faults=[fault("kill", at="batch", target="children")], check=False)
    assert "AttributeError" in run.findings[0].message


def test_a_frozen_worker_goes_on(lab):
    run = lab.run(loads, faults=[fault("freeze", at="batch", target="children", duration=0.05)])
    assert results(run) == ["done", "done"]


@pytest.mark.slow
def test_a_rank_that_waits_for_a_frozen_worker_hangs(lab):
    faults = [fault("freeze", at="batch", target="children")]
    assert "hang" in checks_of(lab.run(loads, faults=faults, time_limit=3, check=False))


def test_with_no_children_the_fault_never_fires(lab):
    run = lab.run(three_steps, faults=[fault("kill", target="children")], check=False)
    assert run.verdict == "invalid"
    assert "child processes" in run.reasons[0]


SLOW_TO_DIE = """
import threading, time
threading.Thread(target=time.sleep, args=[600]).start()
memory = b"x" * (200 << 20)  # The kernel needs some milliseconds to free this.
print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("action", [{"do": "kill"}, {"do": "signal", "signal": "SIGKILL"}])
def test_the_rank_goes_on_only_when_its_killed_child_has_ended(lab, action):
    def program():
        child = subprocess.Popen([sys.executable, "-S", "-c", SLOW_TO_DIE], stdout=subprocess.PIPE)
        child.stdout.readline()
        faultlab.point("started")
        return child.poll()

    run = lab.run(program, ranks=1, faults=[fault(rank=0, at="point:started", target="children", **action)])
    assert results(run) == [-signal.SIGKILL]
