import pytest

from tests.checks.judging import HANG, KILL, hung, judged, killed, only, passes, why_invalid
from tests.history.builder import CLOSED, TIMED_OUT, Story


def test_a_ring_non_neighbour_stays_blocked():
    story, (first, second, far) = killed(4)
    story.finish(first, second, error=CLOSED)
    story.sleep(2)
    story.fail(far, error=TIMED_OUT)
    finding = only(judged(story, KILL, unblocked_within=1), "unblock")
    assert finding.message == "rank 3 stayed blocked 2.00 s after rank 1 was killed (allowed: 1 s)"
    assert (finding.ranks, finding.culprits) == ((3,), (1,))
    assert "kept the group open" in finding.hint
    assert passes(judged(story, KILL, unblocked_within=3))


def test_time_counts_from_the_fault_and_earlier_waits_are_not_judged():
    story = Story()
    early = story.block(0, "barrier")
    story.sleep(5)
    story.finish(early, story.block(1, "barrier"))
    wait = story.block(0, "all_reduce")
    story.sleep(5)
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.sleep(0.5)
    story.fail(wait)
    assert passes(judged(story, KILL, unblocked_within=1))


def test_without_faults_time_counts_from_the_start_of_the_wait():
    story = Story()
    wait = story.block(0, "barrier")
    story.sleep(5)
    story.finish(wait, story.block(1, "barrier"))
    assert only(judged(story, unblocked_within=1), "unblock").culprits == (1,)


def test_a_wait_cut_short_by_an_early_verdict_lasts_to_the_time_limit():
    story, _ = hung(timeout=1800)
    story.stuck()
    first, second = judged(story, HANG, unblocked_within=6).findings
    assert (first.check, first.culprits, first.consequence) == ("unblock", (1,), False)
    assert (second.check, second.consequence) == ("hang", True)


@pytest.mark.parametrize(("seconds", "verdict"), [(0.5, "pass"), (2, "fail")])
def test_a_wait_that_its_process_died_in_ends_with_it(seconds, verdict):
    story, _ = killed()
    story.sleep(seconds)
    story.exit(0, 70)
    story.sleep(9)
    assert judged(story, KILL, unblocked_within=1).verdict == verdict


def test_the_wait_of_a_frozen_rank_does_not_count():
    story = Story()
    call = story.call(1, "all_reduce")
    wait = story.wait(call)
    story.fault(0, 1, call=call)
    story.sleep(5)
    story.emit("fault_over", 1, index=0)
    story.finish(wait, story.block(0, "all_reduce"))
    freeze = KILL | {"do": "freeze", "when": "blocked", "duration": 5}
    assert passes(judged(story, freeze, unblocked_within=1))


@pytest.mark.parametrize(("starved_s", "verdict"), [(0.2, "fail"), (0.6, "invalid")])
def test_starvation_excuses_only_as_much_as_it_lasted(starved_s, verdict):
    story, waits = killed()
    story.starve(starved_s)
    story.sleep(1.5 - starved_s)
    story.fail(*waits)
    assert judged(story, KILL, unblocked_within=1).verdict == verdict


def test_no_wait_at_all_is_invalid():
    assert "nothing to time" in why_invalid(judged(Story(init=False), unblocked_within=1))
