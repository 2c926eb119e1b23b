"""`do: corrupt`, and the point `batch`."""

import dataclasses
import math
from collections import UserDict, namedtuple

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support import checks_of, fault, launch_of, results

Pair = namedtuple("Pair", "label features")


@dataclasses.dataclass(frozen=True)
class Sample:
    parts: object


def nans(tensors):
    return sum(int(getattr(tensor, "_local_tensor", tensor).isnan().sum()) for tensor in tensors)


def reduces(dtype=torch.float32):
    dist.all_reduce(values := torch.ones(3, dtype=dtype))
    return [str(value) for value in values.tolist()]


@pytest.mark.parametrize(
    ("keys", "firsts"),
    [
        ({}, ["nan", "nan"]),
        ({"when": "after"}, ["2.0", "nan"]),
        ({"value": "inf"}, ["inf", "inf"]),
        ({"when": "after", "value": "bitflip"}, ["2.0", "0.0"]),
    ],
)
def test_one_element_of_an_operation(lab, keys, firsts):
    run = lab.run(reduces, faults=[fault("corrupt", **keys)])
    assert results(run) == [[first, "2.0", "2.0"] for first in firsts]
    assert "of all_reduce, float32[3]" in launch_of(run).firings[0].damaged


def test_an_integer_cannot_hold_nan_but_takes_a_bitflip(lab):
    run = lab.run(lambda: reduces(torch.int64), faults=[fault("corrupt")], check=False)
    assert run.verdict == "invalid"
    assert "int64 cannot hold nan; use `value: bitflip`" in run.reasons[0]
    assert [gap.code for gap in run.untested] == ["fault-without-effect"]  # This leaves no gap in an audit.
    run = lab.run(lambda: reduces(torch.int64), faults=[fault("corrupt", value="bitflip")])
    assert results(run) == [["1", "2", "2"]] * 2


def test_a_buffer_that_is_only_overwritten_is_no_input(lab):
    faults = [fault("corrupt", at="broadcast")]
    assert lab.run(lambda: dist.broadcast(torch.ones(1), 0), faults=faults, check=False).verdict == "invalid"


@pytest.mark.parametrize(("error", "verdict"), [(FloatingPointError, "pass"), (NameError, "fail")])
def test_a_program_may_refuse_bad_data(lab, error, verdict):
    def program():
        if "nan" in reduces():
            raise error

    assert lab.run(program, faults=[fault("corrupt")], check=False).verdict == verdict


def test_a_nested_batch_is_changed_and_the_data_set_is_not(lab):
    def program():
        features = torch.ones(2)
        data = [Sample(UserDict(first=[Pair(torch.tensor(1), features)])), {"x": features.numpy()}]
        first, second = DataLoader(data, batch_size=None, collate_fn=lambda item: item)
        own = [data[0].parts["first"][0].features, torch.as_tensor(data[1]["x"])]
        return nans([first.parts["first"][0].features]), sum(map(math.isnan, second["x"])), nans(own)

    run = lab.run(program, faults=[fault("corrupt", at="batch", times="always")])
    assert [list(result) for result in results(run)] == [[0, 0, 0], [1, 1, 0]]
    assert len(launch_of(run).firings) == 2


@pytest.mark.slow
@pytest.mark.parametrize("with_closure", [False, True])
def test_gradients(lab, with_closure):
    def program():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def backward():
            model(torch.ones(2)).sum().backward()

        optimizer.step(backward if with_closure else backward())
        return nans(model.parameters())

    run = lab.run(program, faults=[fault("corrupt", at="step")], preload="torch._dynamo", check=False)
    assert (results(run), checks_of(run)) == ([0, 1], {"finite"})


@pytest.mark.slow
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("when", "counts"), [("before", [1, 1]), ("after", [0, 1])])
def test_a_bucket_of_ddp(lab, when, counts, hooked):
    def program():
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if hooked:
            model.register_comm_hook(None, fp16_compress_hook)
        model(torch.ones(2)).sum().backward()
        return nans(parameter.grad for parameter in model.parameters())

    assert results(lab.run(program, faults=[fault("corrupt", when=when)], preload="torch._dynamo")) == counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at", "when", "counts"),
    [("step", "before", [0, 1]), ("reduce_scatter", "before", [1, 0]), ("reduce_scatter", "after", [0, 1])],
)
def test_the_shards_of_fsdp2(lab, at, when, counts):
    def program():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        return nans(model.parameters())

    run = lab.run(program, faults=[fault("corrupt", at=at, when=when)], preload="torch._dynamo", check=False)
    assert (results(run), checks_of(run)) == (counts, {"finite"})


def test_only_the_outermost_output_of_a_training_pass_is_changed(lab):
    def program():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        with torch.no_grad():
            evaluated = model(torch.ones(2))
        first, second = model(torch.ones(2)), model(torch.ones(2))
        second.square().sum().backward()
        return [bool(one.isnan().any()) for one in (evaluated, first, second, model[0].weight.grad)]

    run = lab.run(program, faults=[fault("corrupt", at="forward", nth=2)])
    assert results(run) == [[False] * 4, [False, False, True, True]]


def loads_one_batch_of_each():
    tokens, pixels = torch.arange(2), torch.ones(2)
    next(iter(DataLoader([UserDict(ids=tokens, more=[tokens])])))
    next(iter(DataLoader([{"ids": tokens, "more": [pixels]}])))
    next(iter(DataLoader([tokens], collate_fn=Sample)))


def test_a_batch_that_surely_cannot_hold_nan_is_marked(lab):
    run = lab.run(loads_one_batch_of_each, ranks=1, faults=[fault("delay", 0, at="batch", duration="1ms")])
    batches = [call for call in launch_of(run).calls if call.op == "batch"]
    assert ["only_integers" in call.detail for call in batches] == [True, False, False]
