"""Asserts what holds on two real GPUs for optimizers, DDP, FSDP and checkpoints, which import slowly."""

import copy
import os
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases import GPU, RANK, run_all
from torch import nn
from torch.distributed import fsdp, tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

FSDP1 = fsdp.FullyShardedDataParallel


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


def trained(model, optimizer=None, batch=None, scale=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (model(torch.ones(2, 4, device=GPU) if batch is None else batch).sum() * scale).backward()
        optimizer.step()
    return model


def assert_trained(state, tolerance=1e-5):
    expected = {name: value.cpu() for name, value in trained(new_model().cuda()).state_dict().items()}
    torch.testing.assert_close(
        {k: v.cpu() for k, v in state.items()}, expected, atol=tolerance, rtol=tolerance
    )


def case_ddp_moves_its_inputs_and_compresses_gradients():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model, seen = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[RANK]), []
    model.register_comm_hook(None, bf16_compress_hook)
    model.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].device))
    model(torch.tensor([RANK + 1.0])).backward()
    assert (seen, model.device_ids, model.module.weight.grad.item()) == ([GPU], [RANK], 1.5)


def case_torchs_quantizing_hook_reads_nccls_futures():
    from torch.distributed.algorithms.ddp_comm_hooks.quantization_hooks import quantization_pertensor_hook

    model = nn.parallel.DistributedDataParallel(new_model().cuda(), device_ids=[RANK])
    model.register_comm_hook(None, quantization_pertensor_hook)
    assert_trained(trained(model).module.state_dict(), 0.05)


def case_a_comm_hook_may_chain_any_future():
    def averaged(state, bucket):
        gathered = bucket.buffer().new_empty(2, bucket.buffer().numel())
        work = dist.all_gather_into_tensor(gathered, bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0].mean(0))

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[RANK])
    model.register_comm_hook(None, averaged)
    model(torch.tensor([RANK + 1.0])).backward()
    assert model.module.weight.grad.item() == 1.5


