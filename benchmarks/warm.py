"""One more run of a real job, warm against cold, and the memory of a sweep.

python -m benchmarks.warm [script] [torchrun] [shell] [trainer] [memory]
"""

import contextlib
import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

import faultlab
from benchmarks.table import Row, finish
from faultlab.harness.processes import process_tree

HERE = Path(__file__).parent
TRAIN = HERE.parent / "scenarios/stacks/ddp/train.py"
KILL = {"faults": [{"do": "kill", "rank": 1, "at": "step", "nth": 4}], "time_limit": 300}
TORCHRUN = "torchrun --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:"
RESTARTS = KILL | {"env": {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}}
ROUNDS, WARM_RUNS = 3, 5  # in each round: one cold run, and so many warm ones
LEARNING_RUNS = 2
MOST_GB, MOST_GROWTH = 1.5, 1.1


def cpu_s() -> float:
    """Of this process and all below it, ended or not."""
    total = time.process_time()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def timed(out: str, start_method: str, keys: dict) -> tuple[float, float]:
    """The seconds on the clock, and of CPU time."""
    started, used = time.perf_counter(), cpu_s()
    faultlab.run(out=out, start_method=start_method, **keys)
    return time.perf_counter() - started, cpu_s() - used


def speed_row(what: str, least: int, out: str, keys: dict) -> Row:
    process_tree.close_idle()
    first_s = sum(timed(out, "warm", keys)[0] for _ in range(LEARNING_RUNS))
    cold, warm = [], []
    for _ in range(ROUNDS):
        cold.append(timed(out, "cold", keys))
        warm += [timed(out, "warm", keys) for _ in range(WARM_RUNS)]
    (cold_s, cold_cpu_s), (warm_s, warm_cpu_s) = (
        map(median, zip(*runs, strict=True)) for runs in (cold, warm)
    )
    measured = (
        f"{warm_s:.2f} s against {cold_s:.1f} s cold: {cold_s / warm_s:.1f} times faster, "
        f"with {cold_cpu_s / warm_cpu_s:.0f} times less CPU; "
        f"the first {LEARNING_RUNS} runs take {first_s:.1f} s"
    )
    return Row(what, measured, f"at least {least}", cold_s >= least * warm_s)


def script_row(out: str) -> Row:
    return speed_row("a DDP script with a kill", 10, out, KILL | {"run": [str(TRAIN)]})


def torchrun_row(out: str) -> Row:
    command = [[*(TORCHRUN + "${port}").split(), str(TRAIN)]]
    return speed_row("the same under torchrun, with a restart", 10, out, RESTARTS | {"command": command})


def shell_row(out: str) -> Row:
    (script := Path(out, "train.sh")).write_text(f'set -e\n{TORCHRUN}$1 "$2"\n')
    command = [["bash", str(script), "${port}", str(TRAIN)]]
    return speed_row("the same below `bash train.sh`", 4, out, RESTARTS | {"command": command})


def trainer_row(out: str) -> Row:
    what = "a tiny Hugging Face Trainer job with a kill"
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        return Row(what, "not measured: install transformers and accelerate", "at least 8", met=False)
    return speed_row(what, 8, out, KILL | {"run": [str(HERE / "trainer_job.py")]})


def memory_gb(root: psutil.Process) -> float:
    """Each page counts once, however many forks share it."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 1e9


def memory_row(out: str) -> Row:
    process_tree.close_idle()
    (folder := Path(out, "job")).mkdir()
    (folder / "train.py").write_text(TRAIN.read_text())
    program = [*TORCHRUN.split()[:3], "--standalone", "--local-addr=127.0.0.1", "train.py"]
    words = ["sweep", "--jobs", "2", "--do", "kill", "--full", "--out", out, "--", *program]
    samples = []
    with psutil.Popen(
        [sys.executable, "-m", "faultlab", *words], cwd=folder, stdout=subprocess.DEVNULL
    ) as sweep:
        while sweep.poll() is None:
            samples.append(memory_gb(sweep))
            time.sleep(0.5)
    assert sweep.returncode in (0, 1), f"the sweep exited with {sweep.returncode}"
    third = len(samples) // 3
    middle, last = max(samples[third : 2 * third]), max(samples[2 * third :])
    return Row(
        "memory of a sweep of that job under torchrun, with 2 jobs",
        f"{max(samples):.2f} GB at its peak; {middle:.2f} GB in its second third, {last:.2f} GB in its last",
        f"at most {MOST_GB} GB, and flat",
        max(samples) <= MOST_GB and last <= MOST_GROWTH * middle,
    )


ROWS = {
    "script": script_row,
    "torchrun": torchrun_row,
    "shell": shell_row,
    "trainer": trainer_row,
    "memory": memory_row,
}


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        rows = [ROWS[name](out) for name in sys.argv[1:] or ROWS]
    finish(rows)


if __name__ == "__main__":
    main()
