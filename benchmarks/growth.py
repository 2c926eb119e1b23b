"""Whether an audit's disk space and time grow faster than the job: with its output, or with its data.

python -m benchmarks.growth [output] [memmap] [files]

Each case is the plain job and one thing more. Its audits take turns with those of the plain job.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.table import Row, finish

ROUNDS = 3
MOST_MB, MOST_RATIO = 100, 2
JOB = """
import mmap, os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
{extra}
state = torch.load("last.pt") if os.path.exists("last.pt") else dict(step=0, weights=torch.zeros(2))
while state["step"] < 4:
    dist.all_reduce(gradient := state["weights"].cos() + rank)
    state = dict(step=state["step"] + 1, weights=state["weights"] + gradient)
    if state["step"] % 2 == 0:
        if rank == 0:
            torch.save(state, "tmp.pt")
            os.replace("tmp.pt", "last.pt")
        dist.barrier()
dist.destroy_process_group()
"""


class Job(NamedTuple):
    what: str
    extra: str = ""  # a line of the program
    prepare: Callable[[Path], object] = lambda project: None


class Audited(NamedTuple):
    seconds: float
    runs: int
    kept_mb: float


def sparse_file(project: Path) -> None:
    with (project / "tokens.bin").open("wb") as file:
        file.truncate(2_000_000_000)


def many_files(project: Path) -> None:
    (project / "data").mkdir()
    for number in range(100_000):
        (project / "data" / f"{number}.txt").touch()


PLAIN = Job("the plain job")
JOBS = {
    "output": Job("20 MB of output", 'for _ in range(10): sys.stdout.write(("x" * 99 + "\\n") * 10_000)'),
    "memmap": Job(
        "a sparse 2 GB memmap, opened r+",
        'with open("tokens.bin", "r+b") as file: mmap.mmap(file.fileno(), 0)[rank] = 1',
        sparse_file,
    ),
    "files": Job(
        "one write among 100,000 files",
        'if rank == 0: print("index", file=open("data/index.cache", "w"), flush=True)',
        many_files,
    ),
}


def project_of(job: Job, folder: Path) -> Path:
    (project := folder / "project").mkdir(parents=True)
    (project / "train.py").write_text(JOB.format(extra=job.extra))
    job.prepare(project)
    return project


def disk_mb(folder: Path) -> float:
    """Count as `du` does: a file with several links once, and a sparse one without its holes."""
    blocks = {status.st_ino: status.st_blocks for status in map(Path.lstat, folder.rglob("*"))}
    return sum(blocks.values()) * 512 / 1e6


def audit(project: Path) -> Audited:
    with tempfile.TemporaryDirectory(dir=project.parent) as out:
        words = ["audit", "-j1", "--only", "resume,crash", "--seed", "1", "--json", "--out", out]
        words += ["--for", "1h"]  # or else a slow audit would make fewer runs
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "faultlab", *words, "--", "train.py"],
            cwd=project,
            capture_output=True,
            text=True,
            check=False,
        )
        seconds = time.perf_counter() - started
        assert done.returncode == 0, f"the audit exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return Audited(seconds, json.loads(done.stdout)["summary"]["runs"], disk_mb(Path(out)))


def row(job: Job, audits: list[Audited], plain_s: float) -> Row:
    seconds, kept_mb = median(one.seconds for one in audits), max(one.kept_mb for one in audits)
    measured = f"{kept_mb:.1f} MB kept, {seconds:.1f} s for {median(one.runs for one in audits):g} runs"
    if job is PLAIN:
        return Row(job.what, measured)
    return Row(
        job.what,
        f"{measured}: {seconds / plain_s:.2f} times the plain job's",
        f"under {MOST_MB} MB, and at most {MOST_RATIO} times",
        kept_mb < MOST_MB and seconds <= MOST_RATIO * plain_s,
    )


def main() -> None:
    jobs = [PLAIN, *(JOBS[name] for name in sys.argv[1:] or JOBS)]
    with tempfile.TemporaryDirectory() as folder:
        projects = {job: project_of(job, Path(folder, str(number))) for number, job in enumerate(jobs)}
        rounds = [{job: audit(project) for job, project in projects.items()} for _ in range(ROUNDS)]
    plain_s = median(one[PLAIN].seconds for one in rounds)
    finish([row(job, [one[job] for one in rounds], plain_s) for job in jobs])


if __name__ == "__main__":
    main()
