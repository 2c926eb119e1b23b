"""Simulated GPUs: what a run costs, against the same program written for the CPU.

python -m benchmarks.gpus [PAIRS]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

import faultlab
from benchmarks.table import Row, finish

JOB = Path(__file__).with_name("gpu_job.py")
PAIRS = 21
MOST = 1.1


def row(steps: int, width: int, pairs: int, folder: Path) -> Row:
    def seconds(device: str) -> float:
        keys = {"gpus": "simulated"} if device == "cuda" else {}
        return faultlab.run(run=[JOB, device, steps, width], out=folder, **keys).seconds

    def pair(number: int) -> tuple[float, float]:
        """Each goes first in turn."""
        times = {device: seconds(device) for device in (("cpu", "cuda"), ("cuda", "cpu"))[number % 2]}
        return times["cpu"], times["cuda"]

    for number in range(2):  # these start the warm parents, and teach them what to import
        pair(number)
    times = [pair(number) for number in range(pairs)]
    ratio = statistics.median(simulated_s / cpu_s for cpu_s, simulated_s in times)
    cpu_s, simulated_s = map(statistics.median, zip(*times, strict=True))
    measured = f"{simulated_s:.2f} s against {cpu_s:.2f} s on the CPU: {ratio:.2f} times in the median pair"
    return Row(f"DDP on 2 ranks, {steps} steps, width {width}", measured, f"at most {MOST}", ratio <= MOST)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else PAIRS
    with tempfile.TemporaryDirectory() as temporary:
        finish([row(steps, width, count, Path(temporary)) for steps, width in ((10, 256), (200, 256))])
