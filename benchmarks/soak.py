"""`make soak`: mixed faults, four at a time beside a CPU hog. Is any verdict wrong? Does anything grow?"""

import argparse
import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.table import Row, finish
from faultlab.harness.processes import process_tree
from faultlab.runner.case import Case
from faultlab.runner.result import Run
from faultlab.scenario import build
from faultlab.search.engine import as_finished

HERE = Path(__file__).parent
JOBS = 4
JOB = str(HERE.parent / "tests/audit/job.py")
WARM_TORCHRUN = {"run": None, "command": [["torchrun", "--nproc-per-node", "2", JOB]], "start_method": "warm"}
TORN = {"do": "kill", "rank": 0, "at": "write:out/*", "bytes": 100}
FULL_DISK = {"do": "io_error", "rank": 0, "at": "write:out/*", "nth": 2}
AUDITS = [([], 0), (["overwrites"], 1)]  # the job's arguments, and the audit's exit code
_OWN_FILES = ("job.py", "tmp", ".faultlab")
KILLED_AFTER = (1, 6, 12)  # runs of an audit


def at(do: str, rank: int = 1, **keys: object) -> dict[str, object]:
    return {"do": do, "rank": rank, "at": "all_reduce", "nth": 2, **keys}


# What each must give: "pass", "invalid", or the check of its first finding.
MIX: list[tuple[str, dict[str, object]]] = [
    ("pass", {}),
    ("pass", {"store": "file", "expect": {"store_removed": True, "cleanup": "always"}}),
    ("pass", {"faults": [at("kill")], "expect": {"unblocked_within": "1s"}}),
    ("pass", {"faults": [at("kill", 0, when="during")], "ranks": 4, "store": "external"}),
    ("pass", {"faults": [at("kill")], "run": "workload.py"}),
    (
        "pass",
        {"faults": [at("signal")], "expect": {"ranks": {"victims": {"exit": "SIGTERM", "within": "1s"}}}},
    ),
    ("pass", {"faults": [at("raise")], "ranks": 3}),
    ("pass", {"faults": [at("exit", 0, code=3)], "store": "file", "expect": {"store_removed": True}}),
    ("pass", {"faults": [at("delay", duration="20ms"), at("freeze", 0, duration="20ms")]}),
    ("pass", {"faults": [at("timeout")], "expect": {"ranks": {1: {"match": "Timed out"}}}}),
    ("pass", {"faults": [at("hang"), at("abort", 0, when="blocked", via="faultlab")]}),
    ("pass", {"faults": [at("partition", duration="50ms")]}),
    ("pass", {"faults": [at("reset")]}),
    ("invalid", {"faults": [at("kill", nth=99)]}),
    ("hang", {"faults": [at("hang", gil=True)], "comm_timeout": "30 min"}),
    ("leak", {"faults": [at("exit", cleanup=False)], "store": "file", "expect": {"store_removed": True}}),
    ("outcome", {"faults": [at("kill")], "expect": {"ranks": {"survivors": {"exit": 0}}}}),
    ("pass", {"faults": [at("hang")], "clock": "virtual", "time_limit": "1h"}),
    ("pass", WARM_TORCHRUN | {"faults": [at("kill")]}),
    ("pass", {"run": JOB, "faults": [TORN], "expect": {"resumes": True}}),
    ("resume", {"run": [JOB, "overwrites"], "faults": [TORN], "expect": {"resumes": True}}),
    (
        "completion",
        {"run": [JOB, "hides-save-error"], "faults": [FULL_DISK], "expect": {"complete_on_success": True}},
    ),
]


def holdings(temporary: Path) -> dict[str, float]:
    """Taken while no run is going on."""
    everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "keepers": len(psutil.Process().children()) - 1,  # The other child is the CPU hog.
        "processes": len(everyone),
        "descriptors": sum(process.num_fds() for process in everyone),
        "temporary files": sum(1 for _ in temporary.rglob("*")),
        "MB in the harness": round(everyone[0].memory_info().rss / 2**20),
        "MB in its helpers": round(sum(process.memory_info().rss for process in everyone[1:]) / 2**20),
    }


def one(expected: str, case: Case) -> tuple[str, Case, Run]:
    return expected, case, case.run()


