"""What an audit finds in a trainer with one planted bug at a time, and what it costs.

python -m benchmarks.audit [sound] [BUG...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import faultlab
from benchmarks.table import Row, finish

TRAINER = Path(__file__).parent / "planted" / "trainer.py"
BIN = Path(sys.executable).parent
JOB = [str(BIN / "torchrun"), "--nproc-per-node", "2", "train.py"]
BUGS = {  # each with the question that should show it
    "bypasses_ddp": "clean",
    "rate_from_local_loss": "clean",
    "swallows_errors": "crash",
    "handler_has_a_typo": "crash",
    "leaves_its_monitor": "crash",
    "waits_for_a_replacement": "crash",
    "optimizer_not_loaded": "resume",
    "optimizer_on_rank_0_only": "resume",
    "scheduler_not_loaded": "resume",
    "rng_not_loaded": "resume",
    "rng_of_rank_0": "resume",
    "epoch_starts_over": "resume",
    "epoch_forgotten": "resume",
    "step_off_by_one": "resume",
    "saves_in_place": "resume",
    "prunes_before_saving": "resume",
    "stale_staging_folder": "resume",
    "group_without_timeout": "stall",
    "stops_without_agreement": "preempt",
    "exits_0_on_sigterm": "preempt",
    "saves_inside_handler": "preempt",
    "slow_upload_first": "preempt",
    "save_error_only_logged": "disk",
    "renames_before_peers_finish": "race",
    "skips_nan_alone": "nan",
}
SOUND_AUDITS, COLD_RUNS = 5, 3
MOST_FOR_AN_AUDIT, MOST_FOR_A_BUG = 15, 5  # in cold runs


class Audited(NamedTuple):
    seconds: float
    first_failure_s: float | None
    summary: dict
    failures: list[dict]
    replays_fail: bool


def audit(*arguments: str) -> Audited:
    """As a user would, from a new process. A failure is found when its reproducer is first written."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(TRAINER, f"{folder}/train.py")
        command = [BIN / "faultlab", "audit", "--json", "--", *JOB, *arguments]
        started, found = time.monotonic(), None
        with (
            tempfile.TemporaryFile() as output,
            subprocess.Popen(command, cwd=folder, stdout=output) as process,
        ):
            while process.poll() is None:
                time.sleep(0.1)
                if found is None and any(Path(folder).glob(".faultlab/audit-*/*/failure-1.yaml")):
                    found = time.monotonic() - started
            seconds = time.monotonic() - started
            output.seek(0)
            *bugs, summary = map(json.loads, output)
        failures = [bug for bug in bugs if bug["severity"] == "failure"]
        replays = [
            subprocess.run([BIN / "faultlab", "run", bug["reproducer"]], cwd=folder, capture_output=True)
            for bug in failures
        ]
    return Audited(seconds, found, summary, failures, all(done.returncode == 1 for done in replays))


def cold_run_s() -> float:
    """Under faultlab, which keeps torchrun's store on loopback. Its own start is not counted."""
    with tempfile.TemporaryDirectory() as folder:
        return faultlab.run(command=[[*JOB[:-1], str(TRAINER)]], start_method="cold", out=folder).seconds


def sound_rows(cold_s: float) -> list[Row]:
    audits = [audit() for _ in range(SOUND_AUDITS)]
    seconds, runs = (
        median(one.seconds for one in audits),
        median(one.summary["summary"]["runs"] for one in audits),
    )
    answers = [status for one in audits for status in one.summary["questions"].values()]
    alarms = sum(status != "pass" for status in answers)
    cost = f"{seconds:.1f} s for {runs:g} runs, against {cold_s:.1f} s cold: {seconds / cold_s:.1f} cold runs"
    return [
        Row(
            "a whole audit of the sound trainer",
            cost,
            f"at most {MOST_FOR_AN_AUDIT}",
            seconds <= MOST_FOR_AN_AUDIT * cold_s,
        ),
        Row(
            f"answers other than `pass` in {SOUND_AUDITS} such audits",
            f"{alarms} of {len(answers)}",
            "0",
            not alarms,
        ),
    ]


def bug_rows(names: list[str], cold_s: float) -> list[Row]:
    audits = {}
    for name in names:
        one = audits[name] = audit("--bug", name)
        shown = ", ".join(bug["question"] for bug in one.failures) or "MISSED"
        print(
            f"{name:30}{BUGS[name]:9}{shown:24}{one.first_failure_s or 0:5.1f} s of {one.seconds:.0f} s",
            flush=True,
        )
    found = {name: one for name, one in audits.items() if one.summary["questions"][BUGS[name]] == "fail"}
    single = sum(len(one.failures) == 1 for one in found.values())
    replayed = sum(one.replays_fail for one in found.values())
    times = [one.first_failure_s / cold_s for one in found.values() if one.first_failure_s] or [0]
    soon = f"median {median(times):.1f} cold runs, at most {max(times):.1f}"
    return [
        Row(
            "planted bugs found under their question",
            f"{len(found)} of {len(names)}",
            "all",
            len(found) == len(names),
        ),
        Row("of those, reported as exactly one failure", f"{single} of {len(found)}"),
        Row(
            "of those, whose reproducers all fail",
            f"{replayed} of {len(found)}",
            "all",
            replayed == len(found),
        ),
        Row("time to the first failure", soon, f"at most {MOST_FOR_A_BUG}", max(times) <= MOST_FOR_A_BUG),
    ]


def main() -> None:
    asked = sys.argv[1:] or ["sound", *BUGS]
    cold_s = median(cold_run_s() for _ in range(COLD_RUNS))
    names = [name for name in asked if name != "sound"]
    finish((sound_rows(cold_s) if "sound" in asked else []) + (bug_rows(names, cold_s) if names else []))


if __name__ == "__main__":
    main()
