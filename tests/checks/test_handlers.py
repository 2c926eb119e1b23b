"""A thread that is in a signal handler is not blocked, though the end of its wait is yet to be recorded."""

from tests.checks.judging import judged, only, passes
from tests.history.builder import Story


def held_up(*, blocked_s=0.0, thread=1):
    """Rank 0's handler has run for 5 s since the barrier was over."""
    story = Story()
    wait = story.block(0, "barrier")
    story.sleep(blocked_s)
    story.finish(story.block(1, "barrier"))
    handler = story.handler(0, thread=thread)
    story.sleep(5)
    return story, wait, handler


def test_a_slow_handler_is_no_slow_wait():
    story, wait, handler = held_up()
    story.handled(handler)
    story.finish(wait)
    assert passes(judged(story, unblocked_within=1))


def test_nor_is_one_that_ends_its_process():
    story, _, _ = held_up()
    assert passes(judged(story, unblocked_within=1))


def test_the_time_before_and_after_nested_handlers_counts():
    story, wait, handler = held_up(blocked_s=0.75)
    inner = story.handler(0)
    story.sleep(5)
    story.handled(inner)
    story.handled(handler)
    story.sleep(0.75)
    story.finish(wait)
    assert "stayed blocked 1.50 s" in only(judged(story, unblocked_within=1), "unblock").message


def test_a_handler_excuses_no_other_thread():
    story, wait, handler = held_up(thread=2)
    story.handled(handler)
    story.finish(wait)
    assert only(judged(story, unblocked_within=1), "unblock").ranks == (0,)


def test_an_exception_from_a_handler_ends_the_wait():
    story, _, handler = held_up()
    story.handled(handler, error="TimeoutError")
    story.sleep(5)
    assert passes(judged(story, unblocked_within=1))


def test_a_wait_inside_a_handler_counts_even_during_init():
    story = Story()
    creation = story.call(0, "new_group", ranks=[0], local=True, default_timeout=False)
    outer, handler = story.wait(creation), story.handler(0)
    inner = story.block(0, "store.get", parent=creation, keys=["late"])
    story.sleep(5)
    story.finish(inner)
    story.handled(handler)
    story.finish(outer)
    assert "store.get" in only(judged(story, unblocked_within=1), "unblock").message


def test_a_rank_that_hangs_in_a_handler_is_not_said_to_be_blocked():
    story, _, _ = held_up()
    story.exit(1)
    story.stuck()
    assert "rank 0 was still running" in only(judged(story), "hang").message


def test_a_wait_that_a_handler_kept_from_being_written_never_began():
    story = Story()
    story.emit("return", 0, wait=10_000, ended="raised", error="KeyboardInterrupt")
    assert passes(judged(story))
