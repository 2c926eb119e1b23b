"""What needs CUDA itself."""

import pytest

from tests.nccl.running import run, summary
from tests.support import fault, launch_of

pytestmark = pytest.mark.gpu
PASSED = ("pass", [])


def test_observing_waits_for_no_gpu_and_its_own_work_is_no_wait(lab, gpu):
    warm = fault("delay", rank=0, at="point:warm", duration=0.01)
    expect = {"unblocked_within": 1, "agree": ["weights"], "replicas_agree": True, "finite": True}
    result = run(lab, gpu, "gpu_only.py", "backlog", faults=[warm], expect=expect)
    assert summary(result) == PASSED, result.reasons
    for rank in result.ranks:
        assert rank.values["host_s"] < 0.5 < 1.5 < rank.values["device_s"]


def test_a_graph_can_be_captured_but_its_waits_are_unseen(lab, gpu):
    expect = {"unblocked_within": 60, "values": {"weight": -5}}
    result = run(lab, gpu, "gpu_only.py", "graph", expect=expect)
    assert summary(result) == ("invalid", [])
    assert ["the program uses a CUDA graph" in reason for reason in result.reasons] == [True]


def test_each_backend_of_a_group_has_its_own_order(lab, gpu):
    result = run(lab, gpu, "gpu_only.py", "mixed", expect={"unblocked_within": 60})
    assert summary(result) == PASSED, result.reasons
    assert {call.detail.get("backend") for call in launch_of(result).calls} >= {"gloo", "nccl"}


def test_a_forced_exit_with_two_groups_stuck(lab, gpu):
    expect = {"ranks": {0: {"exit": 3, "within": 10}}}
    result = run(
        lab, gpu, "gpu_only.py", "forced_exit", faults=[fault("hang", at="point:queued")], expect=expect
    )
    assert summary(result) == PASSED, result.reasons
    assert "faultlab" not in result.ranks[0].output


def test_fsdp_and_split_groups(lab, gpu):
    result = run(lab, gpu, "gpu_only.py", "mesh", expect={"unblocked_within": 60})
    assert summary(result) == PASSED, result.reasons
    waited = {wait.op for wait in result.waits(0) if wait.call.detail.get("backend") == "nccl"}
    assert waited >= {"all_gather", "reduce_scatter", "all_reduce"}
    assert len(launch_of(result).groups) >= 2


def test_the_virtual_clock_keeps_real_time(lab, gpu):
    late = fault("delay", nth=2, duration=2)
    result = run(lab, gpu, "steps.py", "blocking", 30, faults=[late], clock="virtual")
    assert summary(result) == PASSED, result.reasons
    clock = result.to_json()["clock"]
    assert clock["skipped"] < 1
    assert any("uses a GPU" in reason for reason in clock["reasons"])
