"""The collectives of torch's wrappers say which wrapper issued them."""

import pytest
import torch
import torch.distributed as dist


def uses_wrappers():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    model(torch.rand(4, 2)).sum().backward()
    model(torch.rand(4, 2)).sum().backward()
    dist.barrier()
    sharded = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    sharded(torch.rand(4, 2)).sum().backward()
    sharded.weight.full_tensor()
    dcp.save({"weights": torch.ones(2)}, checkpoint_id="saved")


@pytest.mark.slow
def test_each_wrapper_is_recognized_and_a_plain_call_has_none(lab):
    calls = lab.run(uses_wrappers).history.launches[0].ranks[0].calls
    found = list(dict.fromkeys(call.detail.get("by") for call in calls if "variant" in call.detail))
    ddp = ["ddp-init", "ddp-buffers", "backward", "ddp-forward"]
    assert found == [*ddp, None, "fsdp-forward", "dtensor", "checkpoint"]
