"""Programs that make the calls of real GPU jobs, and assert what they would see there."""

import importlib.util
import os
import re

import pytest
import torch

import faultlab
from tests.gpus.helpers import PROGRAMS


@pytest.mark.parametrize("name", ["cuda_calls.py", pytest.param("training.py", marks=pytest.mark.slow)])
def test_each_case_holds_on_each_rank(name, tmp_path):
    cases = re.findall(r"^def (case_\w+)", (PROGRAMS / name).read_text(), re.MULTILINE)
    run = faultlab.run(run=PROGRAMS / name, gpus="simulated", time_limit="5m", out=tmp_path)
    problems = [
        f"{case}: {rank.values[case]}" for case in cases for rank in run.ranks if rank.values[case] != "ok"
    ]
    assert cases
    assert not problems, "\n".join(problems)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["transformers", "lightning", "accelerate", "torchvision"])
def test_a_framework_takes_its_gpu_path(lab, package):
    is_required = os.environ.get("CI") and (package != "torchvision" or torch.version.cuda)
    if not (importlib.util.find_spec(package) or is_required):
        pytest.skip(f"{package} is not installed; run `make test-cuda`")
    run = lab.run(run=[PROGRAMS / "frameworks.py", package], gpus="simulated", time_limit="5m")
    assert [rank.values["used"] for rank in run.ranks] == ["nccl on cuda:0", "nccl on cuda:1"]


@pytest.mark.slow
def test_hybrid_sharding_follows_the_nodes_and_repairs_no_program(lab):
    keys = {"env": {"CUDA_VISIBLE_DEVICES": "0,1"}, "preload": ["torch._dynamo", "torch.distributed.fsdp"]}
    run = lab.run(run=PROGRAMS / "two_nodes.py", ranks=4, gpus="simulated", time_limit="5m", **keys)
    assert [rank.values["node"] for rank in run.ranks] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert len({rank.values["sound"] for rank in run.ranks}) == 1
    assert len({rank.values["never averages between nodes"] for rank in run.ranks}) == 2
