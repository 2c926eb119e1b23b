"""Native evidence of groups and stores: their threads and sockets.

A dead weak reference proves nothing, as C++ objects outlive their Python wrappers.
"""

import os
from contextlib import suppress

GLOO_LOOP = "gloo_tcp_loop"
GLOO_WORKER = "pt_gloo_runloop"
STORE_SERVER = "pt_tcpstore"  # with libuv, "pt_tcpstore_uv"
_PREFIXES = (GLOO_LOOP, GLOO_WORKER, STORE_SERVER, "pt_nccl_")
_PF_EXITING = 0x4


def native_thread_ids() -> dict[int, str]:
    """This process's live gloo, TCPStore and NCCL threads: their names by thread id."""
    found = {}
    for tid in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{tid}/stat", "rb", buffering=0) as file:
            head, _, fields = file.read(512).rpartition(b") ")
            name = head.partition(b"(")[2].decode(errors="replace")
            # The kernel goes on listing a thread for a moment after it was joined.
            if name.startswith(_PREFIXES) and not int(fields.split()[6]) & _PF_EXITING:
                found[int(tid)] = name
    return found


def native_threads() -> list[str]:
    """The names of this process's live gloo, TCPStore and NCCL threads, one entry a thread."""
    return sorted(native_thread_ids().values())


def sockets() -> dict[int, int]:
    """The inode of each open socket, by file descriptor."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target.startswith("socket:["):
                found[int(fd)] = int(target[len("socket:[") : -1])
    return found


def socket_inodes() -> set[int]:
    """The inodes of all of this process's sockets, whoever opened them."""
    return set(sockets().values())
