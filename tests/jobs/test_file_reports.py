"""What reports say of file operations, and of the library that a call was made in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from faultlab import RunFailed
from faultlab.report.terminal.points import describe_points, points_json
from tests.jobs.helpers import NO_STATE, launch_of, touch


def test_only_a_file_that_no_recorded_write_explains_is_unobserved(lab):
    def program():
        os.mkdir("new")
        Path("new/seen").write_text("a")
        subprocess.run(["touch", "new/unseen"], check=True)
        os.rename("new", "saved")

    run = lab.run(program, ranks=1, store="file", faults=[touch("file")])
    assert launch_of(run).unobserved_files == ("saved/unseen",)
    assert describe_points(run).plain.endswith("\n    saved/unseen")
    assert list(points_json(run))[-1]["unobserved"] == "saved/unseen"
    assert launch_of(lab.run(program, ranks=1, expect=NO_STATE)).unobserved_files == ()


def test_the_timeline_shows_who_took_a_file_away(lab):
    def program(rank):
        if rank == 0:
            os.mkdir("old")
            Path("old/a").touch()
            shutil.rmtree("old")
            for name in "bcde":
                Path(name).touch()
                os.rename(name, "f")
                os.remove("f")
        dist.barrier()
        if rank == 1:
            Path("old/a").read_text()

    with pytest.raises(RunFailed) as failure:
        lab.run(program, faults=[touch("file")])
    rows = [" ".join(line.split()[1:-1]) for line in str(failure.value).splitlines()]
    assert {"rank 0 removed old/a and 1 more", "rank 0 renamed e to f"} <= set(rows)
    assert "rank 1 failed to read old/a (ENOENT)" in rows
    assert "rank 0 renamed b to f" not in rows


def test_a_librarys_line_stands_beside_the_users(lab, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "coach.py").write_text(
        "import torch.distributed as dist\ndef fit():\n    dist.barrier()\n    dist.barrier()\n    1 / 0\n"
    )

    def program():
        sys.path.append(str(installed))
        dist.barrier()
        __import__("coach").fit()

    run = lab.run(program, ranks=1, check=False)
    barriers = [call for call in launch_of(run).calls if call.op == "barrier"]
    assert [call.library and call.library.line for call in barriers] == [None, 3, 4]
    assert f"at {barriers[1].site} (coach, coach.py:5)" in run.findings[0].message
