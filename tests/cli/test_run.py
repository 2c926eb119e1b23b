"""The command, as a user types it."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from faultlab.cli import app
from faultlab.cli.common import ScenarioOptions, exit_code
from faultlab.scenario import schema
from tests.support import faultlab

JOB = """
import torch, torch.distributed as dist
def train(rank):
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    return rank
"""
KILL = "faults: [{do: kill, rank: 1, at: all_reduce, nth: %d}]\n"
WRONG = "expect: {ranks: {0: {exit: 5}}}\n"
BUG = "known_bug: {fails: [%s]}\n"
CASES = {
    "passes": KILL % 2,
    "fails": WRONG,
    "proves-nothing": KILL % 9,
    "skips": "backend: nccl\nranks: 64\n",
    "known": WRONG + BUG % "outcome",
    "fixed": BUG % "outcome",
    "another-bug": WRONG + BUG % "leak",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    for name, keys in CASES.items():
        (tmp_path / f"{name}.yaml").write_text("run: job.py:train\n" + keys)
    return tmp_path


@pytest.mark.slow
def test_json_has_one_line_a_run_and_a_stored_run_replays(folder):
    done = faultlab("run", ".", "--json", "--seed", 7, "--out", "my runs", cwd=folder)
    runs = {run["scenario"]: run for run in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 1
    assert {name: run["verdict"] for name, run in runs.items()} == {
        **dict.fromkeys(["passes", "fixed"], "pass"),
        **dict.fromkeys(["fails", "known", "another-bug"], "fail"),
        "proves-nothing": "invalid",
        "skips": "skip",
    }
    run = runs["passes"]
    assert (run["version"], run["seed"], run["findings"]) == (1, 7, [])
    assert run["faults"][0].items() >= {"do": "kill", "rank": 1, "fired": True}.items()
    assert run["ranks"][1].items() >= {"rank": 1, "exit": None, "signal": "SIGKILL", "error": None}.items()
    assert run["ranks"][0]["error"]["type"] == "RuntimeError"
    assert runs["fails"]["findings"][0].items() >= {"check": "outcome", "launch": 1, "ranks": [0]}.items()

    stored = folder / "my runs" / "fails" / "0001"
    assert json.loads((stored / "result.json").read_text()) == runs["fails"]
    names = {"scenario.yaml", "history.jsonl", "rank-0.stdout", "rank-1.stderr", "report.html", "trace.json"}
    assert names <= {path.name for path in stored.iterdir()}
    replayed, judged = (
        faultlab("run", stored / "scenario.yaml", cwd=stored.parent),
        faultlab("report", stored, cwd=folder),
    )
    assert (replayed.returncode, judged.returncode) == (1, 1)
    assert replayed.stdout.splitlines()[0] == judged.stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("name", "code", "heading"),
    [
        ("known", 0, "KNOWN BUG known:"),
        pytest.param("fixed", 1, "FAILED fixed: its known bug did not show", marks=pytest.mark.slow),
        pytest.param("another-bug", 1, "FAILED another-bug:", marks=pytest.mark.slow),
        pytest.param("proves-nothing", 3, "INVALID", marks=pytest.mark.slow),
        pytest.param("skips", 3, "SKIPPED skips: nccl needs", marks=pytest.mark.slow),
    ],
)
def test_exit_code_and_heading(folder, name, code, heading):
    done = faultlab("run", f"{name}.yaml", cwd=folder)
    assert (done.returncode, done.stdout.startswith(heading)) == (code, True)


@pytest.mark.parametrize(
    ("outcomes", "code"),
    [
        (["pass", "skip", "known"], 0),
        (["skip", "skip"], 3),
        (["known", "invalid"], 3),
        (["invalid", "fail"], 1),
        (["invalid", "fixed"], 1),
        (["fail", "error", "invalid"], 4),
    ],
)
def test_which_exit_code_wins(outcomes, code):
    assert exit_code(outcomes) == code


@pytest.mark.parametrize("command", ["run", "validate"])
def test_bad_input_is_all_reported_before_any_run(folder, command):
    (folder / "a.yaml").write_text("run: job.py:train\ntime_limt: 3s\n")
    (folder / "b.yaml").write_text("run: jbo.py\nfaults: [{do: kil, rank: 2}]\n")
    done = faultlab(command, "passes.yaml", "a.yaml", "b.yaml", cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    for expected in ("a.yaml:2:1", "'time_limit'", "b.yaml:1:6", "job.py", "b.yaml:2:15", "'kill'"):
        assert expected in done.stderr
    assert not (folder / ".faultlab").exists()


def test_a_program_that_fails_at_import_shows_its_traceback_once(folder):
    (folder / "job.py").write_text("import no_such_module\n" + JOB)
    done = faultlab("run", "-n", 4, "--", "job.py:train", cwd=folder)
    assert (done.returncode, done.stdout.count("Traceback (most recent call last)")) == (1, 1)


def test_schema_and_validate(folder):
    assert json.loads(faultlab("schema", cwd=folder).stdout) == schema()
    assert faultlab("validate", ".", cwd=folder).stdout == "7 cases, no problems\n"


def test_report_refuses_what_is_no_run(folder):
    done = faultlab("report", ".", cwd=folder)
    assert (done.returncode, "history.jsonl" in done.stderr) == (2, True)


@pytest.mark.parametrize("command", ["", "run", "sweep", "hunt", "points", "report", "validate", "schema"])
def test_help(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"])
    assert (result.exit_code, result.output.startswith("Usage: ")) == (0, True)


def test_a_missing_argument_is_bad_input():
    assert CliRunner().invoke(app, ["run"]).exit_code == 2


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["run", "passes.yaml"], 0),
        pytest.param(["run", "proves-nothing.yaml", "--json"], 3, marks=pytest.mark.slow),
        pytest.param(["validate", "none.yaml"], 2, marks=pytest.mark.slow),
        pytest.param(["schema"], 0, marks=pytest.mark.slow),
    ],
)
def test_a_closed_pipe_leaves_the_exit_code_as_it_is(folder, words, code):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [sys.executable, "-m", "faultlab", *words]
        assert subprocess.call(command, cwd=folder, stdout=pipe, stderr=pipe, timeout=300) == code


@pytest.mark.parametrize(
    "words",
    [
        ["validate"],
        pytest.param(["run", "--json"], marks=pytest.mark.slow),
        pytest.param(["sweep", "--do", "kill", "--at", "exit"], marks=pytest.mark.slow),
    ],
)
def test_a_warning_is_located_and_given_once_on_standard_error(folder, words):
    (folder / "a.yaml").write_text("run: job.py:train\nmatrix: {trial: [1, 2]}\n")
    done = faultlab(*words, "a.yaml", cwd=folder, env=os.environ | {"PYTHONWARNINGS": "error::UserWarning"})
    assert (done.returncode, done.stderr.count("warning: a.yaml:2:10: matrix.trial: is not used")) == (0, 1)


@pytest.mark.slow
def test_pytest_as_a_command_in_a_project_whose_warnings_are_errors(folder):
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    (folder / "test_nothing.py").write_text("def test_nothing(): pass\n")
    run = json.loads(faultlab("run", "--json", "--", "python", "-m", "pytest", cwd=folder).stdout)
    assert run["findings"] == []
    assert "1 passed" in (folder / run["dir"] / "launcher-0.stdout").read_text()


@pytest.mark.parametrize(
    ("line", "env", "command"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 A=b=c true x=1", {"CUDA_VISIBLE_DEVICES": "0,1", "A": "b=c"}, "true x=1"),
        ("env A=1 true", {"A": "1"}, "true"),
        ("env -u A true", {}, "env -u A true"),
    ],
)
def test_variables_before_a_command_become_its_environment(monkeypatch, line, env, command):
    monkeypatch.setattr("sys.argv", ["faultlab", "run", "--", *line.split()])
    [scenario] = ScenarioOptions(line.split()).scenarios()
    assert (dict(scenario.env), " ".join(scenario.command[0])) == (env, command)
