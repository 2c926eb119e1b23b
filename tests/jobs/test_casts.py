"""The line that cast the tensors of a file to fewer bits."""

import linecache

import pytest

RECORDS_STATE = {"finite": True}


def cast_lines(run):
    """Return the comment on the line that is named for each file."""
    contents = run.history.launches[0].ranks[0].state.contents
    return {
        call.op.removeprefix("write:"): found.cast and linecache.getline(*found.cast).split("# ")[-1].strip()
        for call, found in contents.items()
        if not call.op.endswith(".py")  # torch 2.9 generates a module as its compiler is imported.
    }


def saving(device):
    def program():
        import copy

        import numpy
        import torch

        class Net(torch.nn.Linear):
            def forward(self, x):
                return x.bfloat16() @ self.weight.to(torch.bfloat16).t()

        class Rounding(torch.optim.SGD):
            def step(self):
                super().step()
                net.weight.bfloat16()

        torch.manual_seed(0)
        net = Net(5, 7).to(device)
        frozen = torch.nn.Linear(3, 3).half()
        net(torch.ones(5, device=device)).sum().backward()
        Rounding(net.parameters(), 0.01).step()
        net(torch.ones(5, device=device))
        torch.randn(7, 5).half()
        torch.zeros(3).half()
        unseen = torch.empty(7, 5, dtype=torch.bfloat16).copy_(net.weight.detach())
        torch.save([net.state_dict(), frozen.state_dict(), unseen, torch.zeros(3, dtype=torch.half)], "none")

        halves = {k: v.half().cpu() for k, v in net.state_dict().items()}  # half
        torch.save(halves, "half")
        small = net.bias.bfloat16()
        turned = net.weight.t().to("cpu", torch.bfloat16)  # to
        torch.save([small, turned], "to")
        array = net.weight.detach().type(torch.float16).cpu().numpy()  # type
        numpy.save("type.npy", array)
        twin = copy.deepcopy(net).to(dtype=torch.bfloat16)  # module
        torch.save(twin.state_dict(), "module")
        return [net.weight.to(torch.half).device.type, net.weight.to("cpu").device.type, net.weight.type()]

    return program


EXPECTED = {"none": None, "half": "half", "to": "to", "type.npy": "type", "module": "module"}


@pytest.mark.slow
def test_the_cast_is_named_and_no_other(lab):
    assert cast_lines(lab.run(saving("cpu"), ranks=1, expect=RECORDS_STATE)) == EXPECTED


@pytest.mark.slow
def test_a_cast_is_named_on_a_simulated_gpu(lab):
    run = lab.run(saving("cuda"), ranks=1, gpus="simulated", expect=RECORDS_STATE)
    assert cast_lines(run) == EXPECTED
    assert run.ranks[0].values["result"] == ["cuda", "cpu", "torch.cuda.FloatTensor"]


@pytest.mark.slow
def test_the_methods_behave_as_before(lab):
    def program():
        import traceback

        import torch

        class Spy(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.append(function is torch._C.TensorBase.half)
                return function(*args, **kwargs or {})

        seen, ones = [], torch.ones(2)
        torch.save(ones, "state")
        with Spy():
            ones.half()
        torch.nn.LazyLinear(2).half().to(torch.float32)(ones)
        traced = torch.jit._trace.trace(lambda x: x.half(), ones)
        try:
            ones.to("nowhere")
        except RuntimeError as error:
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        return [seen, "slice" in str(traced.graph), frames[0]]

    assert lab.run(program, ranks=1, expect=RECORDS_STATE).ranks[0].values["result"] == [
        [True],
        False,
        "program",
    ]


@pytest.mark.slow
def test_a_cast_compiles_into_one_graph(lab):
    def program():
        import torch

        class Tagged(torch.Tensor):
            pass

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        def casting(x):
            moved = layer.to(x.device) if compiles_moves else layer
            return moved(x).half().to(torch.bfloat16).type(torch.float16).type_as(x).float()

        compiles_moves = bool(torch.__version__ >= "2.13")  # 2.9 cannot compile `Module.to`.
        graphs, layer = [], torch.nn.Linear(2, 2)
        compiled = torch.compile(casting, backend=backend, fullgraph=True)
        for x in (torch.ones(2), torch.ones(2), torch.ones(2).as_subclass(Tagged)):
            assert compiled(x).equal(casting(x))
        torch.save(layer.state_dict(), "state")
        return len(graphs)

    assert lab.run(program, ranks=1, expect=RECORDS_STATE).ranks[0].values["result"] == 2
