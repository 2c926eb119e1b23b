"""The command, for a user with no privileges, on kernels that offer less and less."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.sandbox import accidents
from tests.sandbox.surroundings import LANDLOCK, NAMESPACES, SECCOMP, machine_without
from tests.support import faultlab

pytestmark = pytest.mark.slow

JOB = """
import os, tempfile, time, torch, torch.distributed as dist
import accidents
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    assert accidents.those_that_work({scratch!r}) == [] or not {is_sandboxed}
    os.replace(tempfile.mkstemp()[1], "out/last.pt")
    os.system("echo new > large.pt; rm output/last.pt")
    time.sleep(100)
dist.barrier()
dist.destroy_process_group()
"""
TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "job.py")


def run(user, machine, *flags, scratch=None, program=TORCHRUN):
    shutil.copy(accidents.__file__, user.project)
    (user.project / "job.py").write_text(
        JOB.format(scratch=str(scratch or user.scratch), is_sandboxed=not scratch)
    )
    (user.project / "output").symlink_to(user.scratch)
    (temporary := user.top.with_name("tmp")).mkdir()
    before = user.state()
    flags = ("--out", user.out, "--clock", "virtual", "--time-limit", "10min", *flags)
    env = os.environ | {"TMPDIR": str(temporary)}
    done = faultlab("run", *flags, "--", *program, cwd=user.project, env=env, preexec_fn=machine)
    assert (user.state(), os.listdir(temporary)) == (before, [])
    return done


@pytest.mark.parametrize("start_method", ["warm", "cold"])
@pytest.mark.parametrize("lacking", [NAMESPACES, LANDLOCK], ids=["landlock", "mounts"])
def test_either_way_to_confine_a_run_is_enough(user, lacking, start_method):
    if lacking == LANDLOCK and subprocess.run(["unshare", "-Um", "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    # The kernel lets only a root with capabilities map itself into a namespace.
    machine = machine_without(*lacking, privileges=lacking == LANDLOCK)
    done = run(user, machine, "--json", "--start-method", start_method)
    result = json.loads(done.stdout)
    assert (result["verdict"], result["clock"]["skipped"] > 90) == ("pass", True), result
    assert f"--allow-write '{user.scratch}'" in done.stderr


@pytest.mark.parametrize("lacking", [LANDLOCK + NAMESPACES, SECCOMP], ids=["no confinement", "no seccomp"])
def test_with_no_sandbox_to_be_had_nothing_runs(user, lacking):
    done = run(user, machine_without(*lacking))
    assert (done.returncode, "--no-sandbox" in done.stdout) == (4, True)


@pytest.mark.parametrize("lacking", [LANDLOCK + NAMESPACES, SECCOMP], ids=["no confinement", "no seccomp"])
def test_with_the_sandbox_off_the_copy_is_still_private(user, lacking, tmp_path):
    done = run(
        user, machine_without(*lacking), "--no-sandbox", "-n2", scratch=tmp_path / "none", program=["job.py"]
    )
    assert done.returncode == 0, done.stdout


def test_a_killed_faultlab_leaves_no_copy_of_the_users_files(user, tmp_path):
    os.mkfifo(started := tmp_path / "started")
    (user.project / "run.sh").write_text(f"echo $PPID > {started}; sleep 1000")
    words = ["run", "--out", user.out, "--allow-write", started, "--", "bash", "run.sh"]
    with subprocess.Popen(
        [sys.executable, "-m", "faultlab", *map(str, words)], stderr=subprocess.PIPE
    ) as harness:
        assert started.read_text()
        assert list(user.out.rglob(".env"))
        harness.send_signal(signal.SIGKILL)
        harness.stderr.read()  # The keeper holds this pipe until it has cleaned up.
    assert list(user.out.rglob(".env")) == []
