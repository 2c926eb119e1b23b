"""The points on files other than `write:`, what is recorded of each operation, and `io_error`."""

import errno
import os
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from faultlab.protocol.points import path_of
from tests.jobs.helpers import NO_STATE, touch


def file_calls(run, rank=0):
    return [call for call in run.history.launches[0].ranks[rank].calls if path_of(call.op) is not None]


def sizes(run):
    return {path.name: path.stat().st_size for path in (run.dir / "work").iterdir()}


def test_each_operation_is_recorded_once_in_any_spelling(lab):
    def program():
        import colorsys  # noqa: F401

        import fsspec
        import numpy
        import torch

        Path("a/b").mkdir(parents=True)
        torch.save(torch.ones(3), "a/b/x.pt")
        torch.load("a/b/x.pt")
        shutil.move("a/b", "a/c")
        shutil.rmtree("a")
        numpy.save("n", numpy.zeros(4))
        numpy.load("n.npy")
        shutil.copy("n.npy", "m")
        with open("m", "a") as log:
            log.write("12345")
        fsspec.filesystem("file").rm("m")
        os.mkdir("d")
        folder = os.open("d", os.O_RDONLY)
        os.rename("n.npy", "n", dst_dir_fd=folder)
        with open(os.open("k", os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
            file.write(b"abc")
        os.symlink("d", "latest")
        Path("absent").unlink(missing_ok=True)
        return os.path.getsize("d/n")

    run = lab.run(program, ranks=1, faults=[touch("file")])
    size, calls = run.ranks[0].values["result"], file_calls(run)
    assert [(call.op, *call.detail.values(), *filter(None, [call.failure])) for call in calls] == [
        ("mkdir:a/b", "ENOENT"), ("mkdir:a",), ("mkdir:a/b",),
        ("write:a/b/x.pt", "truncate"), ("read:a/b/x.pt",), ("rename:a/b", "a/c"),
        ("remove:a/c/x.pt",), ("remove:a/c",), ("remove:a",),
        ("write:n.npy", "truncate"), ("read:n.npy",), ("read:n.npy",), ("write:m", "truncate"),
        ("write:m", "append"), ("remove:m",), ("mkdir:d",), ("rename:n.npy", "d/n"),
        ("write:d/k", "create"), ("write:latest", "link"), ("remove:absent", "ENOENT"),
    ]  # fmt: skip
    closed = [call for call in calls if call.closed]
    assert [call.closed.size for call in closed[1:]] == [size, size, size + 5, 3]
    assert closed[0].closed.size > 12
    assert all(call.t <= call.done <= call.closed.t for call in closed)


def test_tapped_functions_still_behave_as_builtins(lab):
    def program():
        class Local:
            mkdir = os.mkdir

        Local().mkdir("a")
        os.replace("a", "b")
        return [pickle.loads(pickle.dumps(os.unlink)) is os.unlink, os.unlink in os.supports_dir_fd]

    run = lab.run(program, ranks=1, faults=[touch("mkdir:a"), touch("call:os.replace"), touch("rename:b")])
    assert run.ranks[0].values["result"] == [True, True]


def test_nothing_is_recorded_unless_a_fault_or_a_check_needs_it(lab):
    assert file_calls(lab.run(lambda: Path("a").write_text("a"), ranks=1, expect=NO_STATE)) == []


def test_a_file_that_is_only_dropped_is_closed_at_once(lab):
    def program():
        open("buffered", "w").write("abc")  # noqa: SIM115
        before = len(os.listdir("/proc/self/fd"))
        open("raw", "wb", buffering=0).write(b"ab")  # noqa: SIM115
        leaked = len(os.listdir("/proc/self/fd")) - before
        open("counted", "wb", buffering=0).write(b"ab")  # noqa: SIM115
        return os.path.getsize("buffered"), leaked

    run = lab.run(program, ranks=1, faults=[touch("write:counted", bytes=1)])
    assert list(run.ranks[0].values["result"]) == [3, 0]
    assert [call.closed.size for call in file_calls(run)[:2]] == [3, 2]


def test_a_rename_matches_by_either_name(lab):
    def program(rank):
        Path(f"{rank}.tmp").write_text("x")
        os.replace(f"{rank}.tmp", f"{rank}.pt")

    faults = [
        {"do": "kill", "rank": 0, "at": "rename:*.tmp", "when": "after"},
        {"do": "kill", "rank": 1, "at": "rename:*.pt"},
        {"do": "kill", "rank": 2, "at": "file", "nth": 2},
    ]
    assert sorted(sizes(lab.run(program, ranks=3, faults=faults))) == ["0.pt", "1.tmp", "2.tmp"]


def save(how):
    import numpy
    import torch

    if how == "torch":
        torch.save(torch.ones(5000), how)
    elif how == "numpy.npy":
        numpy.save(how, numpy.ones(5000))
    elif how == "copy":
        shutil.copy(os.__file__, how)
    elif how == "os":
        os.write(os.open(how, os.O_WRONLY | os.O_CREAT), bytes(5000))
    elif how == "temporary":
        with tempfile.NamedTemporaryFile(dir=".", prefix=how, delete=False) as file:
            file.write(bytes(5000))
    else:
        Path(how).write_bytes(bytes(5000))


SAVERS = ("torch", "numpy.npy", "copy", "os", "temporary", "python")


@pytest.mark.parametrize("do", ["kill", "io_error"])
def test_native_writers_stop_at_the_byte(lab, do):
    faults = [{"do": do, "rank": "all", "at": "write:*", "bytes": 1234}]
    run = lab.run(lambda rank: save(SAVERS[rank]), ranks=len(SAVERS), faults=faults)
    assert list(sizes(run).values()) == [1234] * len(SAVERS)
    if do == "io_error":
        errors = [rank.error for rank in run.history.launches[0].ranks]
        assert [error.type for error in errors] == ["RuntimeError", *["OSError"] * 5]
        assert {error.origin for error in errors} == {"injected"}
        assert {file_calls(run, rank)[-1].failure for rank in range(len(SAVERS))} == {"ENOSPC"}


def test_an_io_error_is_the_librarys_own_and_the_operation_does_not_happen(lab):
    def program():
        def outcome(work, *args):
            error = ThreadPoolExecutor().submit(work, *args).exception()
            return [type(error).__name__, getattr(error, "errno", None)]

        save("python")
        works = [(save, "torch"), (os.rename, "python", "b"), (os.remove, "python"), (open, "python")]
        return [outcome(*work) for work in works]

    faults = [
        {"do": "io_error", "rank": 0, "at": "file", "nth": 2, "times": 3},
        {"do": "io_error", "rank": 0, "at": "read:python", "errno": "EIO"},
    ]
    run = lab.run(program, ranks=1, faults=faults)
    full = ["OSError", errno.ENOSPC]
    assert run.ranks[0].values["result"] == [["RuntimeError", None], full, full, ["OSError", errno.EIO]]
    assert sizes(run) == {"python": 5000}


def test_an_io_error_stays_injected_through_an_executor_and_a_real_one_never_is(lab):
    def program(rank):
        import torch

        with ThreadPoolExecutor() as pool, open(f"{rank}.pt", "wb") as file:
            pool.submit(torch.save, torch.ones(9000), file if rank == 0 else "absent/a.pt").result()

    run = lab.run(program, faults=[{"do": "io_error", "rank": 0, "at": "write:*", "bytes": 99}], check=False)
    assert [finding.check for finding in run.findings] == ["outcome"]
    assert [process.rank for process in run.findings[0].processes] == [1]


@pytest.mark.slow
def test_an_io_error_in_a_distributed_checkpoint_is_injected_on_all_ranks(lab):
    def program(rank):
        import torch
        import torch.distributed.checkpoint as dcp

        dcp.save({f"part{rank}": torch.ones(5000)}, checkpoint_id="saved")

    run = lab.run(program, faults=[{"do": "io_error", "rank": 1, "at": "write:*.distcp", "bytes": 4321}])
    errors = [rank.error for rank in run.history.launches[0].ranks]
    assert [(error.type, error.origin) for error in errors] == [("CheckpointException", "injected")] * 2
    assert (run.dir / "work/saved/__1_0.distcp").stat().st_size == 4321


def test_safetensors_is_torn_as_its_release_would_be(lab, tmp_path):
    numpy, library = pytest.importorskip("numpy"), pytest.importorskip("safetensors.numpy")
    (old := tmp_path / "old").touch()
    with old.open() as file:
        library.save_file({"a": numpy.ones(1)}, old)
        replaces = os.fstat(file.fileno()).st_nlink == 0

    def program(rank):
        import numpy
        from safetensors.numpy import load_file, save_file

        os.mkdir(str(rank))
        for value in (1, 2):
            save_file({"a": numpy.full(5000, value)}, f"{rank}/model.safetensors")
        return int(load_file(f"{rank}/model.safetensors")["a"].sum())

    second = {"at": "write:*.safetensors", "nth": 2, "bytes": "1KB"}
    faults = [{"do": "kill", "rank": 0} | second, {"do": "io_error", "rank": 1} | second]
    faults += [{"do": "delay", "duration": 0, "rank": 2} | second]
    run = lab.run(program, ranks=3, faults=faults)
    killed, failed, (whole,) = (
        sorted(p.stat().st_size for p in run.dir.glob(f"work/{r}/*")) for r in range(3)
    )
    assert (killed, failed) == (([1000, whole], [whole]) if replaces else ([1000], [1000]))
    assert run.history.launches[0].ranks[1].error.type == "SafetensorError"
    assert run.ranks[2].values["result"] == 10000
    *_, write, read = file_calls(run, 2)
    assert (write.closed.size, read.op) == (whole, "read:2/model.safetensors")
    assert write.detail == {"mode": "replace" if replaces else "truncate"}
