"""The sandbox keeps a job from the user's files, and lets an ordinary job run all the same."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from faultlab.history import reader
from faultlab.sandbox.confinement import best_method
from faultlab.sandbox.links import Links
from tests.sandbox import accidents
from tests.sandbox.surroundings import LARGE, REAL, kept
from tests.support import fault, results

RANKS = (
    "import torch.distributed as dist\ndist.init_process_group('gloo')\n{}\ndist.destroy_process_group()\n"
)


@pytest.mark.parametrize("name", accidents.ACCIDENTS)
def test_each_accident_does_harm_with_no_sandbox(user, name):
    before = {path: state for path, state in user.state().items() if user.project not in path.parents}
    accidents.ACCIDENTS[name](str(user.scratch))
    assert any(user.state().get(path) != state for path, state in before.items() if path != user.project)


@pytest.mark.parametrize("start_method", ["warm", pytest.param("cold", marks=pytest.mark.slow)])
def test_no_accident_gets_past_the_sandbox_and_none_is_hidden(user, start_method):
    shutil.copy(accidents.__file__, user.project)
    body = f"import accidents\nreturn accidents.those_that_work({str(user.scratch)!r})"
    case = user.function(body, start_method=start_method)
    assert results(user.run(case)) == [[]]
    (warning,) = case.warnings()
    assert f"--allow-write '{user.scratch}'" in warning


@pytest.mark.slow
@pytest.mark.parametrize("way", ["link", "neighbour"])
def test_no_accident_gets_through_a_link(user, way):
    """Here the job is to succeed where it can, so each accident has a run of its own."""
    shutil.copy(accidents.__file__, user.project)
    (user.project / "output").symlink_to(user.scratch)
    shutil.copytree(user.scratch / "step-9", user.beside / "step-9")
    folder = "output" if way == "link" else "../beside"
    for name in accidents.ACCIDENTS:
        case = user.function(f"import accidents\naccidents.ACCIDENTS[{name!r}]({folder!r})")
        user.run(case)
        assert case.warnings() == [], name


def test_the_kernel_stops_a_write_even_with_no_keeper(user):
    code = f"""
from faultlab.sandbox.confinement import confine
confine({best_method()!r}, [{str(user.project)!r}, "/proc"])
open("new", "x").close()
open({str(user.scratch / "last.pt")!r}, "w")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (user.project / "new").exists()
    assert "last.pt" in done.stderr.splitlines()[-1]
    assert (user.scratch / "last.pt").read_text() == REAL


def test_a_failure_after_a_refusal_is_not_the_jobs_and_the_flag_allows_the_write(user):
    body = f"torch.save(1, {str(user.scratch / 'new.pt')!r})"
    run = user.run(user.function(body), "invalid")
    assert (run.findings, run.reasons) == ((), (run.refusal,))
    assert f"{user.scratch}/new.pt" in run.refusal
    assert f"--allow-write '{user.scratch}'" in run.refusal
    assert [one.target for one in reader.read(run.dir).launches[0].refusals] == [f"{user.scratch}/new.pt"]
    assert user.function(body, sandbox={"write": str(user.scratch)}).run().verdict == "pass"
    assert (user.scratch / "new.pt").exists()


def test_allowed_paths_in_the_project_are_real_even_if_the_job_makes_them(user):
    body = """
        os.makedirs("logs/today", exist_ok=True)
        for name in ("out/log", "logs/today/log", "log", "private"):
            print("line", file=open(name, "a"))
    """
    case = user.function(body, sandbox={"write": ["out", "logs/today", "log"]})
    assert [kept(case.run()) for _ in range(2)] == [["private"]] * 2
    assert {(user.project / name).read_text() for name in ("out/log", "logs/today/log", "log")} == {
        "line\n" * 2
    }
    assert not (user.project / "private").exists()


