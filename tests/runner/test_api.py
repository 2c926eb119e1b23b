"""`faultlab.run` and `lab.run`."""

import subprocess
import sys

import pytest
import torch

import faultlab
from faultlab.history.folders import safe_name
from faultlab.runner import machine
from tests.support import faultlab as command
from tests.support import results, three_steps


def test_a_closure_takes_its_variables_along(lab):
    offset = 10
    assert results(lab.run(lambda rank, world_size: offset + rank * world_size, ranks=3)) == [10, 13, 16]


def test_a_scenario_object_with_keys_on_top(lab, tmp_path):
    (tmp_path / "job.py").write_text("import os\nprint('got', os.environ['WHO'], os.getcwd())")
    scenario = faultlab.Scenario(run=[tmp_path / "job.py"], env={"WHO": "rank ${rank}"})
    run = lab.run(scenario, ranks=1)
    assert run.ranks[0].output == f"got rank 0 {run.dir / 'work'}\n"


def test_the_worst_of_several_runs_is_returned(lab, tmp_path):
    def program():
        (tmp_path / str(count := len(list(tmp_path.iterdir())))).touch()
        assert count != 1

    with pytest.raises(faultlab.RunFailed, match="assert 1 != 1") as failure:
        lab.run(program, ranks=1, repeat=3)
    assert (failure.value.run.verdict, len(list(tmp_path.iterdir()))) == ("fail", 3)


def test_values_are_judged(lab):
    def program(rank):
        faultlab.record("same", 1.5)
        faultlab.record("differs", rank)

    assert lab.run(program, expect={"agree": ["same"], "values": {"same": {"max": 2}}}).verdict == "pass"
    assert lab.run(program, expect={"agree": ["differs"]}, check=False).findings[0].check == "values"


def test_bad_keys_and_what_cannot_reach_a_rank(lab):
    with pytest.raises(faultlab.ScenarioError, match="did you mean 'ranks'"):
        lab.run(three_steps, rnaks=2)
    generator = (n for n in range(3))
    with pytest.raises(faultlab.ScenarioError, match="cannot be sent to the ranks"):
        lab.run(lambda: next(generator))


def test_a_preload_that_fails_is_told(lab, tmp_path):
    (tmp_path / "broken.py").write_text("raise OSError('no licence')")
    run = lab.run(three_steps, preload=["broken"], env={"PYTHONPATH": str(tmp_path)}, check=False)
    assert (run.verdict, "no licence" in run.reasons[0]) == ("invalid", True)


@pytest.mark.slow
def test_from_a_plain_script_whose_stored_run_replays(tmp_path):
    (tmp_path / "check.py").write_text(
        "import faultlab\nFACTOR = 3\n"
        "def helper(rank): return FACTOR * rank\n"
        "def train(rank): return helper(rank)\n"
        "if __name__ == '__main__':\n"
        "    print([rank.values['result'] for rank in faultlab.run(train).ranks])\n"
    )
    assert subprocess.check_output([sys.executable, "check.py"], cwd=tmp_path, text=True) == "[0, 3]\n"
    assert command("run", ".faultlab/train/0001/scenario.yaml", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("name", ["..", "../x", "/etc", "a\0b", "-rf", "é" * 500, ""])
def test_any_name_gives_one_plain_folder(name):
    safe = safe_name(name)
    assert not set(safe) & set("/\0")
    assert safe[0] not in ".-"
    assert len(safe.encode()) < 255


def test_an_old_torch_gets_a_clear_message(monkeypatch):
    assert machine.unsupported.__wrapped__() is None
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.1.0+cpu")
    assert "this is 2.1.0+cpu; upgrade" in machine.unsupported.__wrapped__()


def test_large_weights_are_digested_in_every_launch_if_any_names_them(lab):
    def train():
        torch.optim.SGD([torch.zeros(100_000, requires_grad=True)]).step()

    run = lab.run(train, ranks=1, preload="torch._dynamo", then=[{"expect": {"values": {"weights": {}}}}])
    assert ["weights" in launch.ranks[0].values for launch in run.history.launches] == [True, True]
