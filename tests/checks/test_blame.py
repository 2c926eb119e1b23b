import pytest

from tests.checks.judging import HANG, KILL, judged, killed, only, under_torchrun
from tests.history.builder import CLOSED, STORE, TIMED_OUT, Story


def hang_of(story, *faults, **expect):
    story.stuck()
    return only(judged(story, *faults, **expect), "hang")


def test_blame_crosses_groups_and_point_to_point():
    story = Story(4)
    pair = story.new_group([2, 3])
    story.fault(0, 1, at="point:load", line=8)
    story.block(2, "recv", peer=1, line=20)
    story.block(3, "barrier", group=pair, line=21)
    story.block(0, "send", peer=3, line=22)
    finding = hang_of(story, HANG | {"at": "point:load"})
    assert (finding.ranks, finding.culprits) == ((0, 2, 3), (1,))
    assert finding.message.startswith("rank 1 hung before point:load #1 at train.py:8; ")
    assert "rank 3 waited in barrier #1 at train.py:21 for rank 2" in finding.detail


def test_a_cycle_is_shown_as_a_cycle_and_its_onlookers_are_not_blamed():
    story = Story(4)
    story.block(3, "recv", peer=0)
    for rank in range(3):
        story.block(rank, "recv", peer=(rank + 1) % 3)
    finding = hang_of(story)
    assert finding.culprits == (0, 1, 2)
    assert "waited for each other (rank 0 -> rank 1 -> rank 2 -> rank 0)" in finding.message


@pytest.mark.parametrize(
    ("ranks", "skips", "culprits"), [(3, False, (1,)), (2, False, (0, 1)), (2, True, (1,))]
)
def test_colliding_operations_are_blamed_on_the_minority_or_the_skipper(ranks, skips, culprits):
    story = Story(ranks)
    if skips:
        story.fault(0, 1, at="all_reduce")
    for rank in story.world:
        story.block(rank, "barrier" if rank == 1 else "all_reduce")
    finding = hang_of(story, *[HANG | {"do": "skip"}] * skips)
    assert (finding.culprits, finding.consequence) == (culprits, True)


def test_a_peer_that_timed_out_passes_the_blame_on():
    story = Story(3)
    story.fault(0, 1, at="all_reduce")
    story.block(0, "recv", peer=2)
    story.fail(story.block(2, "all_reduce"), error=TIMED_OUT)
    assert hang_of(story, HANG).culprits == (1,)


def test_a_peer_that_froze_after_issuing_is_the_root():
    story = Story(3)
    story.block(0, "all_reduce")
    story.fail(story.block(2, "all_reduce"), error=TIMED_OUT)
    call = story.call(1, "all_reduce")
    story.wait(call)
    story.fault(0, 1, call=call)
    assert hang_of(story, HANG | {"do": "freeze", "when": "during"}).culprits == (1,)


def test_a_rank_that_left_early_is_named_with_its_last_call():
    story = Story()
    story.collective(line=12)
    story.exit(1)
    story.block(0, "barrier")
    assert hang_of(story).message.startswith("rank 1 exited 0 after all_reduce #1 at train.py:12; ")


def test_a_recv_from_any_source_blames_the_victim_among_its_peers():
    story = Story(3)
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.exit(2)
    story.block(0, "recv")
    assert hang_of(story, KILL).culprits == (1,)


@pytest.mark.parametrize("seated", [True, False])
def test_init_waits_for_the_rank_that_never_came(seated):
    story = Story(3, init=False)
    story.fault(0, 1, at="init")
    for rank in (0, 2):
        call = story.call(rank, "init")
        story.wait(call)
        if seated:
            story.join(call, 0, story.world)
            story.block(rank, "store.wait", keys=["0//1"], parent=call)
    finding = hang_of(story, HANG | {"at": "init"})
    assert finding.culprits == (1,)
    assert "blocked in init #1" in finding.message


def test_a_frozen_host_holds_up_the_store():
    story = Story(3)
    story.fault(0, 0, at="store.set", keys=["answer"])
    story.exit(2)
    story.block(1, "store.add", keys=["count"])
    finding = hang_of(story, {"do": "freeze", "rank": 0, "at": "store.set"})
    assert finding.culprits == (0,)
    assert "ignores its timeout" in finding.hint