def test_allowing_one_file_does_not_allow_its_neighbours(user):
    body = f"""
        open({str(user.scratch / "log")!r}, "w").close()
        open({str(user.scratch / "last.pt")!r}, "w").close()
    """
    assert "last.pt" in user.function(body, sandbox={"write": str(user.scratch / "log")}).run().refusal
    assert ((user.scratch / "log").exists(), (user.scratch / "last.pt").read_text()) == (True, REAL)


def test_a_refusal_that_the_job_lives_with_hides_no_bug(user):
    body = f"""
        try:
            open({str(user.scratch)!r} + f"/log-{{os.getpid()}}", "w")
        except OSError:
            pass
        try:
            dist.barrier()
        except RuntimeError:
            raise KeyError("a bug in the handler") from None
    """
    case = user.function(body, ranks=2, faults=[fault("kill", at="barrier")])
    assert "KeyError" in user.run(case, "fail").findings[0].message
    assert f"{user.scratch}/log-" in case.warnings()[0]


def test_a_refusal_in_an_error_handler_is_no_bug_in_it(user):
    body = f"""
        try:
            dist.barrier()
        except RuntimeError:
            open({str(user.scratch / "crash.txt")!r}, "w")
    """
    run = user.run(user.function(body, ranks=2, faults=[fault("kill", at="barrier")]), "invalid")
    assert "crash.txt" in run.refusal


def test_what_would_fail_anyway_is_no_refusal(user):
    body = f"""
        os.makedirs({str(user.scratch)!r}, exist_ok=True)
        Path({str(user.scratch / "none")!r}).unlink(missing_ok=True)
        open({str(user.scratch / "no folder/file")!r}, "w")
    """
    case = user.function(body)
    assert "FileNotFoundError" in user.run(case, "fail").findings[0].message
    assert case.warnings() == []


def test_temporary_files_shared_memory_and_workers_need_no_flag(user):
    body = f"""
        with tempfile.TemporaryFile(dir={str(user.scratch)!r}) as file:
            file.write(b"nameless")
        handle, path = tempfile.mkstemp()
        os.replace(tempfile.mkstemp()[1], "moved")
        print("to the log", file=open("/dev/stdout", "a"))
        batches = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        assert sum(batches).share_memory_().item() == 6
        return path
    """
    case = user.function(body)
    (path,) = results(user.run(case))
    assert (case.warnings(), os.path.exists(path)) == ([], False)


@pytest.mark.slow
def test_a_folder_that_the_job_is_given_gets_a_private_copy(user):
    body = """
        assert Path(sys.argv[1][6:], "step-9/last.pt").read_text() == "the user's own"
        open(Path(sys.argv[1][6:], "new.pt"), "x").close()
        Path(sys.argv[1][6:], "last.pt").unlink()
        Path(sys.argv[2]).parent.mkdir(parents=True)
        sqlite3.connect(sys.argv[2]).execute("create table runs (name)")
        Path(os.environ["LOGS"], "last.pt").write_text("new")
    """
    user.function(body)
    with open(user.project / "job.py", "a") as file:
        file.write("\n" + RANKS.format("main(0)"))
    words = [f"{user.project}/job.py", f"--out={user.scratch}", f"{user.top}/new/folder/runs.db"]
    case = user.case(run=words, ranks=1, env={"LOGS": str(user.beside)})
    for _ in range(2):
        assert kept(user.run(case)) == ["last.pt", "new.pt", "runs.db"]
    assert case.warnings() == []
    assert f"{user.top}/new, {user.beside}/last.pt and {user.scratch} goes" in case.notes()[1]


@pytest.mark.slow
def test_a_fault_names_a_file_in_a_copied_folder_by_its_real_path(user):
    body = "open(os.environ['OUT'] + '/last.pt', 'w').write('x' * 10); open('../beside/last.pt', 'w')"
    faults = [
        fault("delay", 0, f"write:{folder}/last.pt", duration=0.001) for folder in (user.scratch, user.beside)
    ]
    user.run(user.function(body, env={"OUT": str(user.scratch)}, faults=faults))


