"""nccl2, as far as it can be tried without a GPU, and a backend that faultlab does not know."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.nccl.running import run, summary, waits
from tests.support import fault, script

pytestmark = pytest.mark.slow


@pytest.fixture
def nccl2(events):
    return events | {"QUEUED_NAME": "nccl2"}


@pytest.mark.parametrize(
    ("way", "at"), [("blocking", "all_reduce"), ("async", "all_reduce"), ("barrier",) * 2]
)
def test_its_waits_are_followed(lab, nccl2, way, at):
    late = fault("delay", at=at, nth=2, duration=1.3)
    result = run(lab, nccl2, "steps.py", way, 30, faults=[late], expect={"unblocked_within": 0.6})
    assert summary(result) == ("fail", [("unblock", (0,), (1,))])


def test_its_barrier_blocks_the_host_as_it_does_without_faultlab(lab, nccl2):
    late = fault("delay", at="barrier", duration=1)
    result = run(lab, nccl2, "steps.py", "timed_barrier", 30, faults=[late])
    assert result.ranks[0].values["longest_s"] > 0.5


def test_its_watchdog_is_an_acceptable_end(lab, nccl2):
    result = run(lab, nccl2, "steps.py", "blocking", 2, faults=[fault("kill", nth=2)])
    assert (summary(result), result.ranks[0].signal) == (("pass", []), "SIGABRT")


def test_an_abort_wakes_its_waiters(lab, nccl2):
    faults = [fault("hang", nth=2), fault("abort", rank=0, nth=2, when="blocked", via="faultlab")]
    result = run(lab, nccl2, "steps.py", "blocking", 30, faults=faults, expect={"abort_within": 3})
    assert summary(result) == ("pass", []), result.reasons
    assert {wait.ended for wait in waits(result, 0) if wait.call.nth == 2} == {"aborted"}


def test_a_forced_exit_does_not_wait_for_it(lab, nccl2):
    keys = {
        "faults": [fault("hang", at="point:connected")],
        "expect": {"ranks": {0: {"exit": 3, "within": 10}}},
    }
    assert summary(run(lab, nccl2, "giving_up.py", **keys)) == ("pass", [])


def test_an_unknown_backend_never_passes(lab, events):
    result = run(lab, events | {"QUEUED_NAME": "nccl3"}, "steps.py", "blocking", 30)
    assert summary(result) == ("invalid", [])
    assert "communicates over nccl3" in result.reasons[0]


@pytest.mark.skipif(not (dist.is_nccl_available() and torch.__version__ >= "2.14"), reason="needs nccl2")
def test_an_abort_reaches_the_real_class(tmp_path):
    """A group that waits to be reconfigured can be made without a GPU, though its abort asks for a driver."""
    body = """
    from faultlab import recovery
    dist.init_process_group("nccl2", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True)
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    type(backend).abort = lambda self: print("aborted", self.name(), flush=True)
    recovery.abort()
    os._exit(0)
    """
    command = ["env", "RANK=0", sys.executable, script(tmp_path, body)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stdout) == (0, "aborted nccl2\n"), done.stderr
