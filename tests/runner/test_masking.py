"""No secret reaches a run's files or reports, and no verdict depends on that. All values are made up."""

import json
import os
import signal
import subprocess
import sys

import pytest

import faultlab
from faultlab.runner import redaction
from faultlab.scenario import Scenario
from tests import support

ARGUMENT, VARIABLE, INHERITED = "madeup'ARG\"<333>", "madeupENV444", "hf_madeupHOME555"
JOB = """
print(sys.argv, os.environ["WANDB_API_KEY"], os.environ["HF_TOKEN"], "step 12")
print("lengths", len(sys.argv[1]), len(os.environ["WANDB_API_KEY"]), file=sys.stderr)
import faultlab
faultlab.record("key", os.environ["WANDB_API_KEY"])
faultlab.record("count", 12)
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
raise ValueError(f"bad {sys.argv[1]}")
"""


def holders(folder, text="madeup"):
    files = (
        path for path in folder.rglob("*") if path.is_file() and "work" not in path.relative_to(folder).parts
    )
    return [path.name for path in files if text.encode() in path.read_bytes()]


def test_a_run_keeps_its_verdict_and_no_secret_and_replays_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", INHERITED)
    expect = {
        "ranks": {
            "all": {"raises": "ValueError", "match": "bad --api-key", "output": f"{VARIABLE} .* step 12"}
        },
        "values": {"key": {"equals": VARIABLE}, "count": {"equals": 12}, "lengths": {"equals": "26 12"}},
    }
    first = faultlab.run(
        run=[support.script(tmp_path, JOB), f"--api-key={ARGUMENT}", "--password", "12"],
        env={"WANDB_API_KEY": VARIABLE},
        values={"lengths": "lengths (.*)"},
        expect=expect,
        out=tmp_path / "runs",
    )
    assert first.ranks[0].error.message == "bad --api-key=MASKED_API_KEY"
    assert (
        "'--password', 'MASKED_PASSWORD'] MASKED_WANDB_API_KEY MASKED_HF_TOKEN step 12"
        in first.ranks[0].output
    )

    with pytest.raises(faultlab.ScenarioError, match="API_KEY, which is not set"):
        faultlab.run(first.dir / "scenario.yaml")
    stored = faultlab.load(first.dir / "scenario.yaml", check_files=False)[0]
    unset = faultlab.run(stored, check=False, out=tmp_path / "runs")
    assert (unset.verdict, "API_KEY, which is not set" in unset.reasons[0]) == ("error", True)

    for name, value in {"API_KEY": ARGUMENT, "WANDB_API_KEY": VARIABLE, "PASSWORD": "12"}.items():
        monkeypatch.setenv(name, value)
    assert faultlab.run(stored, out=tmp_path / "runs").verdict == "pass"
    with pytest.raises(faultlab.RunFailed, match="MASKED_API_KEY") as failed:
        faultlab.run(stored, expect=None, out=tmp_path / "runs")
    assert "madeup" not in str(failed.value)
    assert (failed.value.run.dir / "report.html").exists()
    assert holders(tmp_path / "runs") == []


def masked_folder(folder, scenario, *events, stdout=""):
    process = {
        "e": "process",
        "t": 1.5,
        "p": 0,
        "role": "rank",
        "name": "rank 0",
        "pid": 9,
        "files": "rank-0",
    }
    lines = [{"e": "history", "version": 1}, process | {"argv": ["prog", "--token", "4711"]}, *events]
    (folder / "history.jsonl").write_text(
        "".join(json.dumps(one, separators=(",", ":")) + "\n" for one in lines)
    )
    (folder / "rank-0.stdout").write_bytes(stdout.encode(errors="surrogateescape"))
    redaction.mask_run(scenario, folder)
    history = list(map(json.loads, (folder / "history.jsonl").read_text().splitlines()))
    return history[1:], (folder / "rank-0.stdout").read_bytes().decode(errors="surrogateescape")


def test_numbers_and_names_in_a_history_stay_and_a_childs_own_arguments_are_masked(tmp_path):
    ended = {"e": "return", "t": 4711.4711, "wait": 4711, "ended": "completed", "error": "it is completed"}
    (process, after), _ = masked_folder(tmp_path, Scenario(command="prog --password completed"), ended)
    assert process["argv"] == ["prog", "--token", "MASKED_TOKEN"]
    assert after == ended | {"error": "it is MASKED_PASSWORD"}


