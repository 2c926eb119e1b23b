"""Files that torch and NumPy read, write or map in native code."""

import os

import pytest
import torch

from faultlab.protocol.points import path_of
from faultlab.training.recording import sketches
from tests.jobs.helpers import touch

RECORDS_STATE = {"finite": True}


def operations(run):
    return [call.op for call in run.history.launches[0].ranks[0].calls if path_of(call.op) is not None]


def contents(run):
    return {call.op: content for call, content in run.history.launches[0].ranks[0].state.contents.items()}


def test_each_way_to_read_is_recorded_once(lab, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def program():
        import numpy
        import torch
        from safetensors.torch import load_file

        torch.PyTorchFileReader("reader").get_record("data.pkl")
        with torch.serialization._open_zipfile_reader("opener"):
            pass
        torch.load("mapped", mmap=True)
        torch.from_file("tensor", size=1)
        torch.UntypedStorage.from_file("untyped", False, 4)
        torch.FloatStorage.from_file("typed", False, 1)
        numpy.fromfile("fromfile", "u1")
        numpy.memmap("memmap", mode="r")
        load_file("safe")
        numpy.memmap("updated")

    names = [
        "reader",
        "opener",
        "mapped",
        "tensor",
        "untyped",
        "typed",
        "fromfile",
        "memmap",
        "safe",
        "updated",
    ]
    (folder := tmp_path / "files").mkdir()
    for name in names:
        torch.save(torch.ones(2), folder / name)
    safetensors.save_file({"w": torch.ones(2)}, folder / "safe")
    run = lab.run(program, ranks=1, faults=[touch("file")], cwd=folder)
    assert operations(run) == [*(f"read:{name}" for name in names), "write:updated"]


@pytest.mark.slow
def test_what_native_code_writes_is_recorded(lab):
    def program():
        import numpy
        import torch
        from torch.jit import _serialization, _trace  # From 2.16 on, these have no public names.

        layer = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
        layer.weight.fill_(3)
        _serialization.save(_trace.trace(layer, torch.ones(2)), "script", _extra_files={"step": "7"})
        _serialization.load("script")
        for name in ("closed", "dropped"):
            writer = torch.PyTorchFileWriter(name)
            writer.write_record("step", "7", 1)
            if name == "closed":
                writer.write_end_of_file()
            del writer
        for name, value in (("flushed", 3), ("unflushed", 4)):
            array = numpy.lib.format.open_memmap(name, "w+", "f4", (2,))
            array[:] = value
            if name == "flushed":
                array[:1].flush()
                flushed = array
        os.rename("unflushed", "moved")
        del array
        torch.from_file("shared", shared=True, size=2).fill_(1)
        torch.from_file("untouched", shared=True, size=2)
        torch.distributed.destroy_process_group()
        os._exit(flushed.size - 2)  # Nothing is dropped, so only the flush shows what that array holds.

    run = lab.run(program, ranks=1, faults=[touch("read:script")], expect=RECORDS_STATE)
    found = contents(run)
    assert found["write:script"].sketches == {"weight": sketches.of_tensor(torch.full((2,), 3.0))}
    assert found["write:script"].numbers["extra/step.number"] == "7"
    assert all(found[f"write:{name}"].numbers["step.number"] == "7" for name in ("closed", "dropped"))
    for name, value in (("flushed", 3.0), ("unflushed", 4.0)):
        assert found[f"write:{name}"].sketches == {"": sketches.of_tensor(torch.full((2,), value))}
    assert found["write:shared"].numbers != found["write:untouched"].numbers


def write(rank):
    import torch

    try:
        if rank == 0:
            torch.jit.CompilationUnit("def f(x):\n    return x\n").f.save("script", {"extra": "x" * 5000})
        else:
            writer = torch.PyTorchFileWriter("writer")
            try:
                writer.write_record("data", "x" * 5000, 5000)
            finally:  # After a failed write, as on a real disk, dropping an unfinished writer aborts.
                writer.write_end_of_file()
    except RuntimeError as error:
        return f"{error}, after {error.__context__}"
    return len(torch.PyTorchFileReader(["script", "writer"][rank]).get_all_records()) > 0


def at_byte(do, **keys):
    names = enumerate(["script", "writer"])
    return [{"do": do, "rank": rank, "at": f"write:{name}", "bytes": 1234, **keys} for rank, name in names]


def test_a_native_write_is_torn_at_the_byte(lab):
    run = lab.run(write, faults=at_byte("kill"))
    assert [path.stat().st_size for path in (run.dir / "work").iterdir()] == [1234, 1234]


@pytest.mark.slow
def test_a_native_write_whose_bytes_are_counted_is_whole(lab):
    run = lab.run(write, faults=at_byte("delay", duration="1ms"))
    assert [rank.values["result"] for rank in run.ranks] == [True, True]


@pytest.mark.slow
def test_a_native_write_fails_with_the_error_of_torch(lab):
    run = lab.run(write, faults=at_byte("io_error"))
    assert all("file write failed" in rank.values["result"] for rank in run.ranks)
