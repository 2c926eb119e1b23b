"""The key `fixed_entropy`, on real processes."""

import random
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from faultlab import Scenario
from faultlab.runner.case import Case
from tests.support import fault

DRAWS = str(Path(__file__).with_name("draws.py"))


def run_of(out, **keys):
    run = Case(Scenario(fixed_entropy=True, **keys), out=out).run(seed=1)
    assert run.verdict == ("invalid" if keys.get("ranks") == 1 else "pass"), (
        run.reasons
    )  # One rank is no group.
    return run


def values(run, name):
    """Return the value of each rank process, in an order that is the same in every run."""
    ranks = (sorted(launch.ranks, key=lambda p: (p.attempt, p.rank)) for launch in run.history.launches)
    return [process.values[name] for launch in ranks for process in launch]


def assert_all_differ(numbers):
    assert len(set(numbers)) == len(numbers)


def assert_fixed(one, other):
    fixed = values(one, "fixed")
    assert fixed == values(other, "fixed")
    assert_all_differ([value for process in fixed for value in process.values()])
    assert_all_differ([value for run in (one, other) for process in values(run, "real") for value in process])
    assert all(
        own == [random.Random(7).random(), torch.Generator().initial_seed()] for own in values(one, "own")
    )


@pytest.mark.slow
def test_each_rank_and_launch_gets_its_own_numbers_in_every_run(tmp_path):
    assert_fixed(*(run_of(tmp_path, run=[DRAWS, "fork"], then=[{}]) for _ in range(2)))


@pytest.mark.slow
def test_a_cold_start_and_its_spawned_child_get_the_same_numbers_as_a_warm_one(tmp_path):
    keys = {"command": [[sys.executable, DRAWS, "spawn"]], "ranks": 1}
    env = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "${port}"}
    assert_fixed(*(run_of(tmp_path, **keys, env=env, start_method=how) for how in ("cold", "warm")))


@pytest.mark.slow
def test_a_restart_by_torchrun_draws_other_numbers(tmp_path):
    (script := tmp_path / "job.py").write_text(
        textwrap.dedent("""
            import faultlab, torch
            faultlab.record("drawn", torch.rand(1).item())
            faultlab.point("drawn")
        """)
    )
    command = [
        [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1", str(script)]
    ]
    keys = {"command": command, "ranks": 1, "start_method": "warm"}
    kill = fault("kill", rank=0, at="point:drawn", attempt=1)
    first, second = values(run_of(tmp_path, **keys, faults=[kill]), "drawn")
    assert [first] == values(run_of(tmp_path, **keys), "drawn") != [second]
