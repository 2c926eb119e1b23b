"""The point `write:`."""

import ctypes
import os
from pathlib import Path

import pytest

from tests.jobs.helpers import touch

WRITERS = ("text", "binary", "unbuffered", "pathlib", "bypassed", "descriptor", "save", "stream")


def write(rank):
    import torch

    how = WRITERS[rank]
    if how == "pathlib":
        Path(how).write_bytes(bytes(5000))
    elif how == "save":
        torch.save(torch.ones(5000), how)
    elif how == "stream":
        with open(how, "wb") as file:
            torch.save(torch.ones(5000), file)
    elif how == "bypassed":
        with open(how, "wb") as file:
            ctypes.CDLL(None).write(file.fileno(), bytes(5000), 5000)
    elif how == "text":
        with open(how, "w", encoding="utf-8") as file:
            file.writelines(["é"] * 5000)
    else:
        target = os.open(how, os.O_WRONLY | os.O_CREAT) if how == "descriptor" else os.path.abspath(how)
        with open(target, "wb", buffering=0 if how == "unbuffered" else -1) as file:
            for _ in range(50):
                file.write(bytes(100))


@pytest.mark.parametrize("do", ["kill", "raise"])
def test_exactly_so_many_bytes_reach_the_file(lab, do):
    faults = [
        {"do": do, "rank": rank, "at": f"write:{how}", "bytes": 1234} for rank, how in enumerate(WRITERS)
    ]
    run = lab.run(write, ranks=len(WRITERS), faults=faults)
    assert {path.name: path.stat().st_size for path in (run.dir / "work").iterdir()} == dict.fromkeys(
        WRITERS, 1234
    )


def test_a_file_whose_bytes_are_counted_is_whole_and_reading_is_no_point(lab):
    def save_and_load():
        import torch

        os.mkdir("deep")
        torch.save(torch.arange(5000), "deep/a.pt")
        return torch.load("deep/a.pt").equal(torch.arange(5000))

    faults = [touch("write:*.pt", bytes=100), touch("write:*.pt", nth=2), touch("write:*.pt", bytes="1MB")]
    run = lab.run(save_and_load, ranks=1, faults=faults, check=False)
    assert run.ranks[0].values["result"] is True
    assert [fault["fired"] for fault in run.to_json()["faults"]] == [True, False, False]
    assert run.verdict == "invalid"
    assert "1000000 bytes long" in run.reasons[1]


def test_without_bytes_the_fault_comes_before_the_old_file_is_touched(lab):
    def overwrite():
        import torch

        torch.save(torch.ones(3), "a.pt")
        torch.save(torch.zeros(3), "a.pt")

    def load():
        import torch

        return torch.load("a.pt").tolist()

    run = lab.run(overwrite, ranks=1, faults=[{"do": "kill", "rank": 0, "at": "write:a.pt", "nth": 2}])
    assert lab.run(load, ranks=1, cwd=run.dir / "work").ranks[0].values["result"] == [1, 1, 1]


@pytest.mark.slow
def test_a_distributed_checkpoint_is_torn_at_the_byte(lab):
    def save(rank):
        import torch
        import torch.distributed.checkpoint as dcp

        dcp.save({f"part{rank}": torch.ones(5000)}, checkpoint_id="saved")

    run = lab.run(save, faults=[{"do": "kill", "rank": 1, "at": "write:saved/*.distcp", "bytes": 4321}])
    assert (run.dir / "work/saved/__1_0.distcp").stat().st_size == 4321
    assert not (run.dir / "work/saved/.metadata").exists()
