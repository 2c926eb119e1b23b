"""What harmless faults, freezes and SIGSTOP do to the deadlines."""

import pytest

from tests.checks.judging import DELAY, HANG, KILL, judged, only, passes
from tests.history.builder import TIMED_OUT, Story

TICKS = {"do": "delay", "rank": "all", "at": "point:tick", "times": "always", "duration": 1}
STOP = KILL | {"do": "signal", "signal": "SIGSTOP", "when": "blocked", "id": "stop"}
CONT = {"do": "signal", "signal": "SIGCONT", "rank": 1, "follows": "stop", "later": 5}


def on(rank):
    return TICKS | {"rank": rank}


def tick(story, index, p, seconds, *, then=0.0, thread=None):
    call = story.fault(index, p, at="point:tick", holds=thread)
    story.sleep(seconds)
    story.go_on(index, call)
    story.sleep(then)


@pytest.mark.parametrize(
    ("members", "ticker", "each_s"),
    [([0, 1], 2, 0.001), ([0, 1], 2, 0.4), ([0, 1, 2], 2, 0.4), ([0, 1], 0, 0.001)],
    ids=["bystander", "slow bystander", "fellow member", "the waiter itself"],
)
def test_delays_do_not_hide_a_wait_for_a_hung_peer(members, ticker, each_s):
    story = Story(3)
    group = story.new_group(members)
    story.fault(0, 1, at="all_reduce", group=group)
    wait = story.block(0, "all_reduce", group=group)
    for _ in range(4):
        tick(story, 1, ticker, each_s, then=0.5 - each_s)
    story.fail(wait, error=TIMED_OUT)
    assert only(judged(story, HANG, on(ticker), unblocked_within=1), "unblock").ranks == (0,)


@pytest.mark.parametrize(
    ("ticker", "delay_s", "own_s", "verdict"),
    [
        (1, 0.6, 0.8, "pass"),  # late only by the delay
        (1, 0.001, 1.4, "fail"),
        (1, 2.0, 0.1, "fail"),  # one delay that outlasts the deadline
        (2, 0.6, 0.8, "fail"),  # rank 1 was as late without it
    ],
)
def test_a_delay_extends_a_wait_by_what_it_cost(ticker, delay_s, own_s, verdict):
    story = Story(3)
    waits = [story.block(0, "barrier")] + ([story.block(2, "barrier")] if ticker == 1 else [])
    story.sleep(own_s)
    tick(story, 0, ticker, delay_s)
    story.finish(*waits, *(story.block(p, "barrier") for p in {1, ticker}))
    assert judged(story, on(ticker), unblocked_within=1).verdict == verdict


def test_a_delay_is_passed_on_by_a_peer_that_waits_for_it():
    story = Story(3)
    near, far = story.new_group([0, 1]), story.new_group([1, 2])
    waits = [story.block(0, "barrier", group=near), story.block(1, "barrier", group=far)]
    story.sleep(0.8)
    tick(story, 0, 2, 0.6)
    story.finish(waits[1], story.block(2, "barrier", group=far))
    story.finish(waits[0], story.block(1, "barrier", group=near))
    assert passes(judged(story, on(2), unblocked_within=1))


def test_delays_at_the_same_time_count_once():
    story = Story(3)
    wait = story.block(0, "barrier")
    story.sleep(1.2)
    calls = [story.fault(0, p, at="point:tick") for p in (1, 2)]
    story.sleep(0.5)
    for call in calls:
        story.go_on(0, call)
    story.finish(wait, story.block(1, "barrier"), story.block(2, "barrier"))
    assert "1.20 s" in only(judged(story, on([1, 2]), unblocked_within=1), "unblock").message


