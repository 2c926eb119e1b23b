"""What the tests of real jobs share."""

import shlex
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
TORCHRUN = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port ${port}"
NO_STATE = {"ignore": ["completion", "divergence", "finite"]}  # No check then needs the file operations.


def program(name):
    """Return a program's path, quoted for a command line."""
    return shlex.quote(str(PROGRAMS / name))


def touch(at, rank=0, **keys):
    """Return a harmless fault, which shows that a point is reached: a run passes only if its faults fire."""
    return {"do": "delay", "duration": "1ms", "rank": rank, "at": at, **keys}


def launch_of(run, number=1):
    return run.history.launches[number - 1]


def calls(process, op):
    return [call for call in process.calls if call.op == op]


def cli(*words, cwd):
    return subprocess.run(
        [sys.executable, "-m", "faultlab", *words], cwd=cwd, capture_output=True, text=True, timeout=120
    )
