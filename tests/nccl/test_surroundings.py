"""Starting, reading weights and leaving, for a process that uses a GPU."""

import json
import os
import subprocess

import pytest

from tests.nccl.running import PROGRAMS, run, short_limit_s, summary
from tests.support import fault, faultlab, launch_of

HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
DRIVER = """
static int status = 3;
int cuInit(unsigned flags) { return status = 0; }
int cuDeviceGetCount(int *count) { return status; }
"""


def handling():
    return os.environ[HANDLING]


def test_ranks_handle_errors_as_under_torchrun(lab):
    assert lab.run(handling, ranks=1).ranks[0].values["result"] == "1"


@pytest.mark.slow
@pytest.mark.parametrize("initializes", [False, True])
def test_nothing_is_forked_once_cuda_is_initialized(lab, tmp_path, initializes):
    driver = tmp_path / "driver.so"
    build = ["gcc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", driver]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    module = f"import ctypes, os\nPID = os.getpid()\ndriver = ctypes.CDLL('{driver}')\n"
    (tmp_path / "uses_cuda.py").write_text(module + ("driver.cuInit(0)" if initializes else ""))
    (program := tmp_path / "train.py").write_text("import os, uses_cuda\nprint(uses_cuda.PID == os.getpid())")
    result = lab.run(run=program, ranks=1, preload=["uses_cuda"], env={"PYTHONPATH": str(tmp_path)})
    assert result.ranks[0].output.split() == [str(initializes)]
    assert any("initializes CUDA" in note for note in launch_of(result).cold_starts) == initializes


@pytest.mark.slow
def test_weights_that_are_read_late_are_those_of_their_step(lab):
    expect = {"finite": True}
    plain, late = (run(lab, {}, "slow_gpu.py", *args, ranks=1, expect=expect) for args in ((), ("late",)))
    assert summary(plain) == summary(late) == ("pass", [])
    assert late.ranks[0].values["weights"] == plain.ranks[0].values["weights"]
    (expected,), (found,) = launch_of(plain).ranks, launch_of(late).ranks
    for ours, theirs in zip(found.state.weights, expected.state.weights, strict=True):
        assert ours.digests == theirs.digests
        assert (ours.step or {}) | {"generators": None} == (theirs.step or {}) | {"generators": None}
    steps = [call.t for call in found.calls if call.op == "step"]
    # The weights are read once more at the end.
    assert [sum(t < weights.t for t in steps) for weights in found.state.weights] == [1, 2, 3, 3]


def test_a_forced_exit_with_two_groups_stuck(lab, nccl):
    keys = {
        "faults": [fault("hang", at="point:connected")],
        "expect": {"ranks": {0: {"exit": 3, "within": 10}}},
    }
    result = run(lab, nccl, "giving_up.py", **keys)
    assert summary(result) == ("pass", []), result.reasons
    assert "faultlab" not in result.ranks[0].output


def test_an_audit_judges_a_long_wait_by_its_timeout(nccl, tmp_path):
    """No clock can skip it, and the audit must not take it for a job that never ends."""
    scenario = {
        "run": [str(PROGRAMS / "steps.py"), "blocking", "900"],
        "env": nccl,
        "time_limit": short_limit_s(nccl),
    }
    (tmp_path / "job.yaml").write_text(json.dumps(scenario))
    done = faultlab("audit", "job.yaml", "--only", "stall", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a hung rank blocks the job for 15 min" in done.stdout
    assert "the job uses a GPU" in done.stdout
