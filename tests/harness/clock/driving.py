"""Runs a program below a controller, as the harness does, but with nothing else of faultlab."""

import contextlib
import json
import os
import selectors
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from faultlab.harness.clock.controller import Controller
from faultlab.system import linux

ROOT_PROCESS = (
    "import json, subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], env=json.loads(input())))"
)
REAL_LIMIT_S = 60


class Driven(NamedTuple):
    output: str
    skipped_s: float
    reasons: set[str]


def drive(folder, program, *arguments, until_obstacle=False):
    """`program` is Python source or a path. With `until_obstacle`, it is ended once time is held."""
    if not isinstance(program, Path):
        (folder / "program.py").write_text(
            "import ctypes, os, signal, socket, threading, time\n" + textwrap.dedent(program)
        )
        program = folder / "program.py"
    command = [sys.executable, "-IS", "-c", ROOT_PROCESS, sys.executable, program, *map(str, arguments)]
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd=folder, text=True
        ) as root,
        selectors.DefaultSelector() as selector,
        contextlib.closing(Controller(root.pid, folder, selector, lambda: [root.pid])) as controller,
    ):
        try:
            print(json.dumps(controller.environment(dict(os.environ))), file=root.stdin, flush=True)
            give_up_s = time.monotonic() + REAL_LIMIT_S
            while root.poll() is None and not (until_obstacle and sum(controller.obstacles.values()) > 0.05):
                assert time.monotonic() < give_up_s, dict(controller.obstacles)
                time.sleep(controller.step(float("inf")))
        finally:
            for pid in linux.descendants(root.pid):
                linux.signal_descendant(pid, root.pid, 9)
            root.kill()
        text = (folder / "output").read_text()
        assert until_obstacle or root.returncode == 0, text
        return Driven(text, controller.offset_s, {obstacle.reason for obstacle in controller.obstacles})
