"""What an audit finds in a trainer with one planted bug at a time, whether it names the cause, and its cost.

python -m benchmarks.audit [--quick] [sound] [reported] [QUESTION...] [BUG...]
"""

import argparse
import json
import math
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import faultlab
from benchmarks.planted_bugs import BUGS, CLUSTER_QUESTIONS, FINETUNER, SCRIPT, TRAINER, Bug, Program
from benchmarks.table import Row, finish

BIN = Path(sys.executable).parent
LAUNCHER = [str(BIN / "torchrun"), "--nproc-per-node", "2"]
SOUND_AUDITS, COLD_RUNS = 5, 3
MOST_FOR_AN_AUDIT, MOST_FOR_A_BUG = 15, 5  # in cold runs
MOST_FOR_THE_CLUSTER = 0.3  # as a share of an audit without its questions
LEAST_RIGHT = 0.9
QUICK_GRACE_S = 5.0


class Audited(NamedTuple):
    seconds: float
    first_failure_s: float | None
    summary: dict
    findings: list[dict]  # Failures come first. Each is its JSON, with its part of audit.html as `shown`.
    replays_fail: bool


def audit(program: Program, bug: Bug | None, *, quick: bool) -> Audited:
    """As a user would, from a new process. A failure is found when its reproducer is first written.

    A quick audit of a bug asks one question, and gets Ctrl-C soon after its first failure.
    """
    questions = program.questions if not quick else (bug.question,) if bug else ("clean", "resume")
    options = ["--json", "--only", ",".join(questions)]
    job = [*LAUNCHER, SCRIPT, *(["--bug", bug.name] if bug else [])]
    command = [BIN / "faultlab", "audit", *options, "--", *job]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(program.source, f"{folder}/{SCRIPT}")
        started, found, stop_at = time.monotonic(), None, math.inf
        with (
            tempfile.TemporaryFile() as output,
            subprocess.Popen(command, cwd=folder, stdout=output) as process,
        ):
            while process.poll() is None:
                time.sleep(0.1)
                if found is None and any(Path(folder).glob(".faultlab/audit-*/*/failure-1.yaml")):
                    found = time.monotonic() - started
                    stop_at = time.monotonic() + QUICK_GRACE_S if quick else math.inf
                if time.monotonic() > stop_at:
                    process.send_signal(signal.SIGINT)
                    stop_at = math.inf
            seconds = time.monotonic() - started
            output.seek(0)
            *findings, summary = map(json.loads, output)
        page = max(Path(folder).glob(".faultlab/audit-*/*/audit.html")).read_text()
        sections = re.findall(r'<section class="bug .*?</section>', page, re.DOTALL)
        findings = [finding | {"shown": text} for finding, text in zip(findings, sections, strict=True)]
        findings.sort(key=lambda finding: finding["severity"] != "failure")
        replays = [
            subprocess.run([BIN / "faultlab", "run", finding["reproducer"]], cwd=folder, capture_output=True)
            for finding in findings
            if finding["severity"] == "failure" and not quick
        ]
    return Audited(seconds, found, summary, findings, all(done.returncode == 1 for done in replays))


def cold_run_s(program: Program) -> float:
    """Under faultlab, which keeps torchrun's store on loopback. Its own start is not counted."""
    with tempfile.TemporaryDirectory() as folder:
        command = [[*LAUNCHER, str(program.source)]]
        return median(
            faultlab.run(command=command, start_method="cold", out=folder).seconds for _ in range(COLD_RUNS)
        )


def alarms_row(audits: list[Audited]) -> Row:
    for one in audits:
        print(*map(describe, one.findings), sep="", end="", flush=True)
    answers = [status for one in audits for status in one.summary["questions"].values()]
    alarms = sum(status != "pass" for status in answers)
    what = f"answers other than `pass` in {len(audits)} audits of the sound programs"
    return Row(what, f"{alarms} of {len(answers)}", "0", not alarms)


def cost_row(audits: list[Audited], cold_s: float) -> Row:
    seconds = median(one.seconds for one in audits)
    runs = median(one.summary["summary"]["runs"] for one in audits)
    return Row(
        "a whole audit of the sound trainer",
        f"{seconds:.1f} s for {runs:g} runs, against {cold_s:.1f} s cold: {seconds / cold_s:.1f} cold runs",
        f"at most {MOST_FOR_AN_AUDIT}",
        seconds <= MOST_FOR_AN_AUDIT * cold_s,
    )


def cluster_row(whole: list[Audited], without: list[Audited]) -> Row:
    with_s, without_s = (median(one.seconds for one in audits) for audits in (whole, without))
    return Row(
        "what `nodes` and `resize` add to that",
        f"{with_s:.1f} s against {without_s:.1f} s: {with_s / without_s - 1:.0%}",
        f"at most {MOST_FOR_THE_CLUSTER:.0%}",
        with_s <= (1 + MOST_FOR_THE_CLUSTER) * without_s,
    )


