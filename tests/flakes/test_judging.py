"""Reading one run: its exception, and whether a pause only ran a timeout out."""

import itertools

import pytest

from faultlab.scenario import Fault
from faultlab.search.arrivals import Scope, arrivals_of
from faultlab.search.flakes.pauses import Pauses, has_used_up_a_timeout
from faultlab.search.flakes.races import race_in
from faultlab.search.flakes.runs import exception_in, site_in
from tests.flakes.scripted import result_of
from tests.history.builder import TIMED_OUT, Story

TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 3, in f\n    load()\n'
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"


@pytest.mark.parametrize(
    ("message", "exception"),
    [
        ("assert 1 == 2\n +  where 1 = f()", "assert 1 == 2"),
        (f"RuntimeError: Process 1 exited:\n{TRACEBACK}KeyError: 1\n\n{TRACEBACK}OSError: 2", "KeyError: 1"),
        (f"RuntimeError: \n{TRACEBACK}KeyError: 1\n{CHAINED}{TRACEBACK}OSError: 2", "OSError: 2"),
        ("t.py:1: in <module>\n    import x\nE   ImportError: x", "ImportError: x"),
    ],
)
def test_the_exception_is_that_of_the_first_rank(message, exception):
    assert exception_in(message) == exception


def test_the_line_that_failed_is_the_users_innermost():
    library = '  File "/env/site-packages/torch/serialization.py", line 9, in load\n    open()\n'
    quoted = "".join(f"E   {line}" for line in f"{TRACEBACK}{library}OSError\n{TRACEBACK}".splitlines(True))
    assert site_in(quoted) == ("t.py", 3)
    assert site_in("assert 1 == 2") is None


def test_an_idle_rank_races_by_being_first_to_the_next_collective():
    story = Story(2)
    held = story.fault(0, 0, at="init", holds=2, thread=2)
    story.go_on(0, held)
    story.call(1, "all_gather", line=19)
    result = result_of(story, "failed", (Fault(do="hold", rank=0, at="init"),))
    assert race_in(result, Pauses(result_of(Story(2), "passed"), 0)).early.site.line == 19


def timing_out(paused_s):
    """Rank 0 waits in vain for its whole timeout of 2 s, of which rank 1 is paused for a part."""
    story = Story(2, timeout=2)
    wait = story.block(0, "barrier")
    if paused_s:
        call = story.fault(0, 1, at="barrier")
        story.sleep(paused_s)
        story.go_on(0, call)
    story.sleep(2 - paused_s)
    story.finish(wait, error=TIMED_OUT)
    return result_of(story, "failed", (Fault(do="hold", rank=1, at="barrier"),) if paused_s else ())


@pytest.mark.parametrize(("paused_s", "is_tripped"), [(1.0, True), (0.01, False)])
def test_a_timeout_counts_only_if_the_pause_did_not_use_it_up(paused_s, is_tripped):
    assert has_used_up_a_timeout(timing_out(paused_s), result_of(Story(2), "passed")) is is_tripped


def test_a_timeout_that_the_test_expects_excuses_no_failure():
    assert not has_used_up_a_timeout(timing_out(1.0), timing_out(0))


def test_a_timeout_in_a_wait_that_was_not_observed_is_known_by_its_error():
    story = Story(2)
    call = story.fault(0, 1, at="exit")
    story.sleep(1.5)
    story.go_on(0, call)
    survey = result_of(Story(2), "passed")
    assert has_used_up_a_timeout(result_of(story, "failed", text=TIMED_OUT), survey)
    assert not has_used_up_a_timeout(result_of(story, "failed"), survey)


def test_delays_come_near_a_short_timeout_and_no_pause_reaches_it():
    story = Story(2, timeout=1)
    story.collective("barrier")
    schedules = Pauses(result_of(story, "passed"), 0)
    faults = [
        fault for schedule in (*schedules.systematic(), next(schedules.combinations())) for fault in schedule
    ]
    assert max(fault.duration for fault in faults) == 0.9
    assert ("delay", 0.9) in {(fault.do, fault.duration) for fault in faults}


def test_the_race_is_with_what_follows_the_barrier_and_not_with_what_it_orders():
    story = Story(2)
    story.call(0, "write:/shared/data", line=10)
    story.collective("barrier")
    read = story.fault(0, 1, at="read:/shared/data", line=20, holds=2, thread=2)
    story.call(0, "write:/shared/log", line=30)
    story.call(0, "remove:/shared", line=40)
    story.go_on(0, read)
    result = result_of(story, "failed", (Fault(do="hold", rank=1, at="read:*/data"),))
    race = race_in(result, Pauses(result_of(Story(2), "passed"), 0))
    assert (race.firing.call.site.line, race.early.site.line) == (20, 40)


def test_iterations_that_were_merged_are_tried_among_the_combinations():
    story = Story(2)
    for _ in range(5):
        story.collective("barrier")
    schedules = Pauses(result_of(story, "passed"), 0)
    assert {fault.nth for (fault,) in schedules.systematic()} == {1, 3, 5}
    assert {faults[0].nth for faults in itertools.islice(schedules.further(), 8) if len(faults) == 1} == {
        2,
        4,
    }


def test_a_spawned_ranks_arrivals_count_from_the_start_at_which_it_became_a_rank():
    story = Story(1, init=False)
    for op in ("start", "store.set", "start", "store.set"):
        story.call(0, op)
    arrivals = arrivals_of(result_of(story, "passed"), Scope(("hold",)))
    assert [(arrival.at, arrival.nth) for arrival in arrivals] == [("start", 1), ("store.set", 1)]


@pytest.mark.parametrize(("slept_s", "hold_s"), [(0.05, 2), (5, 8)])
def test_a_hold_outlasts_the_sleep_of_another_rank(slept_s, hold_s):
    story = Story(2, timeout=1800)
    sleep = story.call(1, "call:time.sleep", thread=1001)
    story.sleep(slept_s)
    story.emit("done", 1, call=sleep.n)
    (first,) = Pauses(result_of(story, "passed"), 0).systematic()[0]
    assert (first.do, first.duration) == ("hold", hold_s)
