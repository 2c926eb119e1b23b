"""Tells what this machine can run."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import subprocess
import sys

from faultlab.c10d.facts import OLDEST_TORCH, release_of
from faultlab.harness.clock import controller
from faultlab.platforms import unsupported_platform
from faultlab.scenario import Scenario
from faultlab.system import linux, memory

_COUNT_GPUS = "import torch; print(torch.cuda.device_count() * torch.distributed.is_nccl_available())"
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and that of WSL
# A run that is compared with others holds more than the one that was measured, and so does a relaunch.
_MEMORY_MARGIN = 1.5
_COUNT_TIMEOUT_S = 120  # Importing a CUDA build of torch from a network disk can take a minute.


def reason_to_skip(scenario: Scenario) -> str | None:
    for launch in scenario.launches():
        needed = 1 if launch.command else launch.ranks
        if launch.backend == "nccl" and not scenario.gpus and _gpus() < needed:
            return f"nccl needs a GPU for each of {needed} ranks, and torch finds {_gpus()} that it can use"
    return None


def may_have_gpus() -> bool:
    """Return whether a driver for GPUs is loaded. Counting them would cost an import of torch."""
    return any(map(os.path.exists, _GPU_DRIVERS))


def runs_that_fit(jobs: int, peak_bytes: int) -> int:
    """Return how many runs of this size, `jobs` at most, the memory that is now available can hold."""
    room = memory.Limits().tightest()
    if not (room and peak_bytes):
        return jobs
    return max(1, min(jobs, int(room.spare / (peak_bytes * _MEMORY_MARGIN))))


def no_virtual_clock() -> str | None:
    """Return why the virtual clock is unavailable here, or None if it works."""
    return controller.unavailable()


def on_fastest_clock(scenario: Scenario) -> Scenario:
    """Put a scenario that names no clock on the virtual clock, if that works here. Searches do this."""
    if "clock" in scenario.model_fields_set or no_virtual_clock():
        return scenario
    return scenario.replace(clock="virtual")


@functools.cache
def unsupported() -> str | None:
    """Return why nothing at all can run on this machine, or None."""
    if problem := unsupported_platform():
        return problem
    try:
        os.close(linux.pidfd_open(os.getpid()) or -1)
    except OSError as error:
        return f"faultlab needs Linux 5.3 or later, with /proc and pidfd_open allowed ({error})"
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "torch is not installed; run `pip install torch`"
    if release_of(version) < OLDEST_TORCH:
        major, minor = OLDEST_TORCH
        return f"faultlab needs torch {major}.{minor} or later, and this is {version}; upgrade it"
    return None


@functools.cache
def _gpus() -> int:
    """Count the GPUs in a new process, since the harness has no torch and a warm parent must avoid CUDA."""
    done = subprocess.run(
        [sys.executable, "-c", _COUNT_GPUS], capture_output=True, timeout=_COUNT_TIMEOUT_S, check=True
    )
    return int(done.stdout.split()[-1])
