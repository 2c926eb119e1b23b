"""A hang or delay holds one thread, and the rank's others are still judged."""

from tests.checks.judging import judged, only, passes, why_invalid
from tests.history.builder import Story

SIDE = 7
HANG_ASIDE = {"do": "hang", "rank": 0, "at": "point:beat"}
DELAY_ASIDE = {"do": "delay", "rank": 0, "at": "point:beat", "duration": 9}


def struck_aside():
    story = Story()
    return story, story.fault(0, 0, at="point:beat", thread=SIDE, holds=SIDE)


def blocked_through_a_delay(thread):
    story = Story()
    wait = story.block(0, "barrier", thread=thread)
    call = story.fault(0, 0, at="point:beat", thread=SIDE, holds=SIDE)
    story.sleep(9)
    story.go_on(0, call)
    story.finish(wait, story.block(1, "barrier"))
    return judged(story, DELAY_ASIDE, unblocked_within=1)


def test_a_delay_excuses_the_waits_of_its_own_thread_alone():
    assert passes(blocked_through_a_delay(SIDE))
    finding = only(blocked_through_a_delay(1), "unblock")
    assert (finding.ranks, finding.culprits) == ((0,), (1,))


def test_a_rank_with_a_hung_side_thread_can_hang_in_a_wait():
    story, _ = struck_aside()
    story.block(0, "barrier")
    story.exit(1)
    story.stuck()
    assert only(judged(story, HANG_ASIDE), "hang").ranks == (0,)


def test_one_that_is_in_no_wait_may_be_waiting_for_that_thread():
    story, _ = struck_aside()
    story.exit(1)
    story.stuck()
    assert passes(judged(story, HANG_ASIDE))
    assert "no ending to judge" in why_invalid(judged(story, HANG_ASIDE, ranks={0: {"exit": 0}}))
