"""Asserts what holds on two real GPUs."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cases import GPU, RANK, run_all
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def case_devices():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == RANK
    assert torch.device(RANK) == pickle.loads(pickle.dumps(GPU)) == GPU
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.get_device_module() is torch.cuda
    with torch.cuda.device(1 - RANK):
        assert torch.empty(1, device="cuda").device.index == 1 - RANK
    assert torch.cuda.current_device() == RANK
    assert torch.cuda.get_device_properties(GPU).major == torch.cuda.get_device_capability()[0] >= 8
    assert torch.version.cuda == (vars(torch.version)["cuda"] or "12.8")
    assert torch.backends.cudnn.version() > 0
    assert torch.cuda.nccl.version() >= (2, 10)


def case_torch_counts_the_gpus_too():
    assert dist.new_subgroups()[0].size() == 2
    assert (torch._utils._get_available_device_type(), torch._utils._get_all_device_indices()) == (
        "cuda",
        [0, 1],
    )
    assert torch._utils._get_current_device_index() == RANK
    assert torch.cpu.device_count() == dist.device_mesh._mesh_resources.num_hosts("cuda") == 1
    if hasattr(torch.accelerator, "random"):
        assert len(torch.accelerator.random.get_rng_state_all()) == 2
        assert torch.equal(torch.accelerator.random.get_rng_state(), torch.cuda.get_rng_state())


def case_forking_restores_the_generators_that_it_names():
    for named, expected in ((None, [True, True]), ([], [False, False]), ([1], [False, True])):
        before = torch.cuda.get_rng_state_all()
        with torch.random.fork_rng(named):
            torch.rand(1, device=0), torch.rand(1, device=1)
        assert list(map(torch.equal, before, torch.cuda.get_rng_state_all())) == expected


def case_a_tensor_says_where_it_is():
    host = torch.ones(2)
    moved = [
        host.cuda(),
        host.to(RANK),
        host.to(device="cuda"),
        host.to(host.cuda()),
        host.new_ones(1, device=GPU),
    ]
    made = [
        torch.arange(2, device=RANK),
        torch.as_tensor(np.ones(2), device=GPU),
        torch.cuda.FloatTensor([1]),
    ]
    derived = [moved[0] * 2, moved[0][:1], torch.zeros_like(moved[0]), host.type_as(moved[0])]
    for tensor in moved + made + derived:
        assert (tensor.device, tensor.is_cuda, tensor.get_device()) == (GPU, True, RANK)
    for tensor in (host, host[:1], moved[0].cpu(), derived[0].to("cpu").clone(), host.pin_memory()):
        assert (tensor.device.type, tensor.is_cuda, tensor.is_cpu) == ("cpu", False, True)
    assert torch.empty(1, device="meta").device.type == "meta"
    assert host.type("torch.cuda.LongTensor").type() == "torch.cuda.LongTensor"


def case_a_move_copies_and_staying_does_not():
    host = torch.zeros(2)
    there = host.cuda()
    back = there.cpu()
    there += 1
    assert host.sum() == back.sum() == 0
    assert there.to(GPU) is there.cuda() is there
    assert host.cpu() is host
    assert there.to(int).dtype == torch.int64


def case_modules():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    weight = model[0].weight
    assert not weight.is_cuda
    assert all(tensor.device == GPU for tensor in model.to(RANK).state_dict().values())
    assert model[0].weight is weight
    assert next(copy.deepcopy(model).cpu().parameters()).device.type == "cpu"
    with torch.device("meta"):
        empty = nn.Linear(2, 2)
    assert empty.to_empty(device=GPU).weight.device == nn.Linear(2, 2, device=GPU).weight.device == GPU
    assert not empty.weight.any()
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.device == torch.tensor([1]).device == torch.get_default_device() == GPU


def case_loading():
    saved = io.BytesIO()
    torch.save({"weight": torch.ones(2, device=GPU), "rng": torch.get_rng_state()}, saved)
    for location, device in (
        (f"cuda:{RANK}", GPU),
        (lambda s, _: s.cuda(RANK), GPU),
        ("cpu", torch.device("cpu")),
    ):
        assert torch.load(io.BytesIO(saved.getvalue()), map_location=location)["weight"].device == device
    with pytest.raises(TypeError, match="ByteTensor"):
        torch.set_rng_state(torch.load(io.BytesIO(saved.getvalue()), map_location=GPU)["rng"])
    loader = DataLoader(TensorDataset(torch.ones(4)), batch_size=2, pin_memory=True, shuffle=True)
    assert sum(batch.to(GPU, non_blocking=True).sum() for (batch,) in loader) == 4


def case_the_host_and_the_gpu_have_generators_of_their_own():
    def on_gpu():
        return nn.functional.dropout(torch.ones(64, device=GPU)) + torch.rand(64, device=GPU)

    def on_host():
        return torch.rand(4) + torch.empty(4).normal_() + torch.randperm(4)

    torch.manual_seed(1)
    host_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = on_gpu(), on_host()
    torch.cuda.set_rng_state(gpu_state)
    assert torch.equal(on_gpu(), first[0])
    assert not torch.equal(on_host(), first[1])
    torch.set_rng_state(host_state)
    assert not torch.equal(on_gpu(), first[0])
    assert torch.equal(on_host(), first[1])
    states = torch.cuda.get_rng_state_all()
    with torch.random.fork_rng(devices=[GPU]):
        on_gpu()
    assert all(map(torch.equal, states, torch.cuda.get_rng_state_all()))
    drawn = [torch.randn(2, device=GPU, generator=torch.Generator(GPU).manual_seed(3)) for _ in range(2)]
    assert torch.equal(*drawn)


def case_streams_and_events():
    side, start, end = (
        torch.cuda.Stream(),
        torch.cuda.Event(enable_timing=True),
        torch.Event(enable_timing=True),
    )
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        torch.ones(1, device=GPU).record_stream(side)
    with torch.Stream(GPU) as other:
        assert torch.accelerator.current_stream() == other
    torch.cuda.current_stream().wait_event(side.record_event())
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def case_memory_and_markers():
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    assert 0 < torch.cuda.max_memory_allocated(GPU) < free < total
    assert torch.cuda.memory_stats()["num_ooms"] == 0 < torch.cuda.memory_stats()["active_bytes.all.peak"]
    with torch.cuda.nvtx.range("step"), torch.cuda.profiler.profile():
        assert torch.accelerator.memory_reserved() > 0


def case_autocast():
    layer, batch = nn.Linear(2, 2).cuda(), torch.ones(1, 2, device=GPU)
    with torch.autocast("cuda"):
        assert (layer(batch).dtype, torch.is_autocast_enabled()) == (torch.float16, True)
        with torch.autocast(batch.device.type, enabled=False):
            assert layer(batch).dtype == torch.float32
    with torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16):
        assert layer(batch).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        heads = torch.ones(1, 1, 2, 8, device=GPU)
        assert nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).is_cuda


def case_autocast_gives_the_types_of_a_gpu():
    class Doubled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, x):
            return x * 2

    with torch.autocast("cuda"):
        half = nn.Linear(2, 2).cuda()(torch.ones(1, 2, device=GPU))
        results = half.sum(), half.softmax(1), half**2, nn.LayerNorm(2).cuda()(half), Doubled.apply(half)
        assert nn.LSTM(2, 2).cuda()(half)[0].shape == (1, 2)
    assert {result.dtype for result in results} == {torch.float32}


def noisy(x: torch.Tensor) -> torch.Tensor:
    return x.clone() + torch.zeros(2, device=x.device) + torch.randn_like(x) * 0


def case_torchscript():
    assert torch.jit._script.script(noisy)(torch.ones(2, device=GPU)).tolist() == [1, 1]


def full(size, value=RANK + 1):
    return torch.full(size, float(value), device=GPU)


def case_the_backend_is_nccl():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    groups = [dist.group.WORLD, dist.new_group(pg_options=options), dist.split_group(split_ranks=[[0], [1]])]
    assert [(dist.get_backend(group), group.size()) for group in groups] == [
        ("nccl", 2),
        ("nccl", 2),
        ("nccl", 1),
    ]
    assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
    dist.barrier(device_ids=[RANK])
    with pytest.raises((RuntimeError, ValueError), match="GLOO"):
        dist.monitored_barrier()


def case_reductions():
    for op, expected in ((dist.ReduceOp.AVG, 1.5), (dist._make_nccl_premul_sum(2.0), 6)):
        dist.all_reduce(tensor := full((2,)).bfloat16(), op)
        dist.reduce_scatter_tensor(part := full((3,)), full((2, 3)), op)
        assert {*tensor.tolist(), *part.tolist()} == {expected}
    dist.all_reduce(tensor := full((2,)).long() * -3, dist.ReduceOp.AVG)
    dist.reduce_scatter_tensor(part := full((3,)).int(), full((2, 3)).int() * 3, dist.ReduceOp.AVG)
    assert (tensor.tolist(), part.tolist()) == ([-4] * 2, [4] * 3)
    dist.reduce(tensor := full((4,)), 0)
    assert tensor.tolist() == [3 - RANK] * 4


def case_shapes_that_gloo_refuses():
    dist.all_gather_into_tensor(stacked := full((2, 3)), full((3,)))
    dist.all_gather_into_tensor(scalars := full((2,)), full(()))
    assert stacked[:, 0].tolist() == scalars.tolist() == [1, 2]
    dist.all_gather(uneven := [full((1,), 0), full((2,), 0)], full((RANK + 1,)))
    dist.all_to_all(exchanged := [full((1,), 0), full((2,), 0)], [full((RANK + 1,))] * 2)
    assert torch.cat(uneven).tolist() == torch.cat(exchanged).tolist() == [1, 2, 2]
    dist.broadcast(narrow := full((2,)).to(torch.float8_e4m3fn), 0)
    assert narrow.float().tolist() == [1, 1]


def case_ways_to_wait():
    dist.all_reduce(tensor := full((1 << 18,)), async_op=True)
    torch.cuda.synchronize()
    assert tensor[-1] == 3
    dist.isend(full((1,)), 1 - RANK) if RANK else None
    works = [] if RANK else [dist.irecv(tensor := full((1,)), 1, tag=5)]
    works.append(dist.reduce_scatter_tensor(part := full((1,)), full((2,)), async_op=True))
    while not all(work.is_completed() for work in works):
        pass
    assert all(work.wait() for work in works * 2)
    assert (part.item(), tensor[0].item()) == (3, 2 + RANK)
    with dist._coalescing_manager(device=GPU, async_ops=True) as manager:
        dist.all_reduce(first := full((1,)))
        dist.all_reduce(second := full((2,)))
    manager.wait()
    assert first[0] == second[1] == 3


def started():
    """Yield each kind of operation's Work, its output tensors, and what those must then hold."""
    on = {"async_op": True}
    yield dist.all_reduce(out := full((2,)), **on), [out], [3, 3]
    yield dist.broadcast(out := full((2,)), 1, **on), [out], [2, 2]
    if torch.__version__ < "2.16":  # From then on, torch gives an A100's backend a view of the bytes.
        yield dist.broadcast(out := full((1,)).to(torch.float8_e4m3fn), 1, **on), [out], [2]
    yield dist.reduce(out := full((1,)), 0, **on), [out], [3 - RANK]
    yield dist.all_gather(outs := [full((1,), 0), full((2,), 0)], full((RANK + 1,)), **on), outs, [1, 2, 2]
    yield dist.all_gather_into_tensor(out := full((2, 1), 0), full((1,)), **on), [out], [1, 2]
    yield dist.reduce_scatter(out := full((1,), 0), [full((1,)), full((1,))], **on), [out], [3]
    yield dist.reduce_scatter_tensor(out := full((1, 2), 0), full((2, 2)), **on), [out], [3, 3]
    yield dist.all_to_all(outs := [full((1,), 0), full((1,), 0)], [full((1,))] * 2, **on), outs, [1, 2]
    yield dist.all_to_all_single(out := full((2,), 0), full((2,)), **on), [out], [1, 2]
    outs = [] if RANK else [full((1,), 0), full((1,), 0)]
    yield dist.gather(full((1,)), outs, **on), outs, [] if RANK else [1, 2]
    yield dist.scatter(out := full((1,), 0), None if RANK else [full((1,), 5)] * 2, 0, **on), [out], [5]
    yield (dist.irecv if RANK else dist.isend)(out := full((1,)), 1 - RANK), [out], [1]
    yield dist.barrier(**on), [], []
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.reduce_scatter_tensor(first := full((1,), 0), full((2,)))
        dist.reduce_scatter_tensor(second := full((1,), 0), full((2,)))
    yield manager.works[0], [first, second], [3, 3]
    with dist._coalescing_manager(device=GPU, async_ops=True) as manager:
        dist.broadcast(first := full((1,)), 0, **on)
        dist.broadcast(second := full((1,)), 1, **on)
    yield manager.works[0], [first, second], [1, 2]


