"""Small programs and look-ups that many tests share."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent

PRELUDE = """\
import os, signal, sys, threading, time
from datetime import timedelta
import torch
import torch.distributed as dist
RANK = int(os.environ["RANK"])
"""


def three_steps():
    """Returns the sum of each step."""
    sums = []
    for _ in range(3):
        ones = torch.ones(1)
        dist.all_reduce(ones)
        sums.append(ones.item())
    return sums


def script(folder, body, name="program.py"):
    path = folder / name
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def fault(do, rank=1, at="all_reduce", **keys):
    return {"do": do, "rank": rank, "at": at, **keys}


def launch_of(run):
    return run.history.launches[-1]


def checks_of(run):
    return {finding.check for finding in run.findings}


def results(run):
    return [rank.values.get("result") for rank in run.ranks]


def faultlab(*words, cwd, **keys):
    command = [sys.executable, "-m", "faultlab", *map(str, words)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, check=False, **keys)


def as_in_a_terminal():
    """For `preexec_fn`. A background job, as the tests may be, ignores SIGINT and passes that on."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