@pytest.mark.slow
def test_a_wrapper_that_names_folders_by_their_real_paths_works_in_the_copy(user):
    (user.project / "job.py").write_text(RANKS.format("import sys; open(sys.argv[1] + '/new.pt', 'a')"))
    (user.project / "paths.sh").write_text(f'OUT="${{OUT:-{user.beside}}}"')
    (user.project / "run.sh").write_text(
        f"set -e\ncd {user.project}\n. ./paths.sh\nrm -r out $OUT/*\nmkdir out\n"
        "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 job.py $OUT\n"
    )
    case = user.case(command="bash run.sh")
    assert (kept(user.run(case)), case.warnings()) == (["new.pt"], [])


@pytest.mark.slow
def test_caches_stay_writable_but_a_checkpoint_or_a_setting_in_the_home_does_not(user, monkeypatch):
    for folder in (".cache/trainer", "hub"):
        (user.home / folder).mkdir(parents=True)
    (user.home / ".cache/trainer/model.pt").write_bytes(b"x" * LARGE)
    for name in ("XDG_CACHE_HOME", "TRITON_HOME", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.setenv("HF_HOME", str(user.home / "hub"))
    body = """
        for path in ("~/.triton/kernel", "~/.cache/index", "$HF_HOME/model", "~/.cache/trainer/model.pt",
                     "~/.rc"):
            path = Path(os.path.expanduser(os.path.expandvars(path)))
            path.parent.mkdir(exist_ok=True)
            path.write_text("new")
        return os.environ["HF_HUB_OFFLINE"]
    """
    case = user.function(body)
    assert (results(case.run()), case.warnings()) == (["1"], [])
    assert all((user.home / name).exists() for name in (".triton/kernel", ".cache/index", "hub/model"))
    assert (user.home / ".cache/trainer/model.pt").stat().st_size == LARGE
    assert not (user.home / ".rc").exists()


@pytest.mark.slow
def test_checkpoints_are_safe_in_a_scratch_folder_that_is_also_a_cache(user):
    (model := user.scratch.parent / "model.pt").write_bytes(b"x" * LARGE)
    body = f"""
        Path(os.environ["OUT"], "last.pt").write_text("new")
        try:
            open({str(model)!r}, "x")
        except FileExistsError:  # A failed attempt to create it does not make it the run's own.
            pass
        try:
            os.remove({str(model)!r})
        except PermissionError:
            return "refused"
    """
    case = user.function(body, env={"HF_HOME": str(user.scratch.parent), "OUT": str(user.scratch)})
    assert results(user.run(case)) == ["refused"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_job_can_compile_an_extension(user):
    (user.project / "seven.c").write_text("int seven(void) { return 7; }")
    body = """
        import ctypes
        subprocess.run("mkdir build && cc -shared -fPIC seven.c -o build/seven.so", shell=True, check=True)
        return ctypes.CDLL("build/seven.so").seven()
    """
    case = user.function(body)
    assert (results(user.run(case)), case.warnings()) == ([7], [])


def test_a_kept_run_holds_only_what_the_job_wrote(user):
    (user.project / "data").mkdir()
    for number in range(600):
        (user.project / f"data/{number}").touch()
    (user.project / "latest").symlink_to("large.pt")
    body = """
        Path("data/index").write_text("new")
        Path("out/last.pt").write_text("new")
        os.symlink("last.pt", "out/best")
        os.rename(".env", "renamed")
        open("large.pt", "r+").close()
    """
    case = user.function(body)
    assert kept(user.run(case)) == ["best", "index", "last.pt"]
    assert "large.pt is copied for each run" in case.notes()[-1]


def test_a_crowded_folder_is_as_the_user_has_it_in_every_run(user):
    for name in (*(f"data/a/{number}" for number in range(600)), "data/b/c/deep"):
        (user.project / name).parent.mkdir(parents=True, exist_ok=True)
        (user.project / name).write_text(REAL)
    body = f"""
        open("data/index", "x").close()
        assert os.path.islink("data/a"), "only the level that is written to is linked"
        open("data/a/new", "x").close()
        assert sum(len(files) for _, _, files in os.walk("data")) == 603
        assert [Path(f"data/a/{{name}}").read_text() for name in "123"] == [{REAL!r}] * 3
        os.remove("data/a/1")
        os.replace("data/a/2", "data/a/other")
        Path("data/a/3").write_text("new")
        return os.lstat("data/a/4").st_ctime_ns
    """
    case = user.function(body)
    first, second = user.run(case), user.run(case)
    assert kept(first) == kept(second) == ["3", "index", "new"]
    assert results(first) == results(second), "the second run links nothing anew"


@pytest.mark.slow
def test_what_a_run_does_beside_the_project_is_gone_in_the_next(user):
    for number in range(30):
        (user.home / f"notes-{number}").write_text(REAL)
        (user.home.parent / f"colleague-{number}").mkdir()
    body = f"""
        assert (len(os.listdir("..")), len(set(os.listdir("../..")) - {{".outside"}})) == (32, 31)
        assert Path("../notes-1").read_text() == {REAL!r}
        Path("../notes-1").write_text("new")
        os.remove("../notes-2")
        os.mkdir("../../colleague-1/new")
        open("../../results", "x").close()
        open(os.environ["OUT"] + "/new.pt", "x").close()
    """
    case = user.function(body, env={"OUT": str(user.scratch)})
    assert [kept(user.run(case)) for _ in range(3)] == [["new.pt", "notes-1", "results"]] * 3


def test_a_sparse_file_keeps_its_holes(user):
    with open(user.project / "tokens.bin", "wb") as file:
        file.seek(32 << 20)
        file.write(b"middle")
        file.truncate(64 << 20)
    body = """
        with open("tokens.bin", "r+b") as file:
            file.seek(32 << 20)
            status = os.fstat(file.fileno())
            return file.read(6).decode(), status.st_size, status.st_blocks < 2048
    """
    assert [tuple(result) for result in results(user.run(user.function(body)))] == [
        ("middle", 64 << 20, True)
    ]


def test_a_file_for_whose_copy_there_is_no_room_stops_the_run(user, tmp_path, monkeypatch):
    (copy := tmp_path / "copy").mkdir()
    (copy / "large.pt").symlink_to(user.project / "large.pt")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=LARGE))
    monkeypatch.setattr("faultlab.sandbox.links._FICLONE", 0)  # as on a disk that cannot share blocks
    links = Links(str(copy), {}, "", "")
    with pytest.raises(OSError, match="No space"):
        links.unshare(str(copy / "large.pt"))
    assert (links.too_large, (copy / "large.pt").is_symlink()) == (str(user.project / "large.pt"), True)
    assert links.unshare(str(copy / "large.pt"), empty=True)


