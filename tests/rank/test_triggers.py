"""Which arrival a fault fires at."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import faultlab
from tests.support import fault, launch_of, results, three_steps


def failing_steps():
    """The steps at whose point something was raised."""
    failed = []
    for step in range(1, 6):
        try:
            faultlab.point("step")
        except RuntimeError:
            failed.append(step)
    return failed


@pytest.mark.parametrize(
    ("keys", "steps"),
    [({}, [1]), ({"nth": 3}, [3]), ({"nth": 2, "times": 2}, [2, 3]), ({"nth": 4, "times": "always"}, [4, 5])],
)
def test_nth_and_times(lab, keys, steps):
    run = lab.run(failing_steps, ranks=3, faults=[fault("raise", rank=[0, 2], at="point:step", **keys)])
    assert results(run) == [steps, [], steps]


def test_a_fault_that_never_fires_is_no_pass(lab):
    with pytest.raises(faultlab.RunFailed, match="all_reduce") as failure:
        lab.run(three_steps, faults=[fault("kill", nth=4)])
    assert failure.value.run.verdict == "invalid"
    assert failure.value.run.to_json()["faults"][0]["fired"] is False


def test_faults_at_one_point_fire_in_file_order(lab):
    run = lab.run(three_steps, faults=[fault("delay", duration="50ms"), fault("kill")])
    delay, kill = launch_of(run).firings
    assert delay.call is kill.call
    assert kill.t >= delay.until


@pytest.mark.parametrize(
    ("when", "issued", "waits"),
    [
        ("before", False, []),
        ("during", True, []),
        ("blocked", True, ["pending"]),
        ("after", True, ["completed"]),
    ],
)
def test_when(lab, when, issued, waits):
    held_up = [fault("hang", rank=0)] if when == "blocked" else []
    run = lab.run(three_steps, faults=[fault("kill", when=when), *held_up])
    (call,) = [firing.call for firing in launch_of(run).firings if firing.index == 0]
    assert (not call.left_out, [wait.ended for wait in call.waits]) == (issued, waits)


def test_an_exception_that_is_due_while_blocked_is_raised_as_the_wait_returns(lab):
    faults = [fault("raise", when="blocked"), fault("delay", rank=0, duration=1)]
    run = lab.run(three_steps, faults=faults)
    assert run.ranks[1].error.origin == "injected"


def test_blocked_does_not_fire_on_an_operation_that_nobody_waits_for(lab):
    def program():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            time.sleep(0.01)

    assert lab.run(program, faults=[fault("kill", when="blocked")], check=False).verdict == "invalid"


def test_group_filters_and_counts_only_what_matches(lab):
    def program(rank):
        pair = dist.new_group([1, 2])
        for _ in range(2):
            dist.barrier()
            if rank:
                dist.barrier(pair)

    run = lab.run(program, ranks=3, faults=[fault("delay", at="collective", group=[2, 1], nth=2, duration=0)])
    (firing,) = launch_of(run).firings
    assert (firing.call.nth, firing.call.group.ranks) == (4, (1, 2))


def test_follows_counts_from_when_it_was_armed(lab):
    def program():
        before = failing_steps()
        three_steps()
        return before, failing_steps()

    leader = fault("delay", rank=0, duration=0, nth=2, id="first")
    run = lab.run(program, faults=[leader, fault("raise", at="point:step", nth=2, follows="first")])
    assert results(run) == [[[], []], [[], [2]]]


@pytest.mark.parametrize("do", ["kill", "exit"])
def test_follows_with_no_point_hits_a_blocked_rank_at_once(lab, do):
    faults = [fault("hang", id="stall"), {"do": do, "rank": 0, "follows": "stall"}]
    run = lab.run(three_steps, faults=faults, comm_timeout="10 min")
    assert (run.ranks[0].exit, run.ranks[0].signal) == ((None, "SIGKILL") if do == "kill" else (1, None))


def test_later_reaches_a_rank_that_holds_the_gil(lab):
    faults = [fault("kill", later="200ms"), fault("hang", gil=True)]
    run = lab.run(three_steps, faults=faults, comm_timeout="10 min")
    hang, kill = launch_of(run).firings
    assert (hang.index, kill.index) == (1, 0)
    assert run.waits(rank=0)[-1].ended == "raised"


def test_later_raises_in_a_program_that_has_gone_on(lab):
    def program(rank):
        faultlab.point("go")
        if rank == 1:
            threading.Event().wait()

    run = lab.run(program, faults=[fault("raise", at="point:go", later="50ms")])
    assert run.ranks[1].error.origin == "injected"


def test_later_than_the_programs_end_is_never(lab):
    run = lab.run(three_steps, faults=[fault("kill", later="10 min")], check=False)
    assert run.verdict == "invalid"


def test_point_and_record_do_nothing_outside_a_run():
    assert (faultlab.point("here"), faultlab.record("loss", 1.0)) == (None, None)
