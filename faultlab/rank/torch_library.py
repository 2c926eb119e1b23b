"""Implements `observe.library` for torch.distributed, from the taps, recovery and the simulated GPUs."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from faultlab.c10d import census, holders, native, taps
from faultlab.c10d.facts import NCCL_THREAD_PREFIX
from faultlab.c10d.taps import (
    aborts,
    connections,
    groups,
    operators,
    readback,
    rendezvous,
    stores,
    streams,
    unobserved,
    waits,
)
from faultlab.observe import library, tap
from faultlab.observe.library import Abortable, Library, Threads
from faultlab.observe.observer import ObservedCall, Observer
from faultlab.protocol import events
from faultlab.protocol.events import Census
from faultlab.protocol.plan import GPUS_VARIABLE
from faultlab.training.recording import digests


@contextlib.contextmanager
def _recovery_left_unimported() -> Iterator[None]:
    """Let the block import modules of `faultlab.recovery` without running the package's `__init__`.

    That loads the watchdog and, on an unknown build, changes `Work.wait`. Only the program may cause this.
    """
    name = "faultlab.recovery"
    with contextlib.ExitStack() as stack:
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
            stack.callback(sys.modules.pop, name)
        yield


with _recovery_left_unimported():
    from faultlab.recovery import aborting, teardown


@tap.installer
def install(when_imported: Callable[[str, Callable[[], None]], None]) -> None:
    """Install the taps. `when_imported(module, callback)` calls back once that module has been imported."""

    def after_import(module: str, install_more: Callable[[], None]) -> None:
        when_imported(module, tap.installer(install_more))

    if GPUS_VARIABLE in os.environ:
        with _recovery_left_unimported():
            from faultlab import simulated_gpus  # Other runs do not pay for this import.
        simulated_gpus.install(after_import)
    taps.install(digests.of_tensors)
    aborting.listeners.append(aborts.note_recovery_abort)
    after_import(taps.COMPILER_RULES, taps.hide_from_compiler)
    after_import(unobserved.CHECKPOINT_PROCESS, unobserved.tap_checkpoint_process)
    after_import(rendezvous.MODULE, rendezvous.install)
    library.current = _Torch(after_import)


class _Torch(Library):
    is_loaded = True

    def __init__(self, after_import: Callable[[str, Callable[[], None]], None]) -> None:
        self._after_import = after_import
        self._torn_down: list[list[str]] = []  # After a teardown, this holds what remained.
        self._content_of: Callable[[str], object] | None = None
        teardown.listeners.append(self._torn_down.append)

    def census(self, *, name_holders: bool = False) -> Census:
        """Take the census. After a clean teardown, the Python objects that are left have no native parts."""
        return Census() if self._torn_down == [[]] else _take_census(name_holders=name_holders)

    def store_files(self) -> list[str]:
        return stores.held_files()

    def store_ports(self) -> list[int]:
        return list(stores.named_ports)

    def in_flight(self) -> list[ObservedCall]:
        return waits.in_flight()

    def leaving(self, *, shuts_down: bool) -> None:
        readback.finish(shuts_down=shuts_down)
        streams.poll_before_exit(shuts_down=shuts_down)
        if shuts_down and not dist.is_initialized():
            # torch itself often keeps a destroyed group alive, and a worker that takes the GIL during the
            # shutdown aborts the process. The program has done its part, and the taps make that more likely.
            census.wait_for_idle_workers()

    def catch_up(self) -> None:
        readback.catch_up()

    def record_at_stop(self) -> None:
        from faultlab.training.recording import weights

        weights.record_at_stop()
        readback.catch_up()

    def group_timeouts_s(self) -> list[float]:
        # Only weak references are copied: this thread must not become the last owner of a group.
        views = groups.views.data.copy().values()  # type: ignore[attr-defined]
        return [view.timeout.seconds for view in views]

    @tap.installer
    def tap_state(self) -> None:
        # Other runs do not pay for these.
        from faultlab.training.recording import batches, casts, contents, restores, snapshots, weights

        for recording in (casts, weights, snapshots, restores):
            recording.install()
        batches.install(self._after_import)
        self._content_of = contents.of_path

    def record_content(self, observer: Observer, write: ObservedCall, path: str) -> None:
        if self._content_of and (content := self._content_of(path)):
            observer.emit(events.FileContent, call=write.n, **vars(content))

    def threads(self, *, find_waiting: bool) -> Threads:
        # NCCL's threads include a watchdog, which has timers of its own.
        names = census.native_thread_ids()
        serving = [tid for tid, name in names.items() if not name.startswith(NCCL_THREAD_PREFIX)]
        waiting = native.threads_waiting_indefinitely() if find_waiting else ()
        watchdog = operators.backend.watchdog()
        return Threads(tuple(serving), tuple(stores.about_to_connect()), tuple(waiting), watchdog)

    def note_timeout(self, store: str) -> None:
        operators.backend.note_timeout(store)

    def abortable(self, call: ObservedCall | None, *, scope: str, via: str) -> Abortable | None:
        found: Any = waits.work_of(call) if scope == "work" else groups.group_of(call.group if call else None)
        if found is None:
            return None
        return Abortable(
            groups.view_of(found), lambda: found.abort() if via == "torch" else aborting.abort(found)
        )

    def exit_after_teardown(self, code: int, grace_s: float, report: Callable[[list[str]], None]) -> NoReturn:
        teardown.exit_after_teardown(code, grace_s, report)


def _take_census(*, name_holders: bool) -> Census:
    """Return the fields of a `leaving` event, without changing the lifetime of any object."""
    threads = census.native_threads()
    ends = [ports for fd in census.sockets() if (ports := _ports(fd))] if threads or stores.tcp_ports else []
    connected = sorted(stores.tcp_ports & {port for ports in ends for port in ports})
    held = [f"TCPStore on port {port}" for port in connected]
    held += [f"FileStore {path}" for path in stores.held_files()]
    if not threads and dist.is_initialized():  # A new thread may not have named itself yet.
        threads = ["the default group's"]
    return Census(
        threads=threads,
        sockets=len(ends) if threads else sum(1 for ports in ends if ports & stores.tcp_ports),
        stores=held,
        holders=holders.holders() if name_holders and (threads or held) else [],
    )


def _ports(fd: int) -> set[int]:
    """Return a TCP socket's own port and its peer's."""
    ports = census.port_at(fd, "getsockname"), census.port_at(fd, "getpeername")
    return {connections.real_port(port) for port in ports if port is not None}


def can_destroy() -> bool:
    """Return whether there is a group that can be destroyed without blocking on an operation in flight."""
    return dist.is_initialized() and not waits.in_flight()


def destroy_groups() -> None:
    """Destroy the groups after a test function. This is faultlab's doing, so no peer may hold it up."""
    operators.backend.stop_waiting_for_peers()
    dist.destroy_process_group()
