"""The harness itself is interrupted, killed, or short of room."""

import json
import os
import resource
import signal
import stat
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from faultlab.history import reader
from faultlab.system import linux
from tests.support import as_in_a_terminal, faultlab, results, script, three_steps

STUBBORN = """
    import subprocess
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("gloo")
    subprocess.run("setsid sleep 1000 &", shell=True)
    dist.barrier()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    with open(sys.argv[1], "w") as fifo:
        fifo.write("ready")
    time.sleep(1000)
"""
FRONT_ENDS = {
    "command": ["faultlab", "run", "s.yaml"],
    "jobs": ["faultlab", "run", "s.yaml", "--jobs", "2"],
    "pytest": ["pytest", "--fault-scenario", "s.yaml"],
    "xdist": ["pytest", "--fault-scenario", "s.yaml", "-n", "1", "--max-worker-restart", "0"],
    "xdist worker": ["pytest", "--fault-scenario", "s.yaml", "-n", "1", "--max-worker-restart", "0"],
}
QUICK = {("command", signal.SIGKILL), ("jobs", signal.SIGINT)}


@pytest.mark.parametrize(
    ("front_end", "number"),
    [
        pytest.param(name, number, marks=() if (name, number) in QUICK else pytest.mark.slow)
        for name in FRONT_ENDS
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    ],
)
def test_no_process_and_no_temporary_file_outlives_the_harness(tmp_path, front_end, number):
    os.mkfifo(tmp_path / "fifo")
    (temporary := tmp_path / "tmp").mkdir()
    script(tmp_path, STUBBORN)
    (tmp_path / "s.yaml").write_text("run: program.py ${here}/fifo\ntime_limit: 10 min")
    command, env = [sys.executable, "-m", *FRONT_ENDS[front_end]], os.environ | {"TMPDIR": str(temporary)}
    with (
        subprocess.Popen(["sleep", "1000"]) as bystander,
        subprocess.Popen(command, cwd=tmp_path, env=env, preexec_fn=as_in_a_terminal) as harness,
    ):
        try:
            assert (tmp_path / "fifo").read_text() == "ready"
            below = psutil.Process(harness.pid).children(recursive=True)
            assert len(below) >= 6
            if number == signal.SIGINT and front_end != "xdist worker":
                os.killpg(harness.pid, number)
            else:
                os.kill(below[0].pid if front_end == "xdist worker" else harness.pid, number)
            assert all(linux.wait_for_end(process.pid, 30) for process in below)
            assert harness.wait(60) != 0
            assert bystander.poll() is None
        finally:
            harness.kill()
            bystander.kill()
    assert not list(temporary.glob("faultlab-*"))
    if number == signal.SIGINT:
        (launch,) = reader.read(tmp_path / ".faultlab" / "s" / "0001").launches
        assert ("barrier" in [call.op for call in launch.calls], launch.finished) == (True, False)


@pytest.mark.parametrize("generations", [1, 2], ids=["warm parent", "keeper"])
def test_if_one_of_faultlabs_own_processes_dies_the_run_is_an_error_and_the_next_works(
    lab, tmp_path, generations
):
    def program(rank):
        (tmp_path / str(os.getpid())).touch()
        three_steps()
        if rank == 0:
            psutil.Process().parents()[generations - 1].kill()
        signal.pause()

    run = lab.run(program, check=False)
    assert (run.verdict, "died" in run.reasons[0]) == ("error", True)
    assert [linux.wait_for_end(int(path.name), 30) for path in tmp_path.iterdir()] == [True, True]
    assert results(lab.run(three_steps)) == [[2, 2, 2]] * 2


@pytest.mark.slow
def test_no_room_is_a_clear_error_and_earlier_results_stay_whole(tmp_path):
    """A limit on the size of files stands for a full disk, which only root could make."""
    (tmp_path / "job.py").write_text(
        "import faultlab, sys\nfor _ in range(int(sys.argv[1])): faultlab.point('p')"
    )
    (tmp_path / "s.yaml").write_text("matrix: {points: [1, 100000]}\nrun: job.py ${points}\nranks: 1")
    done = faultlab(
        *("run", "s.yaml", "--json"),
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
    )
    first, second = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, first["verdict"], second["verdict"]) == (4, "pass", "error")
    assert "disk is full" in second["reasons"][0]
    assert faultlab("report", first["dir"], cwd=tmp_path).returncode == 0


def test_the_control_channel_and_the_run_folder_are_closed_to_others(lab):
    def program():
        from faultlab.observe import tap

        return stat.S_IMODE(os.stat(tap.observer.plan.folder).st_mode)

    run = lab.run(program, ranks=1, name="../../escape")
    assert (results(run), stat.S_IMODE(run.dir.stat().st_mode)) == ([0o700], 0o700)
    assert run.dir.parent.parent == lab._out.resolve()


def descriptors():
    """Return what is open. What earlier tests left may be closed at any time, so a count will not do."""
    with os.scandir("/proc/self/fd") as entries:
        return Counter(os.readlink(entry.path) for entry in entries)


def test_runs_leave_no_descriptor_behind(lab):
    lab.run(three_steps)
    before = descriptors()
    lab.run(three_steps, repeat=3, store="external", faults=[{"do": "kill", "rank": 1}])
    assert not descriptors() - before