def polled(future):
    while not future.done():
        pass
    return future.value()


def case_every_operation_has_a_future_of_its_outputs():
    for value_of in (
        lambda future: future.wait(),
        lambda future: future.then(lambda done: done.value()).wait(),
        lambda future: torch.futures.wait_all([future])[0],
        polled,
    ):
        for number, (work, outputs, expected) in enumerate(started()):
            value = value_of(work.get_future())
            assert [(one.data_ptr(), one.shape) for one in value] == [
                (o.data_ptr(), o.shape) for o in outputs
            ]
            assert [item for one in value for item in one.float().flatten().tolist()] == expected, number


def case_the_future_of_an_even_all_gather_holds_one_stacked_tensor():
    future = dist.all_gather(outs := [full((1,), 0), full((1,), 0)], full((1,)), async_op=True).get_future()
    assert [one.tolist() for one in future.wait()] == [[out.tolist() for out in outs]] == [[[1], [2]]]


def case_every_operation_has_a_result():
    for work, outputs, _ in started():
        work.wait()
        if isinstance(work, dist.Work):
            assert list(map(id, work.result())) == list(map(id, outputs))


def case_autograd_does_not_see_an_operation():
    whole, part = full((2,), 0).requires_grad_(), full((1,), 0).requires_grad_()
    dist.all_gather(list(whole.chunk(2)), full((1,)))
    dist.reduce_scatter_tensor(part, whole)
    dist.all_gather_into_tensor(whole, part)
    assert whole.tolist() == [2, 4]


