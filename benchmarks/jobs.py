"""What observing a real job costs: the time of a `command` run, and the memory of its ranks.

python -m benchmarks.jobs
"""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import faultlab

PAIRS = 9  # one run differs from the next by more than the allowance
STEPS = 200
OPERATIONS = 100_000
LIMIT_S = 100
MOST_RATIO, ALLOWANCE_S = 1.10, 0.5
MOST_EXTRA_MB = 20.0

JOB = """
import sys
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the group, whose threads can then abort the exit
from os import environ

dist.init_process_group(
    "gloo", init_method=f"file://{environ['PWD']}/store", rank=int(environ["RANK"]), world_size=2
)
if sys.argv[1] == "train":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(int(sys.argv[2])):
        optimizer.zero_grad()
        model(torch.randn(64, 256)).square().mean().backward()
        optimizer.step()
    del model
else:
    issue, peer = (dist.irecv, 0) if dist.get_rank() else (dist.isend, 1)
    tensors = [torch.zeros(1) for _ in range(100)]
    for _ in range(int(sys.argv[2]) // len(tensors)):
        for work in [issue(tensor, peer) for tensor in tensors]:
            work.wait()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
sys.stdout.write(f"rank {dist.get_rank()} {peak}")
dist.barrier()
dist.destroy_process_group()
"""
# Both stores are files: with nothing observing it, a TCPStore would listen on every interface.
TORCHRUN = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint rendezvous --rdzv-conf store_type=file"
ENV = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run_plainly(command: list[str], folder: str) -> str:
    env = os.environ | ENV | {"PWD": folder}
    with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output = torchrun.communicate(timeout=LIMIT_S)[0]
        finally:
            torchrun.terminate()  # after SIGKILL, its workers would go on
    if torchrun.returncode:
        raise SystemExit(f"torchrun exited {torchrun.returncode}")
    return output


def measure(*arguments: object, observed: bool) -> tuple[float, list[float]]:
    """The seconds, with judging and storing the run, and each rank's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        torchrun = str(Path(sys.executable).with_name("torchrun"))
        command = [torchrun, *TORCHRUN.split(), "--local-addr=127.0.0.1", "job.py", *map(str, arguments)]
        started_s = time.perf_counter()
        if observed:
            run = faultlab.run(
                command=[command],
                env=ENV,
                cwd=folder,
                time_limit=LIMIT_S,
                expect={"ignore": "leak"},  # torchrun never removes its store's file
                out=Path(folder, "runs"),
            )
            output = "".join(rank.output for rank in run.ranks)
        else:
            output = run_plainly(command, folder)
        seconds = time.perf_counter() - started_s
    peaks = sorted(re.findall(r"rank (\d) VmHWM:\s+(\d+) kB", output))
    return seconds, [int(kilobytes) * 1024 / 1e6 for _, kilobytes in peaks]


def time_is_met() -> bool:
    pairs = [[measure("train", STEPS, observed=its)[0] for its in (False, True)] for _ in range(PAIRS)]
    plain_s, observed_s = map(statistics.median, zip(*pairs, strict=True))
    most_s = plain_s * MOST_RATIO + ALLOWANCE_S
    print(f"torchrun, 2 ranks, {STEPS} DDP steps (median of {PAIRS})")
    print(f"  plain {plain_s:.2f} s, under faultlab {observed_s:.2f} s (target: at most {most_s:.2f} s)")
    return observed_s <= most_s


def memory_is_met() -> bool:
    plain, observed = (measure("send", OPERATIONS, observed=its)[1] for its in (False, True))
    print(f"peak memory after {OPERATIONS:,} operations (target: at most {MOST_EXTRA_MB:g} MB more)")
    extras = [after - before for before, after in zip(plain, observed, strict=True)]
    for rank, extra in enumerate(extras):
        print(f"  rank {rank}: plain {plain[rank]:.1f} MB, under faultlab {extra:+.1f} MB")
    return max(extras) <= MOST_EXTRA_MB


def main() -> int:
    met = all([time_is_met(), memory_is_met()])
    print("met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
