"""The one-line `faultlab run`, and `faultlab points`."""

import json
import shutil

import pytest

from faultlab.cli import common
from tests.jobs.helpers import PROGRAMS, cli

KILL = "{do: kill, rank: 1, at: all_reduce, nth: 2}"


def test_one_line_runs_a_script_in_a_copy_of_the_caller_s_folder(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys, torch\nstore = torch.distributed.FileStore('store', 3)\n"
        "open(f'{sys.argv[2]}-{os.environ[\"RANK\"]}', 'w').close()\nsys.exit(0)"
    )
    fault = "{do: kill, rank: 1, at: 'write:*'}"
    done = cli("run", "-n", "3", "--json", "--fault", fault, "--", "train.py", "--out", "left", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [rank["signal"] for rank in json.loads(done.stdout)["ranks"]] == [None, "SIGKILL", None]
    assert sorted(path.name for path in tmp_path.glob(".faultlab/**/left-*")) == ["left-0", "left-2"]
    assert list(tmp_path.glob("left-*")) == []


@pytest.mark.slow
def test_one_line_runs_a_command_in_a_copy_of_the_caller_s_folder(tmp_path):
    shutil.copy(PROGRAMS / "reducing.py", tmp_path)
    (tmp_path / "train.sh").write_text("torchrun --standalone --nproc-per-node 2 reducing.py")
    done = cli("run", "--json", "--fault", KILL, "--", "bash", "train.sh", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["faults"][0]["fired"]
    assert result["ranks"][1]["signal"] == "SIGKILL"


@pytest.mark.slow
def test_points_lists_what_a_fault_free_run_reaches(tmp_path):
    shutil.copy(PROGRAMS / "calling.py", tmp_path)
    shutil.copy(PROGRAMS / "shapes.py", tmp_path)
    (tmp_path / "a.yaml").write_text("run: calling.py\nfaults: [{do: kill, rank: 1, at: start}]")
    done = cli("points", "a.yaml", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = ([line.split() for line in part.splitlines()] for part in done.stdout.split("rank 1"))
    assert ["write:state-0", "2", "calling.py:12"] in first
    assert ["write:state-1", "2", "calling.py:12"] in second
    assert ["barrier", "1", "calling.py:39"] in second
    assert {"start", "init", "store.set", "destroy", "exit"} <= {words[0] for words in first if words}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"torchrun {PROGRAMS}/reducing.py --out=x", "reducing"),
        ("torchrun -m scripts.base_train --sample-every=-1", "scripts.base_train"),
        ("env --ignore-environment", "env"),
    ],
)
def test_a_command_is_named_after_its_program_and_not_its_last_argument(line, name):
    assert [scenario.name for scenario in common._scenarios_of_program(line.split(), {})] == [name]
