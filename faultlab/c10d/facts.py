"""Facts about torch.distributed that the ranks and the harness both rely on.

This module imports no torch, so any part of faultlab can use it.
"""

import re

# The names that torch gives its native threads, as /proc shows them.
GLOO_LOOP_THREAD = "gloo_tcp_loop"  # It polls the sockets of a gloo device, even when the device is idle.
GLOO_WORKER_THREAD = "pt_gloo_runloop"  # It runs the collectives of a gloo group.
STORE_THREAD_PREFIX = "pt_tcpstore"  # The server of a TCPStore. With libuv, its name is "pt_tcpstore_uv".
NCCL_THREAD_PREFIX = "pt_nccl_"  # NCCL's watchdog, and the monitor of that watchdog.
TORCHRUN_THREAD = "pt_elastic"  # The main thread of torchrun's agent.
LOADER_WORKER_THREAD = "pt_data_worker"  # The main thread of a DataLoader's worker process.
TQDM_THREAD = "tqdm_monitor"  # It is not torch's, but most jobs have it. `rank/progress_bars.py` names it.
SWEEPER_THREAD = "faultlab-abort"  # It wakes the later waiters of a group that faultlab has aborted.
KEEPER_THREAD = "faultlab-keeper"  # It answers the system calls that the sandbox has stopped.

# The timeouts that apply when the program gives none.
DEFAULT_GROUP_TIMEOUT_S = 1800.0
DEFAULT_NCCL_TIMEOUT_S = 600.0
DEFAULT_STORE_TIMEOUT_S = 300.0

# The releases of torch that the tests have run on lie between these. `make test-torch` tries another.
OLDEST_TORCH = (2, 9)
NEWEST_TESTED_TORCH = (2, 16)


def release_of(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version of torch, such as "2.17.0.dev20270102+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
