"""Histories of NCCL, where a wait is a stream's."""

import pytest

from tests.checks.judging import DELAY, HANG, hung, judged, only, passes, why_invalid
from tests.history.builder import Story

NCCL = {"backend": "nccl"}


def waited(seconds, note=None, /, **fields):
    """Both ranks wait for so long, and note something about it just before the end."""
    story = Story()
    waits = [story.block(rank, "all_reduce", **NCCL) for rank in story.world]
    story.sleep(seconds)
    for wait in waits if note else ():
        story.emit(note, wait.p, wait=wait.n, **fields)
    story.finish(*waits)
    return story


def test_time_behind_the_programs_own_kernels_does_not_count():
    assert passes(judged(waited(3, "queued", seconds=2.5), unblocked_within=1))
    assert only(judged(waited(3, "queued", seconds=1.5), unblocked_within=1), "unblock").ranks == (0, 1)


def test_a_wait_whose_end_was_seen_late_is_timed_both_ways():
    assert passes(judged(waited(0.9, "unseen", seconds=0.5), unblocked_within=1))
    assert "may have waited for NCCL" in why_invalid(
        judged(waited(3, "unseen", seconds=2.5), unblocked_within=1)
    )
    assert only(judged(waited(3, "unseen", seconds=1.5), unblocked_within=1), "unblock").ranks == (0, 1)


@pytest.mark.parametrize(("shutdown_s", "verdict"), [(0.5, "pass"), (3, "invalid")])
def test_a_wait_that_outlasts_the_program(shutdown_s, verdict):
    story = Story()
    for wait in [story.block(rank, "all_reduce", **NCCL) for rank in story.world]:
        story.emit("unseen", wait.p, wait=wait.n)
        story.leave(wait.p)
    story.sleep(shutdown_s)
    for rank in story.world:
        story.exit(rank)
    assert judged(story, unblocked_within=1).verdict == verdict


@pytest.mark.parametrize(
    ("detail", "late_s", "verdict"),
    [({"async": True}, 3, "invalid"), ({"async": True}, 0.5, "pass"), ({}, 3, "pass")],
)
def test_a_short_wait_does_not_clear_an_operation_that_was_long_in_flight(detail, late_s, verdict):
    story = Story()
    early = story.call(0, "all_reduce", **detail)
    late = story.fault(0, 1, at="all_reduce", **detail)
    story.sleep(late_s)
    story.finish(story.wait(story.go_on(0, late)), story.wait(early))
    assert judged(story, DELAY, unblocked_within=1).verdict == verdict


@pytest.mark.parametrize(("second", "verdict"), [("gloo", "pass"), ("nccl", "fail")])
def test_only_operations_of_one_backend_must_come_in_one_order(second, verdict):
    story = Story()
    calls = [("all_reduce", "nccl"), ("broadcast", second)]
    orders = zip(story.world, (calls, calls[::-1]), strict=True)
    story.finish(*[story.block(rank, op, backend=backend) for rank, own in orders for op, backend in own])
    assert judged(story).verdict == verdict


def test_an_operation_on_the_other_backend_is_no_answer():
    story = Story(3)
    story.finish(story.block(1, "all_reduce", backend="gloo"))
    for rank in (0, 2):
        story.block(rank, "all_reduce", **NCCL)
    story.stuck(early=False)
    assert (
        "ranks 0, 2 waited in all_reduce #1 at train.py:31 for rank 1" in only(judged(story), "hang").detail
    )


@pytest.mark.parametrize("stderr", ["", "Watchdog caught collective operation timeout"])
def test_a_hint_for_a_watchdog_that_has_yet_to_end_the_process(stderr):
    story, _ = hung(**NCCL)
    story.output(0, stderr=stderr)
    story.stuck(early=False)
    assert ("DUMP_MILSEC" in (only(judged(story, HANG), "hang").hint or "")) == bool(stderr)
