"""The guard against a job that fills the memory. The machine's figures are made up, so nothing is filled."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from faultlab.system import linux, memory
from faultlab.system.memory import Limits, Room
from tests.support import fault, launch_of, three_steps

MB, GB = 1 << 20, 1 << 30


def machine(tmp_path, cgroup, mount, files):
    (proc := tmp_path / "proc" / "self").mkdir(parents=True)
    (proc.parent / "meminfo").write_text(f"MemTotal: {64 << 20} kB\nMemAvailable: {40 << 20} kB\n")
    (proc / "cgroup").write_text(cgroup)
    (proc / "mountinfo").write_text(f"1 2 0:3 {mount.format(tmp_path / 'cg')}\n")
    for name, text in files.items():
        (path := tmp_path / "cg" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return Limits(str(proc.parent)).tightest()


def test_the_limit_of_a_group_above_counts_and_its_page_cache_does_not(tmp_path):
    files = {
        "pod/memory.max": 8 * GB,
        "pod/memory.high": "max",
        "pod/memory.current": 8 * GB,
        "pod/memory.stat": f"file {7 * GB}\nshmem {GB}\ninactive_file {4 * GB}\nactive_file {2 * GB}",
        "pod/job/memory.max": "max",
    }
    assert machine(tmp_path, "0::/pod/job\n", "/ {} rw - cgroup2 cgroup2 rw", files) == (8 * GB, 6 * GB)


@pytest.mark.parametrize(("limit", "room"), [(4 * GB, (4 * GB, 2 * GB)), (2**63 - 4096, (64 * GB, 40 * GB))])
def test_a_container_that_has_only_its_own_v1_group_mounted(tmp_path, limit, room):
    files = {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": 3 * GB,
        "memory.stat": f"inactive_file 5\ntotal_inactive_file {GB}\ntotal_active_file 0",
    }
    mount = "/docker/a1 {} rw master:7 - cgroup cgroup rw,memory"
    assert machine(tmp_path, "5:cpu,cpuacct:/\n4:memory:/docker/a1\n0::/\n", mount, files) == room


def test_a_system_that_reports_nothing_has_no_limit(tmp_path):
    assert Limits(str(tmp_path)).tightest() is None


def test_a_job_that_fills_the_memory_is_ended(lab, monkeypatch):
    def held():
        return memory.held_at_least(linux.descendants(os.getpid()))

    def grows():
        kept = [torch.ones(4 * MB) for _ in range(15)]
        signal.pause()
        return kept

    lab.run(three_steps)  # The warm parent's memory is not the job's.
    before = held()
    monkeypatch.setattr(Limits, "tightest", lambda _: Room(GB, 400 * MB - (held() - before)))
    run = lab.run(grows, check=False)
    assert launch_of(run).out_of_memory["used"] > 128 * MB
    assert [rank.signal for rank in run.ranks] == ["SIGKILL"] * 2
    assert (run.verdict, [reason.code for reason in run.untested]) == ("invalid", ["out-of-memory"])


def test_a_small_job_goes_on_while_others_fill_the_machine_but_is_the_kernels_first_choice(lab, monkeypatch):
    def program():
        while Path("/proc/self/oom_score_adj").read_text() != "1000\n":
            dist.get_rank()
        return three_steps()

    monkeypatch.setattr(Limits, "tightest", lambda _: Room(16 * GB, 10 * MB))
    own = Path("/proc/self/oom_score_adj").read_text()
    assert launch_of(lab.run(program)).out_of_memory is None
    assert Path("/proc/self/oom_score_adj").read_text() == own


def test_a_kill_by_the_kernel_is_noticed_and_an_injected_one_is_not(lab, monkeypatch):
    def is_killed():
        linux.libc.kill(os.getpid(), signal.SIGKILL)  # Like the kernel's, this signal has no known sender.

    assert not launch_of(lab.run(is_killed, check=False)).out_of_memory
    counts = iter(range(1000))
    monkeypatch.setattr(Limits, "oom_kills", lambda _: next(counts))
    assert launch_of(lab.run(is_killed, check=False)).out_of_memory
    assert not launch_of(lab.run(three_steps, faults=[fault("kill")], check=False)).out_of_memory
