"""What needs CUDA itself."""

import pytest
import torch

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


def test_a_preloaded_module_may_ask_for_a_gpu(lab, gpu, tmp_path):
    (tmp_path / "asks.py").write_text("import torch\ntorch.cuda.is_available()")
    result = run(lab, gpu | {"PYTHONPATH": str(tmp_path)}, "steps.py", "blocking", 30, preload=["asks"])
    assert summary(result) == PASSED, result.reasons
    assert any("initializes CUDA" in note for note in launch_of(result).cold_starts)


def test_a_function_gets_a_group_on_its_gpu(lab, gpu):
    def reduce():
        ones = torch.ones(1, device="cuda")
        torch.distributed.all_reduce(ones)
        return ones.item()

    assert lab.run(reduce, ranks=1, backend="nccl").ranks[0].values["result"] == 1
