"""What the terminal report leaves out, so that the cause can be seen."""

from dataclasses import replace

import pytest

from faultlab.checks import judge
from faultlab.findings import Judgement
from faultlab.report.terminal.run_report import timeline
from tests.checks.judging import under_torchrun
from tests.history.builder import Story
from tests.report import runs
from tests.report.test_terminal import crashed, text


def test_a_backtrace_does_not_drown_the_warning_above_it():
    frames = "".join(f"frame #{n}: <unknown function> + 0x3d2825 ({'x' * 400})\n" for n in range(60))
    heading = "Exception raised from recvBytes at Utils.hpp:682 (most recent call first):\n"
    story = Story(1)
    story.output(0, stderr=f"[W1225 09:16:36.5 TCPStore.cpp:125] recvValue failed\n{heading}{frames}")
    story.crash(0)
    assert crashed(story).endswith(
        "output of rank 0:\n    [W1225 09:16:36.5 TCPStore.cpp:125] recvValue failed"
    )


def test_log_lines_that_differ_in_numbers_are_one_but_the_programs_own_are_not():
    story = Story(2)
    for rank in story.world:
        retries = "".join(f"[/gloo/logger.cc:9] refused, retry={n}, rank={rank}\n" for n in range(20))
        story.output(rank, "step 1\nstep 2\n", retries)
        story.crash(rank)
    assert crashed(story).endswith(
        "output of ranks 0, 1:\n    step 1\n    step 2\n    [/gloo/logger.cc:9] refused, retry=19, rank=0"
    )


def test_the_way_through_torch_is_folded_down_to_the_frame_that_raised():
    files = ["/p/train.py", *(f"/v/site-packages/torch/{name}.py" for name in "abc")]
    frames = "".join(f'  File "{file}", line 1, in f\n    g()\n    ^^^\n' for file in files)
    story = Story(1)
    story.emit(
        "uncaught", 0, type="E", message="", traceback=f"Traceback (most recent call last):\n{frames}E"
    )
    story.exit(0, 1)
    lines = [line.strip() for line in crashed(story).split("\n") if "File" in line or "frames" in line]
    assert lines == [
        f'File "{files[0]}", line 1, in f',
        "(2 frames in torch)",
        f'File "{files[3]}", line 1, in f',
    ]


def test_a_consequence_repeats_no_note_of_its_cause():
    plan, history, judgement = runs.kill()
    [cause] = judgement.findings
    later = replace(cause, check="hang", consequence=True, detail=(*cause.detail, "something new"))
    report = text((plan, history, replace(judgement, findings=(cause, later))))
    assert [report.count(note) for note in (cause.hint, cause.detail[0], "something new")] == [1, 1, 1]


@pytest.mark.parametrize("error", ["ChildFailedError", "KeyError"])
def test_a_launchers_traceback_is_shown_only_if_it_is_its_own_error(error):
    story, launcher = under_torchrun()
    story.fail(story.block(0, "all_reduce"))
    story.crash(launcher, error)
    assert ("traceback of launcher 0" in crashed(story)) == (error == "KeyError")


def judged_text(story, **expect):
    plan, history = runs.scenario(ranks=len(story.world), expect=expect), story.history()
    return text((plan, history, judge(plan, history)))


def test_missing_output_does_not_quote_the_traceback_again():
    story = Story(1)
    story.output(0, stderr="[rank0]: KeyError: shard 7\n")
    story.crash(0, "KeyError", "shard 7")
    report = judged_text(story, ranks={0: {"output": "resumed"}})
    assert "printed nothing that matches" in report
    assert "stderr ends" not in report


def test_calls_that_mismatch_and_block_have_one_row_each():
    story = Story(2)
    story.block(0, "barrier")
    story.block(1, "all_reduce")
    story.stuck()
    rows = judged_text(story).split("\n\n  +")[1].split("\n\n")[0]
    assert [rows.count(op) for op in ("barrier #1", "all_reduce #1")] == [1, 1]


def test_leaked_ranks_are_named_and_other_processes_counted():
    story, launcher = under_torchrun()
    for rank in story.world:
        story.emit("leak", pid=1000 + rank, command="python train.py", owner=launcher, process=rank)
        story.emit("leak", pid=rank + 1, command="a forked child", owner=0)
    rows = timeline(runs.scenario(), story.history(), Judgement("pass")).plain
    assert "launcher 0  left ranks 0, 1 running" in rows
    assert "left 2 processes running: a forked child" in rows