@pytest.mark.parametrize(("slow_s", "verdict"), [(0.8, "pass"), (1.2, "fail")])
def test_a_slow_link_costs_only_the_time_after_the_peer_has_come(slow_s, verdict):
    story = Story()
    wait = story.block(0, "barrier")
    story.sleep(slow_s - 0.3)
    story.fault(0, 1, call=story.call(1, "point:tick"))
    story.emit("link", 1, target=0, state="slow", store=False, fault=0)
    story.sleep(0.3)
    other = story.block(1, "barrier")
    story.sleep(0.4)
    story.finish(wait, other)
    latency = {"do": "latency", "rank": 1, "at": "point:tick", "by": 0.2}
    assert judged(story, latency, unblocked_within=1).verdict == verdict


def test_an_init_that_waited_for_imports_counts_from_the_first_fault():
    story = Story(init=False)
    wait = story.block(0, "init")
    story.sleep(3)
    call = story.fault(0, 1, at="init")
    story.sleep(0.1)
    story.finish(wait, story.wait(story.go_on(0, call)))
    story.init()
    assert passes(judged(story, DELAY | {"at": "init"}, unblocked_within=1))


@pytest.mark.parametrize(
    ("ticker", "thread", "each_s", "verdict"),
    [(0, None, 0.4, "pass"), (0, None, 0.001, "fail"), (0, 77, 0.4, "fail"), (2, None, 0.4, "fail")],
    ids=["its own", "short ones", "a heartbeat", "a bystander"],
)
def test_within_is_extended_by_what_delays_cost_the_rank(ticker, thread, each_s, verdict):
    story = Story(3)
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    for _ in range(4):
        tick(story, 1, ticker, each_s, then=0.5 - each_s, thread=thread)
    assert judged(story, KILL, on(ticker), ranks={0: {"within": 1}}).verdict == verdict


@pytest.mark.parametrize(("in_step", "verdict"), [(True, "pass"), (False, "fail")])
def test_with_no_harm_within_counts_from_the_latest_delay_that_slowed_the_rank(in_step, verdict):
    story = Story()
    for _ in range(4):
        waits = [story.block(0, "barrier")] if in_step else []
        tick(story, 0, 1, 0.1)
        story.finish(*waits, *[story.block(1, "barrier") for _ in waits])
        story.sleep(0.5)
    assert judged(story, on(1), ranks={0: {"within": 1}}).verdict == verdict


def stopped_in_a_wait():
    story = Story()
    call = story.call(1, "all_reduce")
    wait = story.wait(call)
    story.fault(0, 1, call=call)
    return story, wait


@pytest.mark.parametrize("stop", [STOP, KILL | {"do": "freeze", "when": "blocked"}], ids=["signal", "freeze"])
def test_a_stopped_rank_neither_hangs_nor_stays_blocked(stop):
    story, _ = stopped_in_a_wait()
    story.exit(0)
    story.sleep(5)
    story.stuck()
    assert passes(judged(story, stop, unblocked_within=1))


def test_sigcont_ends_the_freeze_and_restarts_no_deadline():
    story, wait = stopped_in_a_wait()
    peers = story.block(0, "all_reduce")
    story.sleep(5)
    story.fault(1, 1)
    story.finish(wait, peers)
    story.exit(0)
    story.stuck(early=False)
    judgement = judged(story, STOP, CONT, unblocked_within=1)
    assert (only(judgement, "unblock").ranks, only(judgement, "hang").ranks) == ((0,), (1,))


def test_a_short_freeze_inside_a_long_one_does_not_end_it():
    story, wait = stopped_in_a_wait()
    story.fault(1, 1)
    story.sleep(0.1)
    story.emit("fault_over", 1, index=1)
    peers = story.block(0, "all_reduce")
    story.sleep(5)
    story.emit("fault_over", 1, index=0)
    story.finish(wait, peers)
    long = KILL | {"do": "freeze", "when": "blocked", "duration": 5, "id": "long"}
    short = {"do": "freeze", "rank": 1, "follows": "long", "duration": 0.1}
    finding = only(judged(story, long, short, unblocked_within=1), "unblock")
    assert (finding.ranks, finding.culprits) == ((0,), (1,))
    assert "frozen" in finding.message
