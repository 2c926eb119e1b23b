"""Facts about torch.distributed that the ranks and the harness both rely on.

This module imports nothing, so any part of faultlab can use it.
"""

# The names that torch gives its native threads, as /proc shows them.
GLOO_LOOP_THREAD = "gloo_tcp_loop"  # It polls the sockets of a gloo device, even when the device is idle.
GLOO_WORKER_THREAD = "pt_gloo_runloop"  # It runs the collectives of a gloo group.
STORE_THREAD_PREFIX = "pt_tcpstore"  # The server of a TCPStore. With libuv, its name is "pt_tcpstore_uv".
NCCL_THREAD_PREFIX = "pt_nccl_"  # NCCL's watchdog, and the monitor of that watchdog.
TORCHRUN_THREAD = "pt_elastic"  # The main thread of torchrun's agent.
LOADER_WORKER_THREAD = "pt_data_worker"  # The main thread of a DataLoader's worker process.
TQDM_THREAD = "tqdm_monitor"  # It is not torch's, but most jobs have it. `rank/progress_bars.py` names it.

# The timeouts that apply when the program gives none.
DEFAULT_GROUP_TIMEOUT_S = 1800.0
DEFAULT_NCCL_TIMEOUT_S = 600.0
DEFAULT_STORE_TIMEOUT_S = 300.0

# Backends, by the names that `Backend.name()` returns.
OBSERVED_BACKENDS = frozenset({"gloo", "nccl"})  # faultlab sees every wait on these.
SELF_ABORTING_BACKENDS = frozenset({"nccl", "xccl"})  # torch's own abort() works on these.
