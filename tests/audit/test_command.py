"""`faultlab audit` and `pytest --fault-audit`, as they are typed."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from faultlab.audit.questions import QUESTIONS
from tests.audit.conftest import JOB
from tests.support import ROOT, as_in_a_terminal, faultlab


@pytest.mark.slow
def test_a_failure_is_announced_confirmed_and_replayed(home, tmp_path):
    summary = tmp_path / "summary.md"
    env = os.environ | {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_ACTIONS": "true"}
    env["GITHUB_WORKSPACE"] = str(home.parent)
    shutil.move(home / "job.py", home / "my *job*.py")
    done = faultlab("audit", "--only", "disk", "--", "my *job*.py", "hides-save-error", cwd=home, env=env)
    assert done.returncode == 1
    assert "found a failure under disk" in done.stderr
    assert f"\n::error file={home.name}/my *job*.py,line=" in done.stderr
    assert done.stdout.startswith("FAILED audit of my *job*: 1 failure (")
    replay = done.stdout.partition("replay: faultlab ")[2].partition("\n")[0]
    assert "= failed in 3 of 3 runs, one from a cold start\n" in done.stdout
    assert faultlab(*shlex.split(replay), cwd=home).returncode == 1
    assert summary.read_text().startswith(r"### FAILED audit of my \*job\*: 1 failure")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict"], 1)])
def test_a_warning_fails_only_a_strict_audit(home, flags, code):
    done = faultlab("audit", "--json", "--only=preempt", *flags, "--", "job.py", "no-handler", cwd=home)
    warning, last = map(json.loads, done.stdout.splitlines())
    assert done.returncode == code
    assert (warning["question"], warning["severity"]) == ("preempt", "warning")
    assert os.path.isfile(warning["reproducer"])
    assert (last["summary"]["warnings"], last["questions"]) == (1, {"preempt": "warning"})


@pytest.mark.slow
def test_an_audit_that_ran_out_of_time_is_no_pass(home):
    done = faultlab("audit", "--for", "1s", "--", "job.py", cwd=home)
    assert done.returncode == 3
    assert "not reached in time: give it longer with --for" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--only", "resum"], "did you mean 'resume'"), (["--for", "soon"], "not a duration")],
)
def test_bad_input(home, words, message):
    done = faultlab("audit", *words, "--", "job.py", cwd=home)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.slow
def test_an_interrupted_audit_reports_what_it_has_found(home):
    command = [sys.executable, "-m", "faultlab", "audit", "--", "job.py", "overwrites"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=home, preexec_fn=as_in_a_terminal, **pipes) as process:
        next(line for line in process.stderr if "found a failure" in line)
        os.killpg(process.pid, signal.SIGINT)
        report = process.communicate()[0]
    assert process.returncode == 130
    assert "left out/state.pt incomplete" in report
    assert "interrupted" in report


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_under_pytest_each_question_is_a_test(pytester, workers):
    shutil.copy(JOB, pytester.path)
    pytester.makefile(".yaml", job="run: job.py typo never-loads no-handler")
    words = ["--fault-scenario=job.yaml", "--fault-audit", "--junitxml=junit.xml", "-n", workers]
    result = pytester.runpytest_subprocess(*words, "-k", "crash or resume or preempt or clean")
    result.assert_outcomes(failed=2, passed=2, warnings=1)
    cases = {
        case.get("name"): case for case in ElementTree.parse(pytester.path / "junit.xml").iter("testcase")
    }
    assert set(cases) < {f"job[{question}]" for question in QUESTIONS}
    assert "AttributeError" in cases["job[crash]"].find("failure").text
    assert "name that with --resume" in cases["job[resume]"].find("failure").text


@pytest.mark.slow
def test_under_pytest_a_broken_job_fails_one_test_whichever_are_selected(pytester):
    shutil.copy(JOB, pytester.path)
    pytester.makefile(".yaml", job="run: job.py broken")
    result = pytester.runpytest_subprocess("--fault-scenario=job.yaml", "--fault-audit", "-k", "disk or race")
    result.assert_outcomes(failed=1, skipped=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "questions"),
    [("bypasses_ddp", ["clean", "disk"]), ("scheduler_not_loaded", ["resume"]), ("skips_nan_alone", ["nan"])],
    ids=["replicas that differ spoil a relaunch too", "resume", "nan"],
)
def test_a_ddp_trainer_under_torchrun(home, bug, questions):
    shutil.copy(ROOT / "benchmarks/planted/trainer.py", home)
    job = ["torchrun", "--nproc-per-node", "2", "trainer.py", "--bug", bug]
    done = faultlab("audit", "--json", "--only", ",".join(questions), "--", *job, cwd=home)
    failure, last = map(json.loads, done.stdout.splitlines())
    assert (failure["reproduced"], last["questions"]) == ([3, 3], dict.fromkeys(questions, "fail"))