def case_a_scaler_skips_a_step_that_overflows():
    for keys in ({}, {"fused": True}, {"capturable": True}):
        layer, scaler = nn.Linear(2, 1).cuda(), torch.amp.GradScaler(init_scale=4)
        optimizer = torch.optim.AdamW(layer.parameters(), **keys)
        for value, moves in ((float("inf"), False), (1.0, True)):
            before = layer.weight.detach().cpu()
            optimizer.zero_grad()
            scaler.scale(layer(torch.full((2,), value, device=GPU)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(before, layer.weight.cpu()) != moves
        assert scaler.get_scale() == 2


def case_recomputed_dropout_is_the_same():
    from torch.utils.checkpoint import checkpoint

    ones = torch.ones(64, device=GPU, requires_grad=True)
    dropped = checkpoint(nn.functional.dropout, ones, use_reentrant=False)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)


def case_a_compiled_module_keeps_its_prefix():
    compiled = torch.compile(nn.Linear(2, 2).cuda(), mode="reduce-overhead")
    assert compiled(torch.ones(2, device=GPU)).shape == (2,)
    assert "_orig_mod.weight" in compiled.state_dict()


def case_sync_batch_norm_is_batch_norm_of_all_ranks():
    whole = torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0)).cuda().requires_grad_()
    own = whole.detach()[RANK * 2 : RANK * 4 + 2].requires_grad_()
    plain = nn.BatchNorm1d(3).cuda()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    plain(whole).pow(3).sum().backward()
    model = nn.parallel.DistributedDataParallel(synced, device_ids=[RANK])
    model(own).pow(3).sum().backward()
    torch.testing.assert_close(own.grad, whole.grad[RANK * 2 : RANK * 4 + 2], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(synced.running_var, plain.running_var)
    torch.testing.assert_close(synced.weight.grad * 2, plain.weight.grad, atol=1e-4, rtol=1e-4)


def case_fsdp1():
    warnings.simplefilter("ignore")
    for keys in (
        {
            "device_id": RANK,
            "sync_module_states": True,
            "auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
        },
        {"use_orig_params": True, "sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP},
        {"device_id": GPU, "cpu_offload": fsdp.CPUOffload(offload_params=True)},
        {"device_mesh": init_device_mesh("cuda", (2,))},
    ):
        model = trained(FSDP1(new_model().cuda(), **keys))
        with FSDP1.state_dict_type(
            model, fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(True, True)
        ):
            state = model.state_dict()
        if RANK == 0:
            assert_trained(state)


def case_fsdp1_hybrid_strategies_train_one_model():
    batches = [torch.full((2, 4), rank + 1.0, device=GPU) for rank in range(2)]
    expected = trained(new_model().cuda(), batch=torch.cat(batches), scale=0.5)(batches[0])
    for strategy in (fsdp.ShardingStrategy.HYBRID_SHARD, fsdp.ShardingStrategy._HYBRID_SHARD_ZERO2):
        policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
        model = FSDP1(new_model(), sharding_strategy=strategy, auto_wrap_policy=policy, device_id=RANK)
        assert (model.process_group.size(), model._inter_node_pg.size()) == (2, 1)
        torch.testing.assert_close(trained(model, batch=batches[RANK])(batches[0]), expected)


def case_fsdp1_in_half_precision_with_a_sharded_checkpoint():
    model = FSDP1(
        new_model(), device_id=RANK, mixed_precision=fsdp.MixedPrecision(torch.float16, torch.float16)
    )
    optimizer, scaler = torch.optim.Adam(model.parameters()), ShardedGradScaler(init_scale=2)
    scaler.scale(model(torch.ones(2, 4, device=GPU)).float().sum()).backward()
    scaler.unscale_(optimizer)
    assert model.clip_grad_norm_(1.0) > 0
    scaler.step(optimizer)
    scaler.update()
    whole = FSDP1.full_optim_state_dict(model, optimizer)
    optimizer.load_state_dict(FSDP1.scatter_full_optim_state_dict(whole, model))
    with FSDP1.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        state = {"model": model.state_dict(), "optimizer": FSDP1.optim_state_dict(model, optimizer)}
        dcp.save(state, checkpoint_id="sharded")
        dcp.load(state, checkpoint_id="sharded")
        assert not model.load_state_dict(state["model"]).missing_keys


def case_fsdp2():
    mesh = init_device_mesh("cuda", (2,))
    assert mesh.device_type == "cuda"
    for keys, tolerance in (
        ({}, 1e-5),
        ({"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16)}, 0.05),
        ({"offload_policy": fsdp.CPUOffloadPolicy()}, 1e-5),
    ):
        model = trained(fsdp.fully_shard(new_model(), **keys))
        assert_trained(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), tolerance)


def case_tensor_parallelism():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = trained(parallelize_module(new_model().cuda(), init_device_mesh("cuda", (2,)), plan))
    assert_trained({name: value.full_tensor() for name, value in model.state_dict().items()})


def case_random_replicas_agree_and_shards_differ():
    """This case is the first to draw a DTensor, which is when torch gives every rank the state of rank 0."""
    mesh = init_device_mesh("cuda", (2,))
    torch.manual_seed(RANK)
    for placement, agree in ((tensor.Replicate(), True), (tensor.Shard(0), False)):
        made = tensor.randn(8, device_mesh=mesh, placements=[placement])
        filled = nn.init.normal_(tensor.empty(8, device_mesh=mesh, placements=[placement]))
        assert not torch.equal(made.to_local(), filled.to_local())
        for drawn in (made.to_local(), filled.to_local()):
            dist.all_gather(both := [torch.empty_like(drawn), torch.empty_like(drawn)], drawn)
            assert torch.equal(*both) == agree


def case_a_random_dtensor():
    sharded = tensor.randn(4, device_mesh=init_device_mesh("cuda", (2,)), placements=[tensor.Shard(0)])
    assert (sharded.device, sharded.full_tensor().shape) == (GPU, (4,))


def case_staging_in_the_background():
    stager, state = dcp.staging.DefaultStager(), new_model().cuda().state_dict()
    group = dist.new_group(backend="gloo")
    dcp.async_save(
        state, checkpoint_id="staged", process_group=group, async_stager=stager
    ).upload_completion.result()
    stager.close()
    assert os.path.exists("staged/.metadata")


def case_zero():
    model = nn.parallel.DistributedDataParallel(new_model().cuda(), device_ids=[GPU], output_device=RANK)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    assert_trained(trained(model, optimizer).module.state_dict())
    optimizer.consolidate_state_dict()


def case_an_async_save_shares_a_group_that_has_both_backends():
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    model = nn.parallel.DistributedDataParallel(new_model().cuda(), device_ids=[RANK], process_group=group)
    before = copy.deepcopy(model.state_dict())
    saving = dcp.async_save(model.state_dict(), checkpoint_id="async", process_group=group)
    for _ in range(10):
        trained(model)
    saving.result()
    assert os.path.exists("async/.metadata")
    dcp.load(loaded := model.state_dict(), checkpoint_id="async")
    torch.testing.assert_close(loaded, before)
    dist.destroy_process_group(group)


run_all(globals())
