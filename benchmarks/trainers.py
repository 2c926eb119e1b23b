"""What an audit of a real trainer costs, in cold runs of that trainer, and whether a job's length matters.

python -m benchmarks.trainers [--environments FOLDER] [--keep FOLDER] [TRAINER...] [length]
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import public_trainers
from benchmarks.audit import describe
from benchmarks.public_trainers import ROOT, TRAINERS, Trainer
from benchmarks.table import Row, finish
from faultlab.history import reader
from faultlab.history.folders import RESULT_FILE
from faultlab.report.html.page import link_from

CORES = 2
COLD_RUNS = 2  # before the audit, and again after it
MOST_FOR_AN_AUDIT, MOST_FOR_A_RESUME = 10, 3  # in cold runs
SHORT_STEPS, LONG_STEPS, TURNS, MOST_FOR_LONG = 200, 600_000, 3, 1.5
# These checks make the ranks record their training, which would slow a cold run and flatter the ratios.
NO_TRAINING_CHECKS = {"complete_on_success": False, "replicas_agree": False, "finite": False}


class Job(NamedTuple):
    name: str
    command: str
    programs: Path  # This folder holds its Python, its launcher and faultlab.
    scratch: Path  # This folder holds the job's own, its caches and its runs.
    needs_gpus: bool = False

    @property
    def folder(self) -> Path:
        return self.scratch / "job"

    @property
    def env(self) -> dict[str, str]:
        path = f"{self.programs}{os.pathsep}{os.environ['PATH']}"
        offline = {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
        env = os.environ | offline | {"PATH": path, "HF_HOME": str(self.scratch / "huggingface")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling would slow a cold run, and flatter the ratios.
        return env

    def faultlab(self, *arguments: str | Path) -> list[dict]:
        """Run a command of faultlab's in a new process, and return the objects that it prints."""
        command = [self.programs / "faultlab", *arguments]
        done = subprocess.run(command, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, check=False)
        if not done.stdout:
            sys.exit(f"{self.name}: faultlab {arguments[0]} printed nothing, and exited {done.returncode}")
        return list(map(json.loads, done.stdout.splitlines()))


class Audited(NamedTuple):
    seconds: float
    first_resume_s: float | None
    case: dict  # This is the job's entry in the JSON summary.
    findings: list[dict]

    @property
    def unanswered(self) -> list[str]:
        """The questions that apply to the job, and were not answered in full.

        Every question applies to these jobs, as each trains on two ranks and saves.
        """
        return list(self.case["not_tested"])


def cold_run_s(job: Job) -> float:
    """Time the command from its start to its end. faultlab's own start, copying and judging do not count."""
    scenario = job.scratch / "cold.yaml"
    keys = {"command": job.command, "cwd": str(job.folder), "start_method": "cold", "time_limit": "10min"}
    keys |= {"sandbox": True, "expect": NO_TRAINING_CHECKS}
    scenario.write_text(json.dumps(keys | ({"gpus": "simulated"} if job.needs_gpus else {})))
    [result] = job.faultlab("run", scenario, "--json", "--out", job.scratch / "cold")
    if result["verdict"] != "pass":
        sys.exit(f"{job.name} does not pass with no fault:\n{json.dumps(result, indent=2)}")
    return reader.read(Path(result["dir"])).launches[0].end


def audit(job: Job) -> Audited:
    """Audit the job as its owner would, with its own command and no option that helps."""
    shutil.rmtree(job.folder / ".faultlab", ignore_errors=True)
    started = time.time()  # File times are on this clock.
    *findings, summary = job.faultlab("audit", "--json", "--", *shlex.split(job.command))
    seconds, [case] = time.time() - started, summary["cases"]
    judged = min(resumes_judged(job.folder / case["dir"], job.folder / case["page"]), default=None)
    print(f"{job.name}: {seconds:.0f} s, {case['questions']}")
    print(*map(describe, findings), sep="", end="")
    for question, reasons in case["not_tested"].items():
        print(f"    not tested under {question}: {'; '.join(reasons)[:300]}", flush=True)
    return Audited(seconds, judged and judged - started, case, findings)


def resumes_judged(folder: Path, page: Path) -> Iterator[float]:
    """Yield the time at which each kill and relaunch got its verdict, which is when its result was written.

    A run counts only if the audit's page links to it, so a trial that merely prepares the audit does not.
    """
    links = page.read_text()
    for file in folder.rglob(RESULT_FILE):
        is_linked = f'href="{link_from(page.parent, file.parent)}/' in links
        if is_linked and is_judged_resume(json.loads(file.read_text())):
            yield file.stat().st_mtime