def soak(cases: list[tuple[str, Case]], runs: int, counts: Counter[str]) -> None:
    tasks = (functools.partial(one, *pair) for pair in itertools.islice(itertools.cycle(cases), runs))
    for expected, case, run in as_finished(tasks, JOBS):
        got = run.findings[0].check if run.findings else run.verdict
        starved = run.verdict == "invalid" and any("starved" in reason for reason in run.reasons)
        kind = (
            "right" if got == expected else "starved" if starved else "error" if got == "error" else "wrong"
        )
        counts[kind] += 1
        if kind in ("right", "starved"):
            case.discard(run)
        else:
            print(f"expected {expected}, got {got}: {run.dir}", *run.reasons, file=sys.stderr)


def start_audit(folder: Path, arguments: list[str]) -> subprocess.Popen[bytes]:
    """All that it starts can be told by its TMPDIR."""
    (folder / "tmp").mkdir(parents=True)
    shutil.copy(JOB, folder)
    command = [sys.executable, "-m", "faultlab", "audit", "--", "torchrun", "--nproc-per-node", "2", "job.py"]
    env, quiet = os.environ | {"TMPDIR": str(folder / "tmp")}, subprocess.DEVNULL
    return subprocess.Popen([*command, *arguments], cwd=folder, env=env, stdout=quiet, stderr=quiet)


def left_behind(folder: Path) -> list[str]:
    """Processes and files of faultlab's, once those of the audit in `folder` have had time to end."""

    def is_its(process: psutil.Process) -> bool:
        return (process.info["environ"] or {}).get("TMPDIR") == str(folder / "tmp")

    alive = psutil.wait_procs(list(filter(is_its, psutil.process_iter(["environ"]))), timeout=30)[1]
    files = [*folder.glob("tmp/faultlab*"), *(set(folder.iterdir()) - {folder / name for name in _OWN_FILES})]
    return [*map(str, alive), *map(str, files)]


def audit_rows(temporary: Path) -> list[Row]:
    wrong, left = 0, []
    for number, (arguments, code) in enumerate(AUDITS):
        wrong += start_audit(folder := temporary / f"whole-{number}", arguments).wait() != code
        left += left_behind(folder)
    for runs in KILLED_AFTER:
        with start_audit(folder := temporary / f"killed-{runs}", []) as audit:
            while audit.poll() is None and len(list(folder.glob(".faultlab/*/*/*/*/history.jsonl"))) <= runs:
                time.sleep(0.05)
            wrong += audit.poll() is not None
            audit.kill()
        left += left_behind(folder)
    return [
        Row(f"wrong results of {len(AUDITS)} whole audits", str(wrong), "0", not wrong),
        Row(
            f"left by those, and by {len(KILLED_AFTER)} that were killed",
            ", ".join(left) or "nothing",
            "nothing",
            not left,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs, counts, out = parser.parse_args().runs, Counter[str](), Path(".faultlab/soak")
    usual = {"run": "workload.py:reduce_five_times"}
    given = ((wanted, {key: one for key, one in (usual | keys).items() if one}) for wanted, keys in MIX)
    cases = [(wanted, Case(build(keys, here=HERE)[0], out=out)) for wanted, keys in given]
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with tempfile.TemporaryDirectory() as temporary, subprocess.Popen([sys.executable, "-c", spin]) as hog:
        tempfile.tempdir, started = temporary, time.monotonic()
        try:
            soak(cases, runs // 10, counts)
            early = holdings(Path(temporary))
            soak(cases, runs - runs // 10, counts)
            late = holdings(Path(temporary))
            audits = audit_rows(Path(temporary))
        finally:
            hog.kill()
            process_tree.close_idle()
    rows = [
        Row("runs", f"{counts.total()} in {time.monotonic() - started:.0f} s"),
        Row("wrong verdicts", str(counts["wrong"]), "0", not counts["wrong"]),
        Row("errors, port clashes among them", str(counts["error"]), "0", not counts["error"]),
        Row("too starved to judge", str(counts["starved"])),
    ]
    for name, before in early.items():
        is_flat = late[name] <= before * (1.1 if name.startswith("MB") else 1)
        rows.append(Row(f"{name}, after a tenth and at the end", f"{before}, {late[name]}", "flat", is_flat))
    finish(rows + audits)


if __name__ == "__main__":
    main()
