"""A rank that fails by itself is reported, even if a fault ends it during its slow shutdown."""

import pytest

from tests.checks.judging import KILL, judged, only, passes, under_torchrun
from tests.jobs.helpers import launch_of

# Rank 0 stays in an atexit handler until it is killed.
PROGRAM = """
import atexit, os, sys, time
try:
    sys.exit(7)
except SystemExit as caught:
    assert caught.code == 7
atexit.register(lambda: (open("shutting-down", "w"), time.sleep(60)))
{ending}
"""


@pytest.mark.parametrize(
    ("ending", "code"),
    [("sys.exit(3)", 3), ("raise SystemExit(4)", 4), ("exit('no data')", 1), ("sys.exit(0)", None)],
)
def test_a_new_interpreter_records_its_status_before_its_exit_handlers(lab, tmp_path, ending, code):
    (tmp_path / "job.py").write_text(PROGRAM.format(ending=ending))
    run = lab.run(
        command=f"env TORCHELASTIC_RUN_ID=a LOCAL_RANK=0 RANK=0 WORLD_SIZE=1 python {tmp_path}/job.py",
        faults=[{"do": "kill", "rank": 0, "at": "write:shutting-down"}],
        start_method="cold",
        time_limit=20,
        check=False,
    )
    (rank,) = launch_of(run).ranks
    assert (rank.exit.signal, rank.exiting and rank.exiting.code) == ("SIGKILL", code)
    assert [finding.message for finding in run.findings] == ([f"rank 0 exited {code}"] if code else [])


def test_a_warm_rank_does_so_too(lab, tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM.format(ending="sys.exit(3)"))
    kill = {"do": "kill", "rank": 0, "at": "write:shutting-down"}
    run = lab.run(tmp_path / "job.py", ranks=1, faults=[kill], check=False)
    assert [finding.message for finding in run.findings] == ["rank 0 exited 3"]


def ended_by_the_launcher(*, exits_first):
    story, launcher = under_torchrun()
    if exits_first:
        story.emit("exiting", 0, code=3)
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    if not exits_first:
        story.emit("exiting", 0, code=3)
    story.exit(0, signal="SIGTERM")
    story.exit(launcher, 1)
    return judged(story, KILL, command="torchrun train.py")


def test_only_a_failure_before_the_fault_is_the_ranks_own():
    finding = only(ended_by_the_launcher(exits_first=True), "outcome")
    assert (finding.message, finding.culprits) == ("rank 0 exited 3", (0,))
    assert passes(ended_by_the_launcher(exits_first=False))
