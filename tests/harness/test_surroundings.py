"""What a run inherits from the process that starts it."""

import resource
import subprocess
import sys

import pytest

from tests.support import ROOT

CROWDED = """
import os, resource, faultlab
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
slow = {"do": "latency", "rank": 1, "at": "all_reduce", "by": "5ms"}
print(faultlab.run(PROGRAM, faults=[slow]).verdict)
"""


@pytest.mark.slow
@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="too few descriptors")
def test_a_caller_with_over_1024_descriptors(tmp_path):
    program = CROWDED.replace("PROGRAM", repr(f"{ROOT}/tests/support.py:three_steps"))
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.stdout == "pass\n", done.stderr


@pytest.mark.slow
def test_only_torchruns_own_role_variables_are_dropped(lab, monkeypatch):
    monkeypatch.setenv("ROLE_ARN", "mine")
    monkeypatch.setenv("ROLE_RANK", "7")
    run = lab.run(command="sh -c 'echo $ROLE_ARN $ROLE_RANK'", check=False)
    assert (run.dir / "launcher-0.stdout").read_text() == "mine\n"
