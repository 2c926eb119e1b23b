"""Verdicts for a backend whose calls return before the work is done."""

import pytest

from tests.checks.judging import passes
from tests.nccl.running import judged_with, run, short_limit_s, summary, waits
from tests.support import fault

POINTS = {"barrier": "barrier", "batch": "send"}
WAYS = ["blocking", "async", "future", "functional", "ddp", "barrier", "batch", "ahead"]
PASSED, RANK_0_BLOCKED = ("pass", []), ("fail", [("unblock", (0,), (1,))])


def second(do, way="blocking", **keys):
    return fault(do, at=POINTS.get(way, "all_reduce"), nth=2, **keys)


@pytest.mark.parametrize("way", WAYS)
def test_a_wait_lasts_until_the_operation_is_over(lab, nccl_for, way):
    late = second("delay", way, duration=1.3)
    result = run(lab, nccl_for(way), "steps.py", way, 30, faults=[late], expect={"unblocked_within": 0.6})
    assert result.verdict == "fail", result.reasons
    assert {(found.check, found.ranks, found.culprits) for found in result.findings} == {
        ("unblock", (0,), (1,))
    }
    [wait] = [wait for wait in waits(result, 0, late["at"]) if wait.call.nth == 2]
    assert wait.ended == "completed"
    assert wait.seconds > 0.6
    assert wait.call.site.file.endswith("steps.py")
    assert passes(judged_with(result, unblocked_within=10))


def test_the_programs_own_kernels_are_no_wait(lab, nccl):
    begin = second("delay", duration=0.01)
    result = run(lab, nccl, "steps.py", "backlog", 30, faults=[begin], expect={"unblocked_within": 1})
    assert summary(result) == PASSED, result.reasons
    assert waits(result, 0)[2].seconds > 1


@pytest.mark.parametrize("way", ["synchronize_first", "gil"])
def test_a_block_that_cannot_be_timed_is_no_pass_and_no_failure(lab, nccl_for, way):
    late = second("delay", duration=1.3 if way == "synchronize_first" else 0.1)
    result = run(lab, nccl_for(way), "steps.py", way, 30, faults=[late], expect={"unblocked_within": 1})
    assert summary(result) == ("invalid", [])
    assert "unblocked_within (1 s) could not be judged" in result.reasons[0]


@pytest.mark.parametrize("way", ["blocking", "ddp"])
def test_a_survivor_is_blocked_until_then(lab, nccl_for, way):
    result = run(
        lab, nccl_for(way), "steps.py", way, 2, faults=[second("hang")], expect={"unblocked_within": 1}
    )
    assert summary(result) == RANK_0_BLOCKED
    assert passes(judged_with(result, unblocked_within=15))


def test_a_watchdog_with_no_harm_done_blames_the_late_rank(lab, nccl):
    result = run(lab, nccl, "steps.py", "blocking", 2, faults=[second("delay", duration=3)])
    first = result.findings[0]
    assert (first.check, first.culprits) == ("outcome", (1,))
    assert "ended by NCCL's watchdog" in first.message


def test_a_hang_names_the_first_operation_that_is_stuck(lab, nccl):
    limit = short_limit_s(nccl)
    result = run(lab, nccl, "steps.py", "ahead", 600, faults=[second("hang")], time_limit=limit)
    assert summary(result) == ("fail", [("hang", (0,), (1,))])
    assert "rank 0 was blocked in all_reduce #2" in result.findings[0].message


def test_the_programs_own_abort_ends_the_wait(lab, nccl_for):
    expect = {"unblocked_within": 5, "abort_within": 3, "ranks": {0: {"exit": 3}}}
    result = run(lab, nccl_for("guarded"), "steps.py", "guarded", 30, faults=[second("hang")], expect=expect)
    assert summary(result) == PASSED, result.reasons
    assert [wait.ended for wait in waits(result, 0)] == ["completed", "aborted"]


@pytest.mark.parametrize("via", ["torch", "faultlab"])
def test_an_abort_when_blocked(lab, nccl, via):
    faults = [second("hang"), second("abort", rank=0, when="blocked", via=via)]
    result = run(lab, nccl, "steps.py", "blocking", 30, faults=faults, expect={"abort_within": 3})
    assert summary(result) == PASSED, result.reasons
    assert waits(result, 0)[1].ended == "aborted"
    assert "aborted" in result.ranks[0].error.message


@pytest.mark.parametrize("way", ["ahead", "ddp"])
def test_a_fault_after_an_operation_waits_for_its_end(lab, nccl_for, way):
    faults = [second("delay", rank=0, duration=0.5), second("raise", when="after")]
    result = run(lab, nccl_for(way), "steps.py", way, 2, faults=faults)
    assert result.verdict == "pass", (result.findings, result.reasons)
    assert [wait.ended for wait in waits(result, 1)] == ["completed", "completed"]
    assert max(waits(result, 1), key=lambda wait: wait.call.nth).seconds > 0.25
