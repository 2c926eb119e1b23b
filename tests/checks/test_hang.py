import pytest

from tests.checks.judging import HANG, KILL, hung, judged, killed, only, passes, under_torchrun, why_invalid
from tests.history.builder import CLOSED, Story


def test_a_hang_names_the_root_and_how_long_the_wait_would_have_lasted():
    story, _ = hung(64, timeout=90, asked=1800)
    story.stuck()
    finding = only(judged(story, HANG), "hang")
    assert finding.message == (
        "rank 1 hung before all_reduce #1 at train.py:31; ranks 0, 2-63 were blocked in all_reduce #1 at "
        "train.py:31 and could not continue before faultlab's time limit of 60 s "
        "(its timeout: 90 s, which is faultlab's comm_timeout, in place of the program's 30 min)"
    )
    assert (len(finding.ranks), finding.culprits) == (63, (1,))


def test_a_rank_that_a_fault_stopped_is_no_hang():
    story, waits = hung()
    story.fail(*waits)
    story.stuck(early=False)
    assert passes(judged(story, HANG))


def test_a_rank_in_no_wait_is_its_own_root_at_the_line_of_its_stack():
    story, waits = killed()
    story.finish(*waits, error=CLOSED)
    story.stuck(early=False)
    story.stacks[0] = (
        'Thread 0x2 (most recent call first):\n  File "/project/log.py", line 4 in flush\n\n'
        'Thread 0x1 (most recent call first):\n  File "/usr/lib/python3.11/queue.py", line 171 in get\n'
        '  File "/project/train.py", line 44 in main\n'
    )
    finding = only(judged(story, KILL), "hang")
    assert finding.culprits == (0,)
    assert "train.py:44" in finding.message


@pytest.mark.parametrize(
    ("left", "doing", "is_hinted"),
    [
        (None, "busy elsewhere", False),
        ({}, "in Python's shutdown", False),
        ({"threads": ["pt_gloo_runloop"]}, "in Python's shutdown", True),
    ],
)
def test_a_rank_that_hangs_after_its_program_is_told_apart(left, doing, is_hinted):
    story = Story()
    story.collective()
    story.exit(0)
    if left is not None:
        story.leave(1, **left)
    story.stuck(early=False)
    finding = only(judged(story), "hang")
    assert finding.message.startswith(f"rank 1 was {doing} after all_reduce #1")
    assert ("destroy_process_group" in (finding.hint or "")) == is_hinted


def test_a_launcher_that_outlasts_its_ranks_hangs():
    story, _ = under_torchrun()
    story.exit(0)
    story.exit(1)
    story.stuck(early=False)
    assert "launcher 0 was still running" in only(judged(story, command="x"), "hang").message


@pytest.mark.parametrize("code", [1, 0])
def test_a_launcher_that_waits_for_a_hung_rank_after_another_has_failed_is_told_to_end_it(code):
    story, _ = under_torchrun()
    story.fault(0, 1, at="all_reduce")
    story.exit(0, code)
    story.stuck(early=False)
    finding = only(judged(story, HANG, command="x"), "hang")
    assert ("rank 0 failed, but nothing ended rank 1" in finding.message) == bool(code)
    assert ("end the others" in (finding.hint or "")) == bool(code)
    assert not code or finding.culprits == (1,)


def test_a_slow_run_on_a_starved_machine_is_invalid_and_a_stuck_one_is_not():
    slow = Story(time_limit=10)
    slow.starve(6)
    slow.sleep(3.5)
    slow.collective()
    slow.stuck(early=False)
    assert "too starved" in why_invalid(judged(slow))
    stuck = Story(time_limit=10)
    stuck.block(0, "barrier")
    stuck.starve(2)
    stuck.stuck(early=False)
    assert only(judged(stuck), "hang").culprits == (1,)


def test_ignoring_a_hang_does_not_pass_the_exits_that_it_hid():
    story = Story()
    story.stuck(early=False)
    assert passes(judged(story, ignore="hang"))
    assert "no ending to judge" in why_invalid(judged(story, ignore="hang", ranks={"all": {"exit": 0}}))


def test_victims_that_faultlab_ended_have_no_ending_to_judge():
    story, waits = hung()
    story.fail(*waits)
    story.exit(1, signal="SIGKILL", ended_as="stopped")
    assert passes(judged(story, HANG, ranks={"all": {"exit": 1}}))
    assert "no ending to judge" in why_invalid(judged(story, HANG, ranks={"victims": {"exit": 1}}))
