"""`copy_cwd`: each run gets the user's folder as it was, and the folder never changes."""

import os
import textwrap

import pytest

from faultlab.runner.case import Case
from faultlab.scenario import Scenario, load
from tests.search.searching import swept

LARGE = 5 << 20
HEADER = (
    "import os, shutil, subprocess, sys, torch, torch.distributed as dist\nfrom pathlib import Path\n\n"
    "def main(rank):\n"
)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my ${project}"
    for name in ("logs", "data/a", ".git", "../beside"):
        (folder / name).mkdir(parents=True)
    for name in (
        "small.txt",
        "logs/old.txt",
        ".git/HEAD",
        "../beside/x",
        *(f"data/a/{n}" for n in range(501)),
    ):
        (folder / name).write_text("old")
    (folder / "large.pt").write_bytes(b"x" * LARGE)
    (folder / "latest").symlink_to("large.pt")
    (folder / "absolute").symlink_to(folder / "logs")
    (folder / "elsewhere").symlink_to(tmp_path / "beside")
    return folder


def escaped(path):
    return str(path).replace("${", "$${")


def case_in(folder, body, *, home=None, ranks=1, **keys):
    file = (home or folder) / "job.py"
    file.write_text(HEADER + textwrap.indent(textwrap.dedent(body), "    "))
    keys = {"run": [f"{escaped(file)}:main"]} | keys
    return Case(Scenario(cwd=escaped(folder), copy_cwd=True, ranks=ranks, **keys), out=folder / ".faultlab")


def state_of(folder):
    paths = (path for path in folder.parent.rglob("*") if ".faultlab" not in path.parts)
    return {path: path.is_file() and (path.stat().st_mode, path.read_bytes()) for path in paths}


def assert_private(case, folder):
    before = state_of(folder)
    for _ in range(2):
        run = case.run()
        assert run.verdict == "pass", (run.findings, run.reasons)
    assert state_of(folder) == before
    return run


def test_whatever_python_writes_stays_in_the_run(folder):
    body = f"""
        for name in ("small.txt", "absolute/old.txt", "data/a/7", ".git/HEAD", "elsewhere/x", "../beside/x"):
            with open(name, "a") as file:
                file.write("new")
            assert Path(name).read_text() == "oldnew", name
        for name in ("new", "logs/new", "data/a/new", Path(__file__).resolve().parent / "other"):
            open(name, "x").close()
        with open("latest", "ab") as file:
            file.write(b"y")
        assert os.path.getsize("large.pt") == {LARGE + 1}
        assert os.readlink("latest") == "large.pt"
        assert len(list(Path("data").rglob("*"))) == 503
        os.chmod("data/a/8", 0o600)
    """
    assert_private(case_in(folder, body), folder)


@pytest.mark.parametrize(
    "change",
    [
        "torch.save(1, 'large.pt'); assert torch.load('large.pt') == 1",
        "torch.save(1, 'data/a/1'); os.truncate('large.pt', 1)",
        "shutil.rmtree('data'); os.replace('small.txt', 'large.pt')",
        "os.remove('data/a/1'); os.rename('large.pt', 'moved'); open('moved', 'r+').write('y')",
    ],
)
def test_large_files_and_folders_are_copied_only_when_they_are_written(folder, change):
    body = f"assert os.path.islink('large.pt') and os.path.islink('data')\n{change}"
    assert_private(case_in(folder, body), folder)


def test_safetensors_gets_a_copy_of_a_file_in_a_linked_folder(folder):
    """Like the real one, this stand-in writes where Python cannot see it."""
    (folder / "safetensors.py").write_text(
        "import os\nclass safe_open: pass\n"
        "def serialize_file(tensors, filename):\n    os.system(f'echo new > {filename}')"
    )
    body = """
        import safetensors
        safetensors.serialize_file({}, "data/a/1")
        assert Path("data/a/1").read_text().strip() == "new"
    """
    assert_private(case_in(folder, body), folder)


@pytest.mark.slow
def test_ranks_that_write_at_once_share_one_copy(folder):
    body = f"""
        for name in ("large.pt", "data/a/1"):
            with open(name, "a") as file:
                file.write("y")
        dist.barrier()
        assert (os.path.getsize("large.pt"), os.path.getsize("data/a/1")) == ({LARGE + 3}, 6)
    """
    assert_private(case_in(folder, body, ranks=3), folder)


@pytest.mark.slow
@pytest.mark.parametrize(("redirection", "size"), [(">", 2), (">>", LARGE + 2)])
def test_a_writer_that_is_not_python_is_stopped_and_then_given_a_copy(folder, redirection, size):
    body = f"""
        subprocess.run("echo y {redirection} large.pt", shell=True, check=True)
        assert os.path.getsize("large.pt") == {size}
    """
    assert_private(case_in(folder, body), folder)


@pytest.mark.slow
def test_a_launcher_runs_the_copy_of_a_script_with_its_arguments_turned_to_the_copy(folder):
    case_in(folder, "open(sys.argv[1][6:], 'x'); open('data/a/1', 'w'); open(__file__ + '.log', 'x')")
    with open(folder / "job.py", "a") as file:
        file.write(
            "\ndist.init_process_group('gloo')\ndist.get_rank() or main(0)\ndist.destroy_process_group()"
        )
    words = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    words += [escaped(folder / "job.py"), escaped(f"--out={folder}/logs/new")]
    assert_private(
        Case(Scenario(command=[words], cwd=escaped(folder), copy_cwd=True), out=folder / ".faultlab"), folder
    )


def test_a_write_to_the_real_folder_is_refused_and_proves_nothing(folder):
    case = case_in(folder, f"open({str(folder / 'small.txt')!r}, 'w')")
    run = case.run()
    assert (run.verdict, (folder / "small.txt").read_text()) == ("invalid", "old")
    assert "small.txt, and not its private copy" in run.reasons[0]


def test_a_later_edit_is_not_seen_and_a_kept_run_holds_no_link_to_the_users_files(folder):
    case = case_in(folder, "return Path('small.txt').read_text()")
    (folder / "small.txt").write_text("edited")
    run = case.run()
    assert run.ranks[0].values["result"] == "old"
    assert all(path.resolve().is_relative_to(run.dir) for path in run.dir.rglob("*"))


@pytest.mark.slow
def test_a_script_elsewhere_is_searched_and_replayed_in_a_copy_of_its_own_folder(folder):
    body = """
        if rank == 0:
            open(Path(__file__).with_name("saved"), "x")
        try:
            dist.barrier()
        except RuntimeError:
            raise KeyError("in the handler") from None
    """
    sweep = swept(case_in(folder, body, home=folder.parent / "beside", ranks=2), "kill", "write:*")
    (failure,) = sweep.bugs
    assert (sweep.counts, sweep.warnings()) == ({"fail": 2}, [])
    replayed = Case(load(failure.reproducer)[0], out=folder / "other").run()
    assert replayed.findings[0].signature == failure.symptom.signature
    assert sorted(os.listdir(folder.parent / "beside")) == ["job.py", "x"]


def test_there_must_be_a_folder_to_copy():
    with pytest.raises(ValueError, match="no folder to copy"):
        Scenario(run="a.py", copy_cwd=True)
