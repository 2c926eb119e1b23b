"""What the sandbox and its private copy add to a warm run.

python -m benchmarks.sandbox [script] [torchrun]
"""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.table import Row, finish
from benchmarks.warm import KILL, LEARNING_RUNS, TRAIN
from faultlab.harness.processes import process_tree
from faultlab.runner.case import Case, drop_workdir
from faultlab.scenario import build

PAIRS = 41  # one run differs from the next by more than the target
MOST_RATIO = 1.05
TORCHRUN = "torchrun --nproc-per-node 2 --standalone --local-addr=127.0.0.1 train.py"
JOBS = {
    "script": ("a DDP script with a kill", {"run": "train.py"}),
    "torchrun": ("the same under torchrun, on the virtual clock", {"command": TORCHRUN, "clock": "virtual"}),
}


def case_of(folder: Path, keys: dict, *, sandbox: bool) -> Case:
    """Each side has a project of its own, as the runs without the sandbox write into theirs."""
    (project := folder / f"project-{sandbox}").mkdir()
    shutil.copy(TRAIN, project)
    keys = KILL | keys | {"cwd": ".", "start_method": "warm", "sandbox": sandbox}
    return Case(build(keys, here=project)[0], out=folder / "runs")


def seconds(case: Case) -> float:
    """Time one run from an untouched project, with making its copy, judging it and storing it."""
    run = case.run()
    assert run.verdict == "pass", (run.findings, run.reasons)
    drop_workdir(run)
    for path in Path(case.scenario.cwd).iterdir():  # a checkpoint would let the next run resume
        if path.name != TRAIN.name:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return run.seconds


def row(what: str, keys: dict) -> Row:
    process_tree.close_idle()
    with tempfile.TemporaryDirectory() as folder:
        cases = {sandbox: case_of(Path(folder), keys, sandbox=sandbox) for sandbox in (False, True)}
        times = {sandbox: [] for sandbox in cases}
        for pair in range(LEARNING_RUNS + PAIRS):
            for sandbox in (pair % 2 == 0, pair % 2 == 1):
                times[sandbox].append(seconds(cases[sandbox]))
    plain_s, confined_s = (median(times[sandbox][LEARNING_RUNS:]) for sandbox in (False, True))
    measured = (
        f"{confined_s * 1000:.0f} ms in the sandbox against {plain_s * 1000:.0f} ms without: "
        f"{confined_s / plain_s - 1:+.1%} (medians of {PAIRS})"
    )
    return Row(what, measured, f"at most {MOST_RATIO - 1:+.0%}", confined_s <= MOST_RATIO * plain_s)


if __name__ == "__main__":
    finish([row(*JOBS[name]) for name in sys.argv[1:] or JOBS])
