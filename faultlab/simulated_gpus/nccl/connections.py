"""Waits for the peers where NCCL does, and gloo does not: when a communicator connects and when it is freed.

Both are an exchange of one message with each peer, which the taps do not see.
"""

from __future__ import annotations

import math
import os
import socket
import time
import zlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from faultlab.c10d.taps import stores, waits
from faultlab.observe import tap
from faultlab.observe.observer import Timeout
from faultlab.protocol.plan import LAUNCHER_VARIABLE
from faultlab.simulated_gpus import devices
from faultlab.simulated_gpus.nccl import failures
from faultlab.simulated_gpus.nccl.communicators import LONGEST_WAIT, Communicator, gloo_of, true_wait

_HELLO, _CONNECTED, _GOODBYE = range(0x7FA0CC2, 0x7FA0CC5)  # These tags are unlikely to be the program's.

# This is turned off before faultlab itself destroys the groups, after a test function.
waits_for_neighbours = True


class _Exchange:
    def __init__(
        self, group: dist.ProcessGroup, peers: Iterable[int], tag: int, message: tuple[int, int] = (0, 0)
    ) -> None:
        backend, sent = gloo_of(group), torch.tensor(message, device=devices.CPU)
        self.received = {peer: torch.empty_like(sent) for peer in peers}
        self._works: dict[int, list[dist.Work]] = {}
        self._lost: set[int] = set()
        for peer, received in self.received.items():
            try:
                self._works[peer] = [backend.recv([received], peer, tag), backend.send([sent], peer, tag)]
            except RuntimeError:
                self._lost.add(peer)

    def wait_for(self, peers: list[int], until_s: float = math.inf) -> bool:
        """Wait for each peer, and return False if one is gone or late, or if the group is aborted."""
        for peer in peers:
            try:
                for work in self._works.pop(peer, ()):
                    left_s = min(max(until_s - time.monotonic(), 0.001), LONGEST_WAIT.total_seconds())
                    true_wait(work, timedelta(seconds=left_s))
            except RuntimeError:
                self._lost.add(peer)
        return self._lost.isdisjoint(peers)


def connect(communicator: Communicator, group: dist.ProcessGroup, gpu: int | None) -> None:
    """Meet all other members, and refuse one that uses the same GPU.

    A lazy communicator does this in its first collective, before the watchdog knows of that operation. Each
    member first reads from the store what the group's rank 0 has put there, with the store's timeout. By
    default, the rest has none.
    """
    peers, place = (
        [peer for peer in range(group.size()) if peer != communicator.rank],
        _place(communicator.global_rank, gpu),
    )
    hello = _Exchange(group, peers, _HELLO, place)
    if not communicator.is_lazy:
        has_met = hello.wait_for(peers)  # All have just connected over gloo, so none is late.
    else:
        if communicator.rank:
            store: Any = dist.distributed_c10d._get_default_store()
            _meet(communicator, hello, [0], store.timeout.total_seconds(), store)
        has_met = _meet(communicator, hello, peers, communicator.handling.connect_timeout_s)
    communicator.neighbours = []
    if not has_met:
        return
    # A peer that is killed now may reset its connection, and so destroy a message that is still unread.
    _Exchange(group, peers, _CONNECTED).wait_for(peers)
    places = {peer: tuple(received.tolist()) for peer, received in hello.received.items()}
    if gpu is not None and (twins := [peer for peer in peers if places[peer] == place]):
        communicator.neighbours = None
        raise dist.DistBackendError(
            f"NCCL error: invalid usage. Duplicate GPU detected : rank {communicator.rank} and rank "
            f"{twins[0]} both on CUDA device {gpu}"
        )
    communicator.neighbours = [peer for peer in peers if places[peer][0] == place[0]]


def _meet(
    communicator: Communicator,
    hello: _Exchange,
    peers: list[int],
    timeout_s: float | None,
    store: dist.Store | None = None,
) -> bool:
    """Wait for these peers, as a wait of the operation that is being issued. Return False after an abort.

    If NCCL would be waiting in a `store`, the wait fails at once when a peer has taken that with it.
    """
    if communicator.is_aborted:
        return False
    call, until_s = waits.local.thread.issuing, time.monotonic() + (timeout_s or math.inf)
    timeout = Timeout(timeout_s, timeout_s) if timeout_s else None
    wait = tap.observer.wait(call, timeout) if tap.observer and call else None
    try:
        if not hello.wait_for(peers, until_s):
            if store is not None and time.monotonic() < until_s:
                stores.require_alive(store)
            failures.sleep_until_aborted(communicator, until_s)
            if not communicator.is_aborted:
                communicator.abort()
                raise dist.DistBackendError(
                    f"[{communicator.rank}] is setting up NCCL communicator, but got error: wait timeout "
                    f"after {(timeout_s or 0) * 1000:.0f}ms"
                )
    except BaseException as error:
        if wait:
            wait.end("raised", error)
        raise
    if wait:
        wait.end("aborted" if communicator.is_aborted else "passed")
    return not communicator.is_aborted


def _place(rank: int, gpu: int | None) -> tuple[int, int]:
    """Return a number for this rank's host, and one for its GPU there.

    Launchers on one machine stand for several hosts. So do more ranks than there are GPUs.
    """
    local_rank = os.environ.get("LOCAL_RANK", "")
    first_rank = rank - int(local_rank) if local_rank.isdecimal() else 0
    host = socket.gethostname(), os.environ.get("NCCL_HOSTID"), os.environ.get(LAUNCHER_VARIABLE), first_rank
    device = None if gpu is None else ((rank - first_rank) // devices.count(), devices.name_of(gpu))
    return zlib.crc32(repr(host).encode()), zlib.crc32(repr(device).encode())


def disconnect(communicator: Communicator, group: dist.ProcessGroup) -> None:
    """Wait until each member on this host has destroyed or aborted the group too, or is gone.

    ncclCommDestroy joins NCCL's proxy thread, which serves these peers for as long as they are connected.
    Nothing times this wait.
    """
    neighbours, communicator.neighbours = communicator.neighbours, []
    if neighbours and waits_for_neighbours and not communicator.is_aborted:
        _Exchange(group, neighbours, _GOODBYE).wait_for(neighbours)
