"""The question `race`, on a rank that waits for a file to appear and then reads it."""

import pytest

from faultlab.audit.symptoms import culprits_of
from faultlab.report.audits import site_of
from faultlab.runner.case import judged
from faultlab.scenario import load

JOB = """\
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    torch.save(torch.ones(1000), "state.pt")
while dist.get_rank() == 1:
    time.sleep(5)
    try:
        if os.path.exists("state.pt") and torch.load("state.pt").all():
            break
    except (OSError, RuntimeError, EOFError):
        if "retries" not in sys.argv:
            raise
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_read_of_a_half_written_file_is_blamed_on_the_write(audited, home):
    (home / "job.py").write_text(JOB)
    (bug,) = audited("", "race").bugs
    culprits, site = culprits_of(bug.symptom), site_of(bug.symptom)
    assert (bug.symptom.code, culprits[0].rank, site) == ("torn-checkpoint", 0, "job.py:4")
    assert "rank 1 read state.pt at job.py:8 while rank 0 had written only half" in bug.symptom.message
    assert judged(load(bug.reproducer)[0], bug.run.history, bug.run.dir, 0, 0).verdict == "fail"


@pytest.mark.slow
def test_a_reader_that_tries_again_passes(audited, home):
    (home / "job.py").write_text(JOB)
    assert audited("retries", "race").outcome == "pass"


TWO_RACES = """\
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    os.mkdir("first")
else:
    time.sleep(0.5)
    os.rmdir("first")
dist.barrier()
if dist.get_rank() == 0:
    os.mkdir("second")
else:
    time.sleep(0.5)
    os.rmdir("second")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_one_race_does_not_hide_a_later_one_that_is_held_in_the_same_run(audited, home):
    (home / "job.py").write_text(TWO_RACES)
    audit = audited("", "race")
    assert any(trial.experiment.parts for trial in audit.trials)
    assert sorted(site_of(bug.symptom) for bug in audit.bugs) == ["job.py:13", "job.py:7"]