def case_asking_for_a_future_does_not_wait():
    store = dist.distributed_c10d._get_default_store()
    if RANK:
        store.wait(["asked"])
    future = dist.reduce_scatter_tensor(full((1,)), full((2,)), async_op=True).get_future()
    store.set("asked", "")
    assert future.wait()[0].item() == 3


def case_a_wrong_call_raises_what_torch_would():
    for kind, text, call in (
        (TypeError, "zeros", lambda: torch.zeros("two", device=GPU)),
        (TypeError, "invalid combination", lambda: full((1,)).to(GPU, colour="red")),
        (TypeError, r"set_device\(\) missing", torch.cuda.set_device),
        (TypeError, "int", lambda: torch.cuda.manual_seed(None)),
        (TypeError, "incompatible function arguments", lambda: dist.barrier(async_op=True).get_future(1)),
        (RuntimeError, "Invalid device string", lambda: torch.cuda.set_device("cuda:first")),
        (RuntimeError, "size", lambda: torch.cuda.set_rng_state(torch.zeros(3, dtype=torch.uint8))),
        (RuntimeError, "negative", lambda: torch.ones(-1, device=GPU)),
        (
            RuntimeError,
            "ZeroDivisionError",
            lambda: next(started())[0].get_future().then(lambda _: 1 / 0).wait(),
        ),
        (KeyError, "0", lambda: list(DataLoader({"a": 1}))),
        (ValueError, "Expected a cuda device", lambda: torch.cuda.set_device("cpu")),
    ):
        with pytest.raises(kind, match=text):
            call()


run_all(globals())
