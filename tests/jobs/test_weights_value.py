"""The value `weights` and its comparison with a baseline, with the keys `then` and `preload`."""

import pytest

from faultlab.history import reader
from tests.jobs.helpers import calls, cli, launch_of, program, touch

PRELOAD = ["torch._dynamo"]  # the first optimizer imports it
KILL = {"do": "kill", "rank": "all", "at": "step", "nth": 3}
RESUME = [{"expect": {"same_as_baseline": "weights"}}]


def resumed(lab, flaw="", fault=KILL, **keys):
    line = f"{program('training.py')} {flaw}"
    return lab.run(line, ranks=1, preload=PRELOAD, faults=[fault], then=RESUME, **keys)


def test_a_job_that_resumes_has_the_baseline_weights(lab):
    run = resumed(lab)
    first, second = (launch_of(run, number).ranks[0] for number in (1, 2))
    assert (len(calls(first, "step")), len(calls(second, "step"))) == (3, 2)
    assert (first.exit.signal, second.exit.code) == ("SIGKILL", 0)
    assert [baseline.launches[0].firings for baseline in reader.read(run.dir).baselines] == [[], []]
    assert cli("report", run.dir, cwd=run.dir).returncode == 0


def test_a_job_that_forgets_its_momentum_does_not(lab):
    [finding] = resumed(lab, "forgetful", check=False).findings
    assert (finding.check, finding.launch) == ("baseline", 2)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["local", "global"])
def test_a_job_that_resumes_with_no_step_left_has_the_weights_that_it_loaded(lab, optimizer):
    run = resumed(lab, optimizer, fault={"do": "kill", "rank": 0, "at": "destroy"})
    assert not calls(launch_of(run, 2).ranks[0], "step")


def test_fault_free_runs_that_disagree_prove_nothing(lab):
    run = resumed(lab, "unseeded", check=False)
    assert run.verdict == "invalid"
    assert "two fault-free runs disagree on 'weights'" in run.reasons[0]


def test_a_step_counts_once_and_weights_cover_every_optimizer(lab):
    def train(rank):
        import torch

        class Wrapping(torch.optim.SGD):
            def step(self):
                super().step()

        torch.optim.SGD([torch.zeros(1)])  # so that the base class's step is hooked too
        weights = [torch.zeros(size, dtype=torch.bfloat16) for size in (2, 3)]
        optimizers = [Wrapping([weight], lr=1.0) for weight in weights]
        for _ in range(2):
            for weight, optimizer in zip(weights, optimizers, strict=True):
                weight.grad = torch.ones_like(weight)
                optimizer.step()

    skip = {"do": "skip", "rank": 2, "at": "step", "nth": 3}  # the first optimizer's second
    faults = [touch("step", nth=4, when="after"), skip]
    run = lab.run(train, ranks=3, preload=PRELOAD, faults=faults, expect={"agree": "weights"}, check=False)
    assert len(calls(launch_of(run).ranks[0], "step")) == 4
    assert [(finding.check, finding.culprits) for finding in run.findings] == [("values", (2,))]


@pytest.mark.parametrize(("is_replaced", "verdict"), [(True, "pass"), (False, "fail")])
def test_weights_leave_out_an_optimizer_only_if_a_newer_one_has_replaced_it(lab, is_replaced, verdict):
    def train(rank):
        import torch

        def making(value):
            return torch.optim.SGD([torch.full((2,), float(value))])

        first, second = making(rank), making(7)
        first.step()
        second = making(7) if is_replaced else second
        for _ in range(3):
            second.step()

    assert lab.run(train, preload=PRELOAD, expect={"agree": "weights"}, check=False).verdict == verdict


def test_weights_do_not_depend_on_an_earlier_optimizer_of_the_same_parameters(lab):
    def train(rank):
        import torch

        head, body = torch.ones(1), torch.ones(2)
        for parameters in [[head], [head, body]][rank:]:
            torch.optim.SGD(parameters).step()

    assert lab.run(train, preload=PRELOAD, expect={"agree": "weights"}).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "verdict"), [("lazy", "fail"), ("sparse", "fail"), ("meta", "invalid")])
def test_weights_of_unusual_parameters(lab, kind, verdict):
    def train(rank):
        import torch

        own = torch.full((2,), 1.0 + rank)
        lazy = torch.nn.UninitializedParameter()
        parameters = {"lazy": [lazy, own], "sparse": [own.to_sparse()], "meta": [own.to("meta")]}[kind]
        torch.optim.SGD(parameters).step()

    run = lab.run(train, preload=PRELOAD, expect={"agree": "weights"}, check=False)
    assert (run.verdict, [rank.error for rank in run.ranks]) == (verdict, [None, None])


def test_a_baseline_that_resumes_from_the_runs_own_checkpoint_proves_nothing(lab, tmp_path):
    run = resumed(lab, "forgetful", cwd=str(tmp_path), check=False)
    assert (run.verdict, "keep checkpoints in ${workdir}" in run.reasons[0]) == ("invalid", True)


@pytest.mark.slow
def test_later_launches_share_the_folder_and_merge_the_environment(lab, tmp_path):
    script = tmp_path / "append.py"
    script.write_text(
        "import os\nopen('log', 'a').write(os.environ['A'] + os.environ['B'])\nexit(int(os.environ['B']))"
    )
    then = [{"env": {"B": "3"}}, {"env": {"A": "b"}}]
    run = lab.run(script, ranks=1, env={"A": "a", "B": "0"}, then=then, check=False)
    assert (run.dir / "work/log").read_text() == "a0a3b0"
    assert [(finding.check, finding.launch) for finding in run.findings] == [("outcome", 2)]


@pytest.mark.slow
def test_a_slow_import_is_named_and_preloading_it_ends_the_tip(tmp_path):
    (tmp_path / "heavy.py").write_text("import time\ntime.sleep(3)")
    (tmp_path / "train.py").write_text("import heavy")
    (tmp_path / "plain.yaml").write_text("run: train.py\nranks: 1")
    (tmp_path / "preloaded.yaml").write_text("run: train.py\nranks: 1\npreload: heavy")
    done = cli("run", "plain.yaml", "preloaded.yaml", cwd=tmp_path)
    plain, preloaded = done.stdout.split("PASSED preloaded")
    assert "`preload: [heavy]`" in plain
    assert "preload:" not in preloaded
