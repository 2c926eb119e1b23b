"""The point `call:`."""

import pytest

from tests.jobs.helpers import PROGRAMS, TORCHRUN, calls, launch_of, program, touch

ARRIVALS = {
    "call:builtins.print": 1,
    "call:time.sleep": 1,
    "call:os.replace": 2,  # under an alias
    "call:__main__.save": 2,
    "call:__main__.Trainer.fit": 1,
    "call:shapes.factorial": 2,  # recursive, and imported late
    "call:shapes.Box": 2,
    "call:shapes.Box.grow": 1,
    "call:shapes.Box.make": 1,
    "call:shapes.Box.twice": 1,
    "call:shapes.Box.root": 1,
    "call:shapes.Pair": 1,
    "call:shapes.cached": 1,
    "call:torch.nn.functional.linear": 1,
    "call:torch.nn.Linear.forward": 1,
    "call:torch.Tensor.backward": 1,
    "call:torch.distributed.init_process_group": 1,
    "call:torch.distributed.distributed_c10d._new_process_group_helper": 1,
}


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({"run": program("calling.py")}, id="warm"),
        pytest.param(
            {"run": program("calling.py"), "start_method": "cold"}, id="cold", marks=pytest.mark.slow
        ),
        pytest.param(
            {"command": f"{TORCHRUN} {program('calling.py')}"}, id="torchrun", marks=pytest.mark.slow
        ),
    ],
)
def test_every_kind_of_callable_is_a_point(lab, keys):
    faults = [touch(point, nth=count) for point, count in ARRIVALS.items()]
    run = lab.run(**keys, faults=faults, expect={"ranks": {"all": {"output": "called all"}}})
    rank = launch_of(run).last_attempts[0]
    assert {point: len(calls(rank, point)) for point in ARRIVALS} == ARRIVALS
    assert str(calls(rank, "call:os.replace")[0].site) == "calling.py:14"


@pytest.mark.slow
def test_a_module_that_is_half_run_when_the_rank_joins_has_points(lab):
    env = {"RANK": 0, "WORLD_SIZE": 1, "PYTHONPATH": str(PROGRAMS)}
    command = "python -c 'import shapes; shapes.factorial(2)'"
    run = lab.run(command=command, env=env, faults=[touch("call:shapes.factorial")], check=False)
    assert run.to_json()["faults"][0]["fired"]


def test_a_fault_comes_before_or_after_the_call_or_takes_its_place(lab):
    run = lab.run(
        program("calling.py"),
        ranks=3,
        faults=[
            {"do": "kill", "rank": 0, "at": "call:os.replace", "when": "after"},
            {"do": "raise", "rank": 1, "at": "call:os.replace", "error": "OSError"},
            {"do": "skip", "rank": 2, "at": "call:__main__.save", "times": "always"},
        ],
    )
    assert sorted(path.name for path in (run.dir / "work").iterdir()) == ["state-0.done", "state-1"]
    assert run.ranks[1].error.type == "OSError"


def test_a_point_that_is_never_reached_names_the_nearest(lab):
    points = ["call:shapes.factorail", "call:__main__.safe", "call:absent.name", "all_reduce"]
    faults = [*map(touch, points), touch("call:os.replace", nth=3)]
    run = lab.run(program("calling.py"), faults=faults, check=False)
    assert run.verdict == "invalid"
    late, own, absent, other, nth = run.reasons
    assert "did you mean call:shapes.factorial?" in late
    assert "did you mean call:__main__.save?" in own
    assert "names nothing that rank 0 loaded" in absent
    assert "never reached all_reduce" in other
    assert "call:os.replace (2 times)" in other
    assert "reached call:os.replace 2 times, but the fault needs arrival 3" in nth
