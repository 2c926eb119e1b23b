"""What each backend of torch.distributed does, and how NCCL's environment variables change that.

Other modules ask this table, and compare no names themselves. It imports no torch, so the checks can use it.
The facts about NCCL were read in the source of torch 2.14 to 2.16. docs/environment.md has their effects.
"""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """The defaults are those of a backend about which faultlab knows nothing."""

    name: str  # as `Backend.name()` returns it
    is_known: bool = False  # faultlab sees every wait on it.
    aborts_itself: bool = False  # torch's own abort() wakes its waiters.
    # A call only queues the operation on a stream. A lost peer raises nothing, a watchdog keeps the timeout,
    # tags are ignored, and destroying a group waits for its other members on the same host.
    is_queued: bool = False
    connects_lazily: bool = False  # Without `device_id`, the first operation connects, and has no timeout.
    always_returns_work: bool = True  # Even a blocking call has a Work, which torch then waits for.
    dumps_on_timeout: bool = False  # Its watchdog waits for debug dumps, and alerts the heartbeat monitors.


GLOO = Backend("gloo", is_known=True)
NCCL = Backend(
    "nccl",
    is_known=True,
    aborts_itself=True,
    is_queued=True,
    connects_lazily=True,
    always_returns_work=False,
    dumps_on_timeout=True,
)
NCCL2 = Backend("nccl2", is_known=True, aborts_itself=True, is_queued=True)
XCCL = Backend("xccl", aborts_itself=True)

TABLE = {backend.name: backend for backend in (GLOO, NCCL, NCCL2, XCCL)}


def named(name: str) -> Backend:
    return TABLE.get(name) or Backend(name)


def listed_in(names: str | None) -> list[Backend]:
    """Return the backends of a group, as a history lists them: "gloo,nccl"."""
    return [named(name) for name in names.split(",")] if names else []


def nccl_for(asked: str, release: tuple[int, ...]) -> Backend | None:
    """Return the backend that this release of torch builds for a name, if that is a name for NCCL."""
    if release < (2, 14):
        return NCCL if asked == "nccl" else None
    uses_nccl2 = os.environ.get("TORCH_DIST_USE_NCCL2")
    if release >= (2, 16):  # Its wheels are built without the older backend.
        return NCCL2 if asked in ("nccl", "nccl2") else None
    is_nccl2 = uses_nccl2 != "0" if release >= (2, 15) else uses_nccl2 == "1"
    return {"nccl": NCCL2 if is_nccl2 else NCCL, "nccl2": NCCL2, "nccl-legacy": NCCL}.get(asked)


DUMP_SLEEP_S = 60.0  # By default, NCCL's watchdog sleeps this long between a failure and its reaction.
_POLL_S = 1.0  # nccl2's watchdog looks at its operations this often.
_HEARTBEAT_TIMEOUT_S = 480
_NONBLOCKING_TIMEOUT_S = 1800


@dataclass(frozen=True)
class ErrorHandling:
    """What NCCL does once an operation has timed out. It reads these settings when a group is created."""

    backend: Backend
    is_blocking_wait: bool  # `Work.wait` raises at the timeout. There is no watchdog, and no monitor.
    aborts_group: bool
    ends_process: bool
    delay_s: float  # The watchdog does these two things only after this time.
    # So long after a timeout on any rank, the heartbeat monitor ends every rank, whatever it is doing.
    monitor_s: float | None
    connect_timeout_s: float | None  # Only a non-blocking communicator has one.

    @classmethod
    def from_environment(cls, backend: Backend) -> ErrorHandling:
        is_blocking_wait, mode = _flag("BLOCKING_WAIT", default=False), _number("ASYNC_ERROR_HANDLING", 3)
        dump_s = 4 * _number("WAIT_TIMEOUT_DUMP_MILSEC", round(DUMP_SLEEP_S * 1000 / 4)) / 1000
        has_monitor = backend.dumps_on_timeout and not is_blocking_wait
        has_monitor &= _flag("DUMP_ON_TIMEOUT", default=True) and _flag("ENABLE_MONITORING", default=True)
        connect_timeout_s = _number("NONBLOCKING_TIMEOUT", _NONBLOCKING_TIMEOUT_S)
        return cls(
            backend,
            is_blocking_wait,
            aborts_group=mode in (1, 2),
            ends_process=mode in (1, 3),
            delay_s=dump_s if backend.dumps_on_timeout else _POLL_S,
            monitor_s=_number("HEARTBEAT_TIMEOUT_SEC", _HEARTBEAT_TIMEOUT_S) if has_monitor else None,
            connect_timeout_s=connect_timeout_s if _flag("USE_COMM_NONBLOCKING", default=False) else None,
        )

    def has_timeout(self, *, is_blocking_call: bool, is_for_ddp: bool) -> bool:
        """Return whether anything times an operation. With blocking wait, only a wait on its Work does.

        DDP waits for a future, which is complete as soon as the operation has been queued.
        """
        has_work = self.backend.always_returns_work or not is_blocking_call
        return not self.is_blocking_wait or (has_work and not is_for_ddp)


def _setting(name: str) -> str:
    return os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", "")).strip().lower()


def _flag(name: str, *, default: bool) -> bool:
    return text in ("1", "y", "yes", "t", "true") if (text := _setting(name)) else default


def _number(name: str, default: int) -> int:
    return int(text) if (text := _setting(name)).isdecimal() else default
