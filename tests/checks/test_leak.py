import pytest

from tests.checks.judging import KILL, judged, killed, only, passes, under_torchrun, why_invalid
from tests.history.builder import Story


def test_a_child_that_outlives_its_rank():
    story, waits = killed()
    story.fail(*waits)
    story.emit("leak", pid=77, command="python helper.py", owner=1)
    finding = only(judged(story, KILL, leak_grace=2), "leak")
    assert (finding.message, finding.culprits) == ("a process outlived rank 1 by more than 2 s", (1,))
    assert finding.detail == ("pid 77: python helper.py",)


def test_workers_that_outlive_their_agent():
    story, launcher = under_torchrun()
    story.fault(0, 0, at="all_reduce", targets=[launcher])
    story.exit(launcher, signal="SIGKILL")
    story.sleep(5)
    for rank in story.world:
        story.emit("leak", pid=rank, command="python train.py", owner=launcher, process=rank)
        story.exit(rank, signal="SIGKILL", ended_as="leaked")
    fault = KILL | {"rank": 0, "target": "launcher"}
    leak, late = judged(story, fault, command="x", ranks={"all": {"within": 5}}).findings
    assert leak.message == "ranks 0, 1 outlived launcher 0 by more than 10 s"
    assert (late.check, late.ranks, late.consequence) == ("outcome", (0, 1), True)


def with_file(story, *, left, world_size=2):
    for rank in story.world:
        story.emit("store", rank, kind="FileStore", address="/s", hosted=False, world_size=world_size)
    story.emit("store_file", path="/s", left=left)
    return story


def test_a_store_file_left_by_an_orderly_run():
    story = with_file(Story(), left=True)
    story.leave(1, stores=["FileStore /s"])
    story.exit(1)
    message = only(judged(story), "leak").message
    assert message == "rank 1 never released the store; the FileStore's file /s was left behind"
    assert passes(judged(with_file(Story(), left=False), store_removed=True))


@pytest.mark.parametrize("world_size", [-1, 3])
def test_a_store_file_whose_count_cannot_be_reached(world_size):
    assert only(judged(with_file(Story(), left=True, world_size=world_size)), "leak")


def test_a_file_that_torch_left_though_all_released_it_counts_only_when_asked():
    story = with_file(Story(), left=True)
    assert passes(judged(story))
    assert "at the same moment" in only(judged(story, store_removed=True), "leak").hint


def test_after_a_kill_the_file_counts_only_when_asked():
    story, waits = killed()
    story.fail(*waits)
    with_file(story, left=True)
    assert passes(judged(story, KILL))
    assert only(judged(story, KILL, store_removed=True), "leak").culprits == (1,)


def test_store_removed_needs_a_file_store():
    assert "no FileStore" in why_invalid(judged(Story(), store_removed=True))