class Score(NamedTuple):
    """How an audit did on one bug. Only its first finding is judged, as that is what a user acts on."""

    bug: Bug
    audited: Audited

    @property
    def is_found(self) -> bool:
        answer = self.audited.summary["questions"].get(self.bug.question)
        return answer == "fail" or answer == self.bug.severity == "warning"

    @property
    def has_right_code(self) -> bool:
        return self.is_found and self.bug.has_right_code(self.audited.findings[0])

    @property
    def has_right_line(self) -> bool:
        return self.is_found and self.bug.has_right_line(self.audited.findings[0])

    @property
    def blames_wrong_line(self) -> bool:
        return self.is_found and not self.has_right_line and bool(self.audited.findings[0]["site"])

    @property
    def is_single(self) -> bool:
        return self.is_found and len(self.audited.findings) == 1

    def shortcomings(self) -> list[str]:
        if not self.is_found:
            return [f"MISSED ({self.audited.summary['questions'].get(self.bug.question)})"]
        lines = sorted(self.bug.program.marks().get(self.bug.name, ()))
        problems = {
            f"the code is not {self.bug.code}": not self.has_right_code,
            f"the line is not in {lines}" if lines else "no save and load alone": not self.has_right_line,
            f"{len(self.audited.findings)} findings": not self.is_single,
        }
        return [problem for problem, applies in problems.items() if applies]


def describe(finding: dict) -> str:
    return f"    {finding['severity']}[{finding['code']}] at {finding['site']}: {finding['message'][:200]}\n"


def score(bug: Bug, *, quick: bool) -> Score:
    one = Score(bug, audit(bug.program, bug, quick=quick))
    problems, audited = one.shortcomings(), one.audited
    times = f"{audited.first_failure_s or 0:5.1f} s of {audited.seconds:3.0f} s"
    print(f"{bug.name:30}{bug.question:9}{times}  {'; '.join(problems) or 'right'}")
    print(*map(describe, audited.findings if problems else ()), sep="", end="", flush=True)
    return one


def share(what: str, results: list[bool], least: float | None = None) -> Row:
    target = "" if least is None else "all" if least == 1 else f"at least {least * 10:g} in 10"
    is_met = least is None or not results or sum(results) / len(results) >= least
    return Row(what, f"{sum(results)} of {len(results)}", target, is_met)


def accuracy_rows(scores: list[Score]) -> list[Row]:
    """A bug that was missed counts against the code and the line too."""
    with_line = [one for one in scores if not one.bug.is_omission]
    omissions = [one for one in scores if one.bug.is_omission]
    return [
        share("planted bugs found under their question", [one.is_found for one in scores], 1),
        share("the same, of those from public reports", [one.is_found for one in scores if one.bug.report]),
        share("reported as exactly one finding", [one.is_single for one in scores], 1),
        share("with the right code", [one.has_right_code for one in scores], LEAST_RIGHT),
        share("with the right line, if it has one", [one.has_right_line for one in with_line], LEAST_RIGHT),
        share("omissions with the right place", [one.has_right_line for one in omissions], LEAST_RIGHT),
        share("with a wrong line blamed, as against none", [one.blames_wrong_line for one in scores]),
    ]


def confirmation_rows(scores: list[Score], cold_s: dict[Program, float]) -> list[Row]:
    failed = [one for one in scores if one.is_found and one.audited.first_failure_s]
    times = [one.audited.first_failure_s / cold_s[one.bug.program] for one in failed] or [0]
    soon = f"median {median(times):.1f} cold runs, at most {max(times):.1f}"
    return [
        share("failing audits whose reproducers all fail", [one.audited.replays_fail for one in failed], 1),
        Row("time to the first failure", soon, f"at most {MOST_FOR_A_BUG}", max(times) <= MOST_FOR_A_BUG),
    ]


def names_of(bug: Bug) -> set[str]:
    return {bug.name, bug.question, *(["reported"] if bug.report else [])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="ask only the question that should show a bug")
    parser.add_argument("names", nargs="*", help="bugs, questions, `reported` or `sound`; by default all")
    args = parser.parse_args()
    known = {"sound"}.union(*map(names_of, BUGS))
    asked, quick = set(args.names) or known, args.quick
    if asked - known:
        parser.error(f"unknown: {', '.join(sorted(asked - known))}. Choose from {', '.join(sorted(known))}")
    cold_s = {} if quick else {program: cold_run_s(program) for program in (TRAINER, FINETUNER)}
    rows = []
    if "sound" in asked:
        on_one_node = TRAINER._replace(questions=tuple(set(TRAINER.questions) - set(CLUSTER_QUESTIONS)))
        audits, without = [], []
        for _ in range(1 if quick else SOUND_AUDITS):  # They alternate, so that noise hits both alike.
            audits.append(audit(TRAINER, None, quick=quick))
            without += [] if quick else [audit(on_one_node, None, quick=False)]
        rows += [] if quick else [cost_row(audits, cold_s[TRAINER]), cluster_row(audits, without)]
        rows.append(alarms_row([*audits, audit(FINETUNER, None, quick=quick)]))
    if scores := [score(bug, quick=quick) for bug in BUGS if names_of(bug) & asked]:
        rows += accuracy_rows(scores) + ([] if quick else confirmation_rows(scores, cold_s))
    finish(rows)


if __name__ == "__main__":
    main()
