"""Takes the stacks of all threads of the processes that are still there."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.child import Child
from faultlab.protocol.plan import STACKS_SIGNAL

_STEP_S = 0.02  # faulthandler does not say when it is through, so the files are watched until they settle
_MOST_STEPS = 100
_PY_SPY_S = 10.0


def take(context: LaunchContext, children: list[Child]) -> None:
    observed = [child for child in children if child.plans]
    awake = [child for child in observed if not child.frozen and os.path.exists(child.files + ".stacks")]
    for child in awake:
        context.table.signal(child, STACKS_SIGNAL)
    for child in observed:
        if child.frozen:
            _spy_on(child)
    sizes: list[int] = []
    for _ in range(_MOST_STEPS):
        context.loop.run_until(lambda: not awake, _STEP_S)
        sizes, before = [os.path.getsize(child.files + ".stacks") for child in awake if child.live], sizes
        if sizes == before and all(sizes):
            return


def _spy_on(child: Child) -> None:
    """Only py-spy reads a stopped process. Where it is missing or not allowed to, there is no stack."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    if spy := shutil.which("py-spy", path=path):
        command = [spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(child.pid)]
        with open(child.files + ".stacks", "ab") as stacks, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdout=stacks, stderr=subprocess.DEVNULL, timeout=_PY_SPY_S, check=False)
