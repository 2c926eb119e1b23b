import pytest

from tests.checks.judging import HANG, hung, judged, only, passes, why_invalid
from tests.history.builder import TIMED_OUT, Story

ABORT = {"do": "abort", "rank": 0, "at": "all_reduce", "when": "blocked", "via": "faultlab"}


def end(story):
    story.exit(1, signal="SIGKILL", ended_as="stopped")
    return story


def test_a_waiter_that_the_programs_abort_leaves_blocked():
    story, [wait] = hung()
    story.sleep(1)
    story.abort(0, wait)
    story.sleep(5)
    story.fail(wait, error=TIMED_OUT)
    finding = only(judged(end(story), HANG), "abort")
    assert (
        "rank 0 stayed blocked in all_reduce #1 at train.py:31 for 5.00 s (allowed: 1 s)" in finding.message
    )
    assert "faultlab.recovery.abort" in finding.hint
    assert passes(judged(story, HANG, abort_within=6))


@pytest.mark.parametrize(("later_s", "verdict"), [(0.5, "pass"), (2, "fail")])
def test_a_wait_that_begins_after_the_abort_is_timed_from_its_start(later_s, verdict):
    story, [wait] = hung()
    story.sleep(3)
    story.fault(1, 0)
    story.abort(0, wait, via="faultlab", fault=1)
    story.finish(wait, ended="aborted")
    story.sleep(3)
    later = story.block(0, "barrier")
    story.sleep(later_s)
    story.finish(later, ended="aborted")
    assert judged(end(story), HANG, ABORT).verdict == verdict


def test_other_groups_are_not_timed():
    story = Story()
    other = story.new_group([0, 1], timeout=10)
    story.abort(0)
    wait = story.block(0, "barrier", group=other)
    story.sleep(5)
    story.finish(wait, story.block(1, "barrier", group=other))
    assert passes(judged(story))


@pytest.mark.parametrize(
    ("op", "detail", "half"),
    [("all_reduce", {}, {}), ("recv", {"peer": 1}, {"peer": 0}), ("recv", {}, {"peer": 0})],
)
@pytest.mark.parametrize("issued", [True, False])
def test_success_after_an_abort_needs_the_peers_half(op, detail, half, issued):
    story = Story()
    wait = story.block(0, op, **detail)
    if issued:
        story.finish(story.block(1, "send" if op == "recv" else op, **half))
    story.abort(0, wait, group=None)
    story.finish(wait)
    judgement = judged(story)
    assert passes(judgement) if issued else "rank 1 had never issued" in only(judgement, "abort").message


def test_a_broadcast_needs_only_its_root():
    story = Story(3)
    story.block(1, "broadcast", root=1)
    wait = story.block(0, "broadcast", root=1)
    story.abort(0, wait)
    story.finish(wait)
    assert passes(judged(story))


def test_an_injected_abort_that_meets_no_waiter_is_invalid():
    story = Story()
    story.fault(0, 0, at="all_reduce")
    story.abort(0, via="faultlab", fault=0)
    assert "met no waiter on rank 0" in why_invalid(judged(story, ABORT))


def test_a_stated_bound_with_no_abort_is_invalid():
    assert "nothing was aborted" in why_invalid(judged(Story(), abort_within=1))
