"""The checks `divergence` and `finite` on real programs: what is recorded must tell replicas from shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

slow = pytest.mark.slow


def run(lab, program, ranks=2, **expect):
    expect = expect or {"replicas_agree": True}
    return lab.run(program, ranks=ranks, expect=expect, preload="torch._dynamo", check=False)


def reduced_by_hand(*, same_seed, flat):
    def program():
        torch.manual_seed(0 if same_seed else dist.get_rank())
        trunk = nn.Linear(4, 3)
        torch.manual_seed(dist.get_rank())
        head = nn.Linear(3, 1)  # Each rank keeps its own, and its bias gets the same gradient on all.
        optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss = head(trunk(torch.randn(2, 4)).tanh()).sum()
            loss.backward()
            dist.all_reduce(loss.detach().reshape(1))
            gradients = [parameter.grad for parameter in trunk.parameters()]
            if flat:
                dist.all_reduce(bucket := torch.cat([gradient.flatten() for gradient in gradients]))
                for gradient, part in zip(gradients, bucket.split([12, 3]), strict=True):
                    gradient.copy_(part.view_as(gradient))
            else:
                for gradient in gradients:
                    dist.all_reduce(gradient)
            optimizer.step()

    return program


@slow
def test_weights_that_were_never_broadcast_are_blamed_on_the_line_that_built_them(lab):
    [finding] = run(lab, reduced_by_hand(same_seed=False, flat=True)).findings
    assert finding.code == "replicas-differ"
    assert "from step 1 on: Linear.weight" in finding.message
    with open(finding.site.file) as source:
        assert "trunk = nn.Linear" in source.readlines()[finding.site.line - 1]


@slow
def test_a_head_of_each_rank_may_differ_beside_a_shared_trunk(lab):
    assert run(lab, reduced_by_hand(same_seed=True, flat=False)).verdict == "pass"


@slow
@pytest.mark.parametrize(("keeps_result", "verdict"), [(True, "pass"), (False, "fail")])
def test_weights_that_are_averaged_after_the_last_step_are_read_again(lab, keeps_result, verdict):
    def program():
        model = DistributedDataParallel(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.kept_until_exit = model, optimizer  # as the globals of a script are
        for _ in range(2):
            with model.no_sync():
                model(torch.ones(2, 4) * (dist.get_rank() + 1)).pow(2).mean().backward()
            optimizer.step()
        for parameter in model.parameters():
            dist.all_reduce(mean := parameter.data / 2)
            if keeps_result:
                parameter.data = mean

    assert run(lab, program).verdict == verdict


@slow
def test_a_nan_in_running_statistics_is_found_and_one_in_a_history_is_not(lab):
    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model.register_buffer("unmeasured", torch.full((2,), torch.nan))
        model.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "seen": torch.tensor([1, torch.nan]), "best": torch.inf}
        torch.save(state, f"sound{dist.get_rank()}.pt")
        model(torch.full((4, 2), torch.nan))  # The job skips this step, but the forward pass has run.
        torch.save(state, f"spoiled{dist.get_rank()}.pt")

    [finding] = run(lab, program, finite=True).findings
    assert finding.code == "non-finite-weights"
    assert "saved NaN: model.1.running_mean in spoiled" in finding.message