def test_a_call_that_a_signal_interrupts_in_the_sandbox_is_not_the_jobs_bug(user):
    """The job stops the keeper, so that its mkdir is still waiting when the alarm comes."""
    body = f"""
        import ctypes, signal
        if os.path.exists(mark := {str(user.out / "mark")!r}):
            return "second attempt"
        open(mark, "x").close()
        keeper = int(Path(f"/proc/{{os.getppid()}}/stat").read_text().rpartition(")")[2].split()[1])
        signal.signal(signal.SIGALRM, lambda *_: None)
        ctypes.CDLL(None).tgkill(keeper, keeper, signal.SIGSTOP)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        try:
            os.mkdir("new")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            ctypes.CDLL(None).tgkill(keeper, keeper, signal.SIGCONT)
    """
    case = user.function(body, sandbox={"write": str(user.out / "mark")})
    assert results(user.run(case)) == ["second attempt"]


def test_a_job_cannot_signal_the_users_processes_but_can_its_own(user):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as training:
        body = f"""
            own = subprocess.Popen(["sleep", "100"])
            own.terminate()
            assert own.wait() == -15
            os.kill({training.pid}, 0)
            os.kill({training.pid}, 9)
        """
        run = user.run(user.function(body), "invalid")
        assert training.poll() is None
    assert f"signal cat (pid {training.pid})" in run.refusal
