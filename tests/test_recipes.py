"""The recipes of CONTRIBUTING.md, applied to a copy of faultlab."""

import json
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import ROOT, faultlab

BLOCK = re.compile(r'^```python (title|table)="([^"]+)"\n(.*?)^```', re.M | re.S)
PROGRAM = """
import gc
import torch.distributed as dist

def main():
    gc.collect(0)
    dist.barrier()

def many():
    for _ in range(4):
        dist.barrier()
"""
SCENARIOS = """
run: program.py:main
faults: [{do: spin, rank: 1, at: collect}]
---
run: program.py:main
faults: [{do: spin, rank: 1, at: collect, busy_for: 1.5s}]
expect: {unblocked_within: 100ms}
---
run: program.py:many
"""

TRAINER = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
weight = torch.zeros(1, requires_grad=True)
optimizer, start = torch.optim.SGD([weight], lr=1), 0
if os.path.exists("state.pt"):
    weight.data, start = torch.load("state.pt")
dist.barrier()
for step in range(start + 1, 11):
    weight.grad = torch.ones(1)
    dist.all_reduce(weight.grad)
    optimizer.step()
    if step % 2 == 0 and dist.get_rank() == 0:
        done = step - start if "counts-from-its-start" in sys.argv and step < 10 else step
        torch.save((weight.data, done), "state.tmp")
        os.replace("state.tmp", "state.pt")
    dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """`python -m faultlab` in this folder runs the copy."""
    folder = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "faultlab", folder / "faultlab")
    for how, name, code in BLOCK.findall((ROOT / "CONTRIBUTING.md").read_text()):
        if how == "table":
            head, table, rest = (folder / name).read_text().partition("TABLE = (\n")
            code = head + table + textwrap.indent(code, "    ") + rest
        (folder / name).write_text(code)
    (folder / "program.py").write_text(PROGRAM)
    return folder


@pytest.mark.slow
def test_a_new_action_point_and_check_run_and_are_judged(extended):
    (extended / "s.yaml").write_text(SCENARIOS)
    runs = list(map(json.loads, faultlab("run", "s.yaml", "--json", cwd=extended).stdout.splitlines()))
    assert [[finding["check"] for finding in run["findings"]] for run in runs] == [
        [],
        ["unblock"],
        ["barriers", "barriers"],
    ]
    assert runs[0]["verdict"] == "pass"
    assert "rank 1 spun for 1.5 s" in runs[1]["findings"][0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("words", "answer"), [([], "pass"), (["counts-from-its-start"], "fail")])
def test_a_new_question_has_two_faults_in_two_launches(extended, words, answer):
    (extended / "train.py").write_text(TRAINER)
    done = faultlab("audit", "--json", "--only", "twice", "--", "train.py", *words, cwd=extended)
    *bugs, summary = map(json.loads, done.stdout.splitlines())
    assert (summary["questions"], len(bugs)) == ({"twice": answer}, len(words)), done.stdout + done.stderr
    for bug in bugs:
        launches = Path(bug["reproducer"]).read_text().split("\nthen:")
        assert [launch.count("do: kill") for launch in launches] == [1, 1]
        assert bug["reproduced"] == [3, 3]
        assert faultlab("run", bug["reproducer"], cwd=extended).returncode == 1


@pytest.mark.slow
def test_validation_the_schema_and_searches_know_them(extended):
    (extended / "bad.yaml").write_text("run: program.py:main\nfaults: [{do: kill, rank: 1, busy_for: 1s}]")
    assert "does not apply to kill, only to spin" in faultlab("validate", "bad.yaml", cwd=extended).stderr
    assert "busy_for" in json.loads(faultlab("schema", cwd=extended).stdout)["$defs"]["Fault"]["properties"]
    swept = faultlab("sweep", "--do", "spin", "--", "program.py:main", cwd=extended)
    assert (swept.returncode, "collect" in swept.stdout) == (0, True), swept.stdout + swept.stderr


@pytest.mark.slow
def test_mypy_catches_a_misspelt_event(tmp_path):
    (tmp_path / "misspelt.py").write_text(
        "from faultlab.observe.observer import Observer\n"
        "from faultlab.protocol import events\n"
        "def f(observer: Observer) -> None:\n"
        "    observer.emit(events.Blind, reason='fine')\n"
        "    observer.emit(events.Blind, reasen='a field')\n"
        "    observer.emit(events.Blnid, reason='a kind')\n"
    )
    command = [sys.executable, "-m", "mypy", tmp_path / "misspelt.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert set(re.findall(r"misspelt.py:(\d+): error", said)) == {"5", "6"}
