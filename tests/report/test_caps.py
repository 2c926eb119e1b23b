"""A timeout that is faultlab's own is named as such, and the program's own timeouts are not."""

import pytest

from faultlab.checks import judge
from faultlab.report.terminal.run_report import describe
from tests.checks.judging import scenario_for
from tests.history.builder import CLOSED, TIMED_OUT, Story
from tests.report.test_files import traced
from tests.support import faultlab

CAP = "faultlab's comm_timeout, in place of the program's 30 min"


def timed_out(asked, error=TIMED_OUT):
    story = Story()
    wait = story.block(0, "barrier", timeout=10, asked=asked)
    story.sleep(10)
    story.fail(wait, error=error)
    scenario, history = scenario_for(story), story.history()
    return scenario, history, judge(scenario, history)


def test_a_cap_that_ran_out_is_named_in_the_finding_the_timeline_and_on_the_page(tmp_path):
    run = timed_out(asked=1800)
    assert run[2].findings[0].message.endswith(f"(the timeout of 10 s is {CAP})")
    assert f"barrier #1 raised: timed out (timeout 10 s: {CAP})" in describe(*run, None).plain
    assert f"timeout 10 s: {CAP}" in [event["name"] for event in traced(run, tmp_path)["rank 0"]]


@pytest.mark.parametrize(("asked", "error"), [(10, TIMED_OUT), (1800, CLOSED)], ids=["its own", "no timeout"])
def test_no_cap_is_named_unless_it_ended_the_wait(asked, error):
    assert "comm_timeout" not in describe(*timed_out(asked, error), None).plain


@pytest.mark.slow
def test_the_timeout_of_a_functions_group_is_faultlabs(tmp_path):
    (tmp_path / "late.py").write_text(
        "import time, torch.distributed as dist\n"
        "def main(rank):\n    time.sleep(100 * rank)\n    dist.barrier()\n"
    )
    done = faultlab("run", "-n2", "--clock=virtual", "--time-limit=10min", "--", "late.py:main", cwd=tmp_path)
    assert "(the timeout of 10 s is faultlab's comm_timeout; the program has set none)" in done.stdout