def is_judged_resume(result: dict) -> bool:
    """Return whether a run killed the job, and the check on resuming then passed or failed."""
    was_killed = any(fault["do"] == "kill" and fault["fired"] for fault in result["faults"])
    has_failed = any(finding["check"] == "resume" for finding in result["findings"])
    return was_killed and result["verdict"] in ("pass", "fail") and (has_failed or "recovery" in result)


def cost_row(what: str, seconds: float | None, cold_s: float, most: int) -> Row:
    measured = "never" if seconds is None else f"{seconds:.1f} s: {seconds / cold_s:.1f} cold runs"
    return Row(what, measured, f"at most {most}", (seconds or math.inf) <= most * cold_s)


def answers_row(name: str, audits: list[Audited]) -> Row:
    unanswered = ", ".join(dict.fromkeys(question for one in audits for question in one.unanswered))
    return Row(f"{name}: questions left unanswered", unanswered or "none", "none", not unanswered)


def findings_row(name: str, audits: list[Audited]) -> Row:
    codes = (f"{finding['severity']}[{finding['code']}]" for one in audits for finding in one.findings)
    return Row(f"{name}: findings", ", ".join(dict.fromkeys(codes)) or "none")


def trainer_rows(name: str, colds: list[float], audited: Audited) -> list[Row]:
    cold_s, runs = median(colds), audited.case["runs"]
    return [
        Row(f"{name}: a cold run", f"{cold_s:.1f} s, from {min(colds):.1f} to {max(colds):.1f}"),
        cost_row(f"{name}: a whole audit, of {runs} runs", audited.seconds, cold_s, MOST_FOR_AN_AUDIT),
        cost_row(f"{name}: the first answer on resuming", audited.first_resume_s, cold_s, MOST_FOR_A_RESUME),
        answers_row(name, [audited]),
        findings_row(name, [audited]),
    ]


def length_rows(short: list[Audited], long: list[Audited]) -> list[Row]:
    short_s, long_s = (median(one.seconds for one in audits) for audits in (short, long))
    short_runs, long_runs = (median(one.case["runs"] for one in audits) for audits in (short, long))
    return [
        Row(
            f"an audit of {LONG_STEPS:,} steps, against one of {SHORT_STEPS}",
            f"{long_s:.1f} s for {long_runs:g} runs, against {short_s:.1f} s for {short_runs:g}: "
            f"{long_s / short_s:.2f} times",
            f"at most {MOST_FOR_LONG}",
            long_s <= MOST_FOR_LONG * short_s,
        ),
        answers_row("both lengths", short + long),
        findings_row("both lengths", short + long),
    ]


def public_job(trainer: Trainer, environments: Path, scratch: Path) -> Job:
    programs = public_trainers.install(trainer, environments)
    job = Job(trainer.name, trainer.command, programs, scratch / trainer.name, trainer.needs_gpus)
    job.folder.mkdir(parents=True)
    public_trainers.write_inputs(trainer, programs, job.folder, job.env)
    return job


def small_job(steps: int, scratch: Path) -> Job:
    command = f"torchrun --nproc-per-node 2 train.py --steps {steps}"
    job = Job(f"{steps:,} steps", command, Path(sys.executable).parent, scratch / f"{steps}-steps")
    job.folder.mkdir(parents=True)
    shutil.copy(ROOT / "benchmarks/long_job.py", job.folder / "train.py")
    return job


def measure_trainer(job: Job) -> list[Row]:
    cold_run_s(job)  # This fills the page cache and the trainer's own caches, and is not counted.
    before = [cold_run_s(job) for _ in range(COLD_RUNS)]
    audited = audit(job)
    return trainer_rows(job.name, before + [cold_run_s(job) for _ in range(COLD_RUNS)], audited)


def measure_length(scratch: Path) -> list[Row]:
    short, long = small_job(SHORT_STEPS, scratch), small_job(LONG_STEPS, scratch)
    cold_run_s(short)  # This fills the page cache.
    audits = [audit(job) for _ in range(TURNS) for job in (short, long)]
    return length_rows(audits[::2], audits[1::2])


def main() -> None:
    known = [*(trainer.name for trainer in TRAINERS), "length"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument(
        "--environments", type=Path, default=ROOT / ".venv-trainers", help="where to install the trainers"
    )
    parser.add_argument("--keep", type=Path, help="keep the jobs and their audits in a new folder there")
    args = parser.parse_args()
    asked = args.names or known
    if unknown := set(asked) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    scratch, rows = Path(tempfile.mkdtemp(prefix="trainers-", dir=args.keep)).resolve(), []
    try:
        for trainer in TRAINERS:
            if trainer.name in asked:
                rows += measure_trainer(public_job(trainer, args.environments.resolve(), scratch))
        if "length" in asked:
            rows += measure_length(scratch)
    finally:
        if not args.keep:
            shutil.rmtree(scratch)
    finish(rows)


if __name__ == "__main__":
    main()
