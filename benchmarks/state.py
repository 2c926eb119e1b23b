"""What the checks of the training state cost a job with 100 MB of weights.

python -m benchmarks.state
"""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.table import Row, finish
from faultlab import Scenario
from faultlab.runner.case import Case

PAIRS = 5
WIDTH = 2048  # six layers of it hold 100.7 MB
MOST_RATIO = 1.25
MOST_GROWTH_MB = 5.0
CHECKS = {"complete_on_success": True, "replicas_agree": True, "finite": True}

# Plain SGD and a small batch, so that the job does little work beside that of the checks.
JOB = """
import os
import torch
import torch.distributed as dist

def train():
    torch.manual_seed(0)
    width = int(os.environ["WIDTH"])
    layers = (torch.nn.Linear(width, width) for _ in range(6))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 21):
        optimizer.zero_grad()
        model(torch.randn(8, width)).square().mean().backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            torch.save(model.state_dict(), "model.pt")
"""


def case_of(folder: Path, width: int) -> Case:
    (folder / "job.py").write_text(JOB)
    scenario = Scenario(
        run=f"{folder}/job.py:train",
        env={"WIDTH": width},
        preload="torch._dynamo",
        comm_timeout=120,
        time_limit=300,
    )
    return Case(scenario, out=folder / "runs")


def seconds(case: Case, expect: dict[str, bool]) -> float:
    run = case.run(variant=case.scenario.replace(expect=expect))
    if run.verdict != "pass":
        raise SystemExit(f"the job should pass, but got {run.to_json()}")
    case.discard(run)
    return run.seconds


def print_peak(folder: Path, width: int) -> None:
    """Runs in a process of its own, which is the harness."""
    seconds(case_of(folder, width), CHECKS)
    print(int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        case = case_of(Path(folder), WIDTH)
        first_s = seconds(case, CHECKS)
        pairs = [(seconds(case, CHECKS), seconds(case, dict.fromkeys(CHECKS, False))) for _ in range(PAIRS)]
        command = [sys.executable, "-m", "benchmarks.state", folder]
        small, large = (float(subprocess.check_output([*command, str(width)])) for width in (64, WIDTH))
    on_s, off_s = map(statistics.median, zip(*pairs, strict=True))
    finish(
        [
            Row(
                f"2 ranks, 100 MB, 20 steps and 2 saves, checks on and off (median of {PAIRS})",
                f"{on_s:.2f} s against {off_s:.2f} s: {on_s / off_s - 1:+.0%}",
                f"at most {MOST_RATIO - 1:.0%} more",
                on_s <= MOST_RATIO * off_s,
            ),
            Row("the first run, with start-up and the two fault-free runs", f"{first_s:.1f} s"),
            Row(
                "the harness's peak memory with 100 MB of weights, and with 0.1 MB",
                f"{large:.1f} MB against {small:.1f} MB",
                f"at most {MOST_GROWTH_MB:.0f} MB more",
                large - small <= MOST_GROWTH_MB,
            ),
        ]
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print_peak(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        main()
