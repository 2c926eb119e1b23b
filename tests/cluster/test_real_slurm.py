"""Compares who gets which signal under faultlab's Slurm with who gets it under a real one.

The real daemons listen on all addresses, so they run in a network namespace that has only loopback. They also
get their own process ids, mounts, key and configuration, and end with the namespace.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import faultlab

pytestmark = pytest.mark.slow

KILL_WAIT_S = 4
# Each process notes the signals that it gets, and goes on. So whatever ends a rank is SIGKILL.
LISTENER = """
import os, signal, sys, time

def note(text):
    with open(os.environ["NOTES"], "a") as file:
        print(text, time.monotonic(), file=file)

def listen(name):
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: note(f"{name} {signal.Signals(number).name}"))

def rank(_=None):
    import torch.distributed as dist
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # mp.spawn has it sent, in a race with SIGKILL.
    listen("rank")
    ready, is_ready = os.pipe()
    if not os.fork():
        listen("worker")
        os.write(is_ready, b".")
        while True:
            time.sleep(1000)
    os.read(ready, 1)
    os.environ |= {"RANK": "0", "WORLD_SIZE": "1"}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    note("rank ready")
    dist.barrier()
    while True:
        time.sleep(0.25)
        note("rank alive")

if __name__ == "__main__" and "spawn" in sys.argv:
    import torch.multiprocessing
    torch.multiprocessing.spawn(rank)
elif __name__ == "__main__":
    rank()
"""
JOBS = {
    "plain": "srun python listener.py",
    "no srun": "python listener.py",
    "wrapper": "srun bash -c 'python listener.py; echo done'",
    "spawn": "srun python listener.py spawn",
    "torchrun": "srun torchrun --master-addr 127.0.0.1 --master-port $PORT listener.py",
}
CASES = [(job, "SIGTERM") for job in JOBS] + [(job, "SIGUSR1") for job in ("plain", "wrapper", "torchrun")]
# One task fails at once, and the other leaves a file if it is left alone for long enough.
FAILING_TASK = f"""#!/bin/bash
#SBATCH --ntasks=2
task='[ $SLURM_PROCID = 0 ] && exit 1; sleep {KILL_WAIT_S}; touch "$0"'
srun bash -c "$task" by-default
srun --kill-on-bad-exit=1 bash -c "$task" with-option
"""
CONFIGURATION = f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=HERE/munge
SlurmUser=root
StateSaveLocation=HERE/state
SlurmdSpoolDir=HERE/spool
SlurmctldPidFile=HERE/controller.pid
SlurmdPidFile=HERE/node.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
MailProg=/bin/true
KillWait={KILL_WAIT_S}
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs={len(CASES)}
PartitionName=all Nodes=localhost Default=YES DefMemPerCPU=0
"""
CLUSTER = """
set -e
ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # With only 127.0.0.1, getaddrinfo finds no address.
hostname localhost
mkdir -p state spool cgroup/freezer
mount -t cgroup -o none,name=faultlab$RANDOM none cgroup/freezer
printf 'CgroupPlugin=cgroup/v1\\nCgroupMountpoint=%s/cgroup\\n' "$PWD" > cgroup.conf
(umask 077; head -c 64 /dev/urandom > key)
munged --force --socket="$PWD/munge" --key-file="$PWD/key" --pid-file="$PWD/munge.pid" \\
    --seed-file="$PWD/seed" --log-file="$PWD/munge.log"
slurmctld -D 2> controller.log &
slurmd -D 2> node.log &
timeout 60 bash -c 'until [ "$(sinfo -h -o %T)" = idle ]; do sleep 0.2; done'
touch started
(cd failing-task; sbatch --wait --mem=0 --oversubscribe job.sh || true)
for case in case-*; do
    (
        cd "$case"
        job=$(NOTES=$PWD/notes PORT=295${case#case-}0 sbatch --parsable --mem=0 --oversubscribe job.sh)
        until grep -qs ready notes; do sleep 0.1; done
        if [ "$(cat signal)" = SIGTERM ]; then scancel "$job"; else
            scancel --signal=USR1 "$job"
            sleep 2  # This is the lead of the warning, which is what is under test.
            scancel "$job" || true
        fi
        while squeue -h -j "$job" | grep -q .; do sleep 0.1; done
    )
done
"""


def lay_out(folder, job):
    folder.mkdir()
    (folder / "listener.py").write_text(LISTENER)
    (folder / "job.sh").write_text(f"#!/bin/bash\n{JOBS[job]}\necho done\n")


def lay_out_failing_task(folder):
    folder.mkdir()
    (folder / "job.sh").write_text(FAILING_TASK)


def summary(notes):
    """Who got which signal, and whether the rank lived on for the time that Slurm allows, or died at once."""
    lines = [line.split() for line in notes.read_text().splitlines()]
    times = {(who, what): float(t) for who, what, t in reversed(lines)}
    last = max(float(t) for who, _, t in lines if who == "rank")
    lived_on = last - times.get(("rank", "SIGTERM"), times["rank", "ready"]) > KILL_WAIT_S / 2
    return sorted(f"{who} {what}" for who, what in times if what.startswith("SIG")), lived_on


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The folder in which the real Slurm has run each job."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
    if not all(shutil.which(name, path=path) for name in ("slurmd", "slurmctld", "munged", "unshare", "ip")):
        pytest.skip("Slurm and munge are not installed")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.replace("HERE", str(folder)))
    for number, (job, signal) in enumerate(CASES):
        lay_out(folder / f"case-{number}", job)
        (folder / f"case-{number}" / "signal").write_text(signal)
    lay_out_failing_task(folder / "failing-task")
    apart = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    env = os.environ | {"PATH": path, "SLURM_CONF": str(folder / "slurm.conf")}
    done = subprocess.run(
        [*apart, "bash", "-c", CLUSTER], cwd=folder, env=env, capture_output=True, timeout=600
    )
    if not (folder / "started").exists():
        pytest.skip(f"Slurm cannot start here: {done.stderr.decode()[-200:]}")
    assert done.returncode == 0, done.stderr.decode()
    return folder


def test_the_same_processes_get_each_signal_and_live_as_long(real, tmp_path):
    lay_out_failing_task(folder := tmp_path / "failing-task")
    faultlab.run(command="sbatch job.sh", cwd=str(folder), check=False, out=tmp_path / "runs")
    for each in (folder, real / "failing-task"):
        assert ((each / "by-default").exists(), (each / "with-option").exists()) == (True, False)

    expected = {case: summary(real / f"case-{number}" / "notes") for number, case in enumerate(CASES)}
    simulated = {}
    for number, (job, signal) in enumerate(CASES):
        lay_out(folder := tmp_path / str(number), job)
        grace_s = KILL_WAIT_S if signal == "SIGTERM" else 2
        faultlab.run(
            command="sbatch job.sh",
            cwd=str(folder),
            env={"NOTES": "notes", "PORT": "${port}"},
            faults=[{"do": "preempt", "rank": 0, "at": "barrier", "signal": signal, "grace": grace_s}],
            clock="virtual",
            time_limit=120,
            check=False,
            out=tmp_path / "runs",
        )
        simulated[job, signal] = summary(folder / "notes")
    assert simulated == expected
    assert expected["plain", "SIGTERM"] == (["rank SIGTERM"], True)
    assert expected["spawn", "SIGTERM"] == ([], False)
