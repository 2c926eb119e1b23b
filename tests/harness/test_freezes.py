"""Faults that overlap each last their own duration, and SIGSTOP is a freeze."""

import pytest

from tests.support import fault, launch_of, three_steps


@pytest.mark.parametrize("do", ["freeze", "partition"])
@pytest.mark.parametrize(("first_s", "second_s"), [(0.3, 0.7), (0.7, 0.1)])
def test_overlapping_faults_last_until_the_last_is_over(lab, do, first_s, second_s):
    first = fault(do, id="first", duration=first_s)
    second = {"do": do, "rank": 1, "follows": "first", "duration": second_s}
    run = lab.run(three_steps, faults=[first, second])
    wait = next(wait for wait in run.waits(0) if wait.op == "all_reduce")
    assert wait.end >= launch_of(run).firings[0].t + 0.7


def test_a_freeze_that_ends_does_not_end_a_sigstop(lab):
    stop = {"do": "signal", "signal": "SIGSTOP", "rank": 1, "follows": "first"}
    run = lab.run(three_steps, faults=[fault("freeze", id="first", duration=0.2), stop], comm_timeout=1)
    assert launch_of(run).ranks[1].exit.ended_as == "stopped"


def test_sigcont_lets_a_stopped_rank_finish(lab):
    stop = fault("signal", signal="SIGSTOP", id="stop")
    go_on = {"do": "signal", "signal": "SIGCONT", "rank": 1, "follows": "stop", "later": 0.2}
    run = lab.run(three_steps, faults=[stop, go_on])
    assert [rank.exit for rank in run.ranks] == [0, 0]
