"""`faultlab sweep`, `faultlab hunt` and `faultlab run --repeat`, as they are typed."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from faultlab import cli
from faultlab.search.engine import Search
from tests.search.searching import PROGRAMS
from tests.support import as_in_a_terminal


@pytest.fixture
def typed(tmp_path, monkeypatch, capsys):
    """In this process, whose warm parent is there already."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["faultlab", *words])
        with pytest.raises(SystemExit) as leaving:
            cli.main()
        return leaving.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def started(folder, *words, **streams):
    return subprocess.Popen([sys.executable, "-m", "faultlab", *words], cwd=folder, text=True, **streams)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sweep", "--do", "kil,hang", "--at", "barier"], "did you mean 'barrier'"),
        (["hunt", "--for", "0s"], "too short"),
        (["hunt", "--for", "soon"], "not a duration"),
        (["hunt", "--for", "9999h"], "too long"),
        (["hunt", "--runs", "0"], "--runs"),
        *(([command, "--time-limit", "soon"], "--time-limit: ") for command in ("run", "sweep", "hunt")),
        (["run", "--time-limit", "0s"], "time_limit"),
    ],
)
def test_bad_input_is_refused_before_any_run(typed, words, message):
    code, _, errors = typed(*words, f"{PROGRAMS}:healthy")
    assert (code, os.listdir()) == (2, [])
    assert message in errors


def test_a_clean_hunt_and_one_with_nothing_to_strike(typed):
    code, out, errors = typed("hunt", "--do", "kill", "--runs", "2", "--json", "--", f"{PROGRAMS}:healthy")
    assert (code, json.loads(out)["summary"], errors) == (0, {"runs": 2, "failures": 0}, "")
    code, out, errors = typed("hunt", "--at", "send", "--json", "--", f"{PROGRAMS}:healthy")
    assert (code, json.loads(out)["summary"]) == (3, {"runs": 0, "failures": 0})
    assert "reaches no point" in errors


def test_repeats_keep_every_folder_that_a_json_line_names(typed):
    _, out, errors = typed("run", "--repeat", "2", "--json", f"{PROGRAMS}:reduce")
    assert [Path(json.loads(line)["dir"]).is_dir() for line in out.splitlines()] == [True, True]
    assert "0 of 2 runs failed" in errors


@pytest.mark.slow
def test_a_sweep_prints_each_distinct_failure_and_its_reproducer_fails(typed):
    code, out, _ = typed(
        "sweep", "--do", "kill", "--jobs", "2", "--json", "-n", "2", "--", f"{PROGRAMS}:bad_handler"
    )
    failure, last = map(json.loads, out.splitlines())
    assert (code, last["summary"]) == (1, {"runs": 20, "failures": 1})
    assert (failure["findings"][0]["check"], failure["cold"]) == ("outcome", True)
    assert failure["reproduced"][0] == failure["reproduced"][1] >= 3
    assert typed("run", failure["reproducer"])[0] == 1


@pytest.mark.slow
def test_ctrl_c_prints_what_was_found(tmp_path):
    words = ["hunt", "--do", "kill", "--for", "5min", "--jobs", "2", f"{PROGRAMS}:always_bad_handler"]
    with started(tmp_path, *words, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal) as hunt:
        deadline = time.monotonic() + 120
        while (
            len(list(tmp_path.glob(".faultlab/.hypothesis/examples/*/*"))) < 2 and time.monotonic() < deadline
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                hunt.wait(0.05)
        hunt.send_signal(signal.SIGINT)
        out, _ = hunt.communicate(timeout=60)
    assert hunt.returncode == 130
    assert "KeyError" in out
    assert "interrupted" in out


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_the_pipe_only_json(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    words = ["run", "--repeat", "4", "--json", f"{PROGRAMS}:reduce"]
    with started(tmp_path, *words, stdout=subprocess.PIPE, stderr=terminal) as run:
        os.close(terminal)
        shown = b""
        with (
            open(screen, "rb", buffering=0) as reader,
            contextlib.suppress(OSError),
        ):  # as the last writer leaves
            while chunk := reader.read(4096):
                shown += chunk
        assert [json.loads(line)["verdict"] for line in run.stdout] == ["pass"] * 4
    assert b"runs/s" in shown


def test_a_pipe_gets_progress_and_each_failure_as_it_is_found(typed, monkeypatch):
    monkeypatch.setattr(Search, "_confirm", lambda *_: None)
    code, _, errors = typed("sweep", "--do", "kill", "--at", "start", f"{PROGRAMS}:always_bad_handler")
    first, found, sweeping, *_ = errors.splitlines()
    assert (code, first, sweeping) == (
        1,
        "sweep of programs: the fault-free runs",
        "sweep of programs: trying each point, 50%",
    )
    assert "found failure 1: " in found
    assert "KeyError" in found


def test_a_time_limit_is_taken_from_the_command_line(typed):
    _, out, _ = typed("run", "--time-limit", "7s", "--json", f"{PROGRAMS}:reduce")
    assert "time_limit: 7s" in Path(json.loads(out)["dir"], "scenario.yaml").read_text()


def test_a_search_of_a_program_gives_each_run_the_folder_as_it_was(typed):
    program = f"{PROGRAMS}:shorter_after_the_first_run"
    code, out, _ = typed("sweep", "--do", "kill", "--at", "barrier", "--json", program)
    assert (code, json.loads(out)["cases"][0]["verdicts"], os.listdir()) == (0, {"pass": 4}, [".faultlab"])
