"""The recipes of CONTRIBUTING.md, applied to a copy of faultlab."""

import json
import re
import shutil
import subprocess
import sys
import textwrap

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