def test_a_missed_within_is_blamed_on_the_root_of_the_wait():
    story = Story()
    story.fault(0, 1, at="all_reduce")
    story.block(0, "all_reduce")
    story.stuck()
    findings = judged(story, HANG, ranks={0: {"within": 8}}).findings
    assert [(f.check, f.culprits, f.consequence) for f in findings] == [
        ("outcome", (1,), False),
        ("hang", (1,), True),
    ]


def test_a_key_that_a_peer_never_set():
    story = Story(3)
    story.fault(0, 1, at="store.set", keys=["answer"])
    story.block(0, "barrier")
    story.block(2, "store.get", keys=["answer"])
    finding = hang_of(story, HANG | {"at": "store.set"})
    assert (finding.culprits, finding.hint) == ((1,), None)


def test_a_partition_is_blamed_on_the_rank_that_it_cut_off():
    story = Story(3)
    call = story.fault(0, 1, call=story.call(1, "all_reduce"))
    for peer in (0, 2):
        story.emit("link", 1, target=peer, state="partitioned", store=False, fault=0)
        story.block(peer, "all_reduce")
    story.wait(call)
    finding = hang_of(story, HANG | {"do": "partition"})
    assert (finding.ranks, finding.culprits) == ((0, 1, 2), (1,))
    assert finding.message.startswith("rank 1 was cut off")


@pytest.mark.parametrize("timeout", [None, 900])
def test_hint_on_a_subgroups_default_timeout(timeout):
    story = Story(timeout=3)
    group = story.new_group([0, 1], timeout=timeout)
    story.fault(0, 1, at="all_reduce", group=group)
    story.block(0, "all_reduce", group=group, timeout=timeout or 1800)
    hint = hang_of(story, HANG).hint
    assert hint is None if timeout else "torch's 30 min, not the 3 s of init_process_group" in hint


@pytest.mark.parametrize("forked", [True, False])
def test_hint_on_a_forked_child(forked):
    story, waits = killed()
    if forked:
        story.emit("child", 1, pid=99)
    story.sleep(3)
    story.fail(*waits, error=TIMED_OUT)
    hint = only(judged(story, KILL, unblocked_within=1), "unblock").hint
    assert "forked child" in hint if forked else hint is None


@pytest.mark.parametrize("stale", [True, False])
def test_hint_on_stale_keys(stale):
    story, launcher = under_torchrun()
    story.finish(story.block(1, "store.set", keys=["0//1"]))
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.exit(0, signal="SIGTERM")
    story.emit("store", launcher, kind="TCPStore", address=STORE, hosted=True)
    ps = [story.rank(rank, 2, attempt=2, launcher=0, parent=launcher) for rank in (0, 1)]
    calls = [story.call(p, "init") for p in ps]
    waits = [story.wait(call) for call in calls]
    for call in calls:
        story.join(call, 1, ps)
    if not stale:
        story.finish(story.block(ps[1], "store.set", keys=["0//1"], parent=calls[1]))
    story.finish(story.block(ps[0], "store.get", keys=["0//1"], parent=calls[0]))
    story.fail(*waits, error=CLOSED)
    finding = only(judged(story, KILL, command="x", ranks={"all": {"exit": 0}}), "outcome")
    assert "'0//1' was left by rank 1" in finding.hint if stale else finding.hint is None
    assert finding.message.startswith("the store held a stale address; ") == stale


def test_a_rank_that_retried_its_init_died_of_the_last_try():
    story = Story(init=False)
    story.finish(story.block(0, "init"), error=CLOSED)
    story.fail(story.block(0, "init"), error=TIMED_OUT)
    assert [call.nth for call in only(judged(story), "outcome").calls if call.op == "init"] == [2]


def test_a_rank_that_left_an_init_for_another_holds_up_those_still_in_it():
    story = Story(init=False)
    first, other = (story.call(rank, "init") for rank in (0, 1))
    waits = [story.wait(call) for call in (first, other)]
    for call in (first, other):
        story.join(call, 1, story.world)
    story.finish(waits[0], error=CLOSED)
    story.call(0, "init")
    story.fail(waits[1], error=TIMED_OUT)
    assert only(judged(story), "outcome").culprits == (0,)


def test_hint_on_a_retried_init():
    story = Story(init=False)
    waits = []
    for rank in (0, 0, 1):
        call = story.call(rank, "init")
        waits.append(story.wait(call))
        story.join(call, len(waits), story.world)
        if len(waits) == 1:
            story.finish(waits[0], error=TIMED_OUT)
    assert "the retry on rank 0" in hang_of(story).hint
