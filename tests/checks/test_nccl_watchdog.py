import pytest

from faultlab.checks.nccl_hints import instead_of
from faultlab.history.model import Call, Form
from faultlab.protocol.events import Site
from tests.checks.judging import DELAY, KILL, judged, killed, only, passes
from tests.history.builder import WORLD, Story

TIMED_OUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE)"
TERMINATED = "[PG ID 0 Rank 0] Process group watchdog thread terminated with exception: "


def aborted(story, after_s, stderr="", backend="nccl"):
    story.emit("group_ready", 0, group=WORLD, backend=backend)
    story.sleep(after_s)
    story.output(0, stderr=stderr)
    story.exit(0, signal="SIGABRT")
    return story


@pytest.mark.parametrize(
    ("after_s", "stderr"),
    [
        (11, TIMED_OUT),
        (11, ""),
        (1, TERMINATED + "NCCL error: remote process exited"),
        (1, "Aborting process on rank 0 due to timeout - timeout watchdog detected operation timeout"),
        (1, "Terminating the process after attempting to dump debug info, due to collective timeout"),
    ],
)
def test_the_watchdogs_abort_is_acceptable_after_a_peer_has_failed(after_s, stderr):
    assert passes(judged(aborted(killed()[0], after_s, stderr), KILL))


@pytest.mark.parametrize(
    ("after_s", "stderr", "backend"),
    [
        (1, "double free", "nccl"),
        (1, TERMINATED + "CUDA error: device-side assert", "nccl"),
        (11, "", "gloo"),
    ],
)
def test_any_other_abort_in_a_wait_is_a_crash(after_s, stderr, backend):
    assert only(judged(aborted(killed()[0], after_s, stderr, backend), KILL), "outcome").culprits == (0,)


def test_an_abort_with_no_unfinished_operation_is_a_crash():
    story = Story()
    story.collective()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    assert only(judged(aborted(story, 11, TIMED_OUT), KILL), "outcome").ranks == (0,)


def test_the_programs_own_abort_is_a_crash():
    story, _ = killed()
    story.leave(0, "forced", via="os.abort()")
    assert only(judged(aborted(story, 11, TIMED_OUT), KILL), "outcome").ranks == (0,)


def test_the_watchdogs_abort_ends_the_wait():
    story = aborted(killed()[0], 11, TIMED_OUT)
    assert passes(judged(story, KILL, unblocked_within=12))
    assert only(judged(story, KILL, unblocked_within=10), "unblock").culprits == (1,)


def test_the_watchdogs_abort_does_not_satisfy_raises():
    story = aborted(killed()[0], 11, TIMED_OUT)
    assert only(judged(story, KILL, ranks={"survivors": {"raises": "RuntimeError"}}), "outcome").ranks == (0,)


def test_with_no_harm_done_the_watchdogs_abort_fails_and_blames_the_late_rank():
    story = Story()
    story.fault(0, 1, at="all_reduce")
    story.block(0, "all_reduce")
    finding = only(judged(aborted(story, 11, TIMED_OUT), DELAY), "outcome")
    assert (finding.ranks, finding.culprits) == ((0,), (1,))
    assert "ended by NCCL's watchdog" in finding.message


@pytest.mark.parametrize(
    ("file", "remedy"),
    [
        ("/job/train.py", "Destroy the group only when"),
        ("/env/site-packages/lightning/distributed.py", "That call is lightning's own."),
    ],
)
def test_nobody_is_told_to_move_a_librarys_destroy(file, remedy):
    assert instead_of(Call(None, "destroy", 0, 1, Form(Site(file, 1), 0, {}))).startswith(remedy)