def test_only_a_match_that_the_verdict_needs_stays(tmp_path):
    expect = {"ranks": {"all": {"match": "bad made.p"}}}
    values = {"pin": r"token=(\d+)", "last": r"(\d+)"}
    scenario = Scenario(command=f"prog --api-key {VARIABLE}", values=values, expect=expect)
    error = {"e": "uncaught", "t": 2.0, "message": f"bad {VARIABLE}, again {VARIABLE}"}
    (_, after), stdout = masked_folder(tmp_path, scenario, error, stdout=f"{VARIABLE} token=4711\nstep 3\n")
    assert stdout == "MASKED_API_KEY token=4711\nstep 3\n"
    assert after["message"] == f"bad {VARIABLE}, again MASKED_API_KEY"


@pytest.mark.parametrize("offset", range(120, 130))
def test_a_secret_is_masked_wherever_a_long_line_is_cut(tmp_path, monkeypatch, offset):
    monkeypatch.setattr(redaction, "_CHUNK_BYTES", 64)
    text = "\udcff" * offset + "{} é" + "x" * 300
    _, stdout = masked_folder(
        tmp_path, Scenario(command=f"prog --api-key {VARIABLE}"), stdout=text.format(VARIABLE)
    )
    assert stdout == text.format("MASKED_API_KEY")


TRAIN = """
print(sys.argv, os.environ["HF_TOKEN"])
dist.init_process_group("gloo")
for step in range(3):
    try:
        dist.all_reduce(torch.ones(1))
    except RuntimeError:
        print(vars(sys)[str(sys.argv)])
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["sweep", "--do", "kill", "--at", "all_reduce", "--json"],
        ["hunt", "--do", "kill", "--at", "all_reduce", "--runs", "3"],
        ["audit", "--only", "crash", "--resume", "--resume-token madeupRESUME666"],
    ],
    ids=lambda words: words[0],
)
def test_a_search_shows_and_stores_no_secret(tmp_path, words):
    support.script(tmp_path, TRAIN, "train.py")
    env = os.environ | {"HF_TOKEN": INHERITED, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    done = support.faultlab(*words, "--", "train.py", "--api-key", VARIABLE, cwd=tmp_path, env=env)
    assert (done.returncode, "madeup" in done.stdout + done.stderr) == (1, False)
    (reproducer,) = tmp_path.glob(".faultlab/*/*/failure-1.yaml")
    assert "set these environment variables: API_KEY\n" in reproducer.read_text()
    assert support.faultlab("run", reproducer, cwd=tmp_path, env=env).returncode == 2
    replay = support.faultlab("run", reproducer, cwd=tmp_path, env=env | {"API_KEY": VARIABLE})
    assert (replay.returncode, "MASKED_API_KEY" in replay.stdout) == (1, True)
    assert holders(tmp_path) == []


@pytest.mark.slow
def test_an_interrupted_run_is_masked(tmp_path):
    body = "print(sys.argv, flush=True)\nos.kill(int(sys.argv[1]), signal.SIGINT)\nthreading.Event().wait()"
    driver = "import os, sys, faultlab; faultlab.run(run=['program.py', os.getpid(), sys.argv[1]], ranks=1)"
    support.script(tmp_path, body)
    words = [sys.executable, "-c", driver, f"--api-key={VARIABLE}"]
    done = subprocess.run(
        words, cwd=tmp_path, capture_output=True, preexec_fn=support.as_in_a_terminal, timeout=120
    )
    assert done.returncode == -signal.SIGINT
    assert "rank-0.stdout" in holders(tmp_path / ".faultlab", "MASKED_API_KEY")
    assert holders(tmp_path / ".faultlab") == []


@pytest.mark.slow
def test_junit_of_an_existing_test_holds_no_secret(pytester, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", INHERITED)
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--api-key')")
    pytester.makepyfile(
        test_it="import os\ndef test_it(pytestconfig):\n"
        "    print(os.environ['WANDB_API_KEY'])\n    raise ValueError(pytestconfig.option.api_key)"
    )
    words = ["--fault-flakes=1h", f"--api-key={VARIABLE}", "--junitxml=out.xml", "-ojunit_logging=all"]
    result = pytester.runpytest_subprocess(*words)
    result.assert_outcomes(failed=1)
    shown = result.stdout.str() + (pytester.path / "out.xml").read_text()
    assert ("MASKED_API_KEY" in shown, "MASKED_WANDB_API_KEY" in shown, "madeup" in shown) == (
        True,
        True,
        False,
    )
