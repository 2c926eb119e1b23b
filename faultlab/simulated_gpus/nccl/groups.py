"""Builds a gloo group wherever the program asks for NCCL, and gives it NCCL's name and default timeout."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from faultlab.c10d import backends
from faultlab.c10d.facts import DEFAULT_NCCL_TIMEOUT_S, release_of
from faultlab.c10d.taps import groups, stores
from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.protocol import events
from faultlab.protocol.plan import LAUNCHER_VARIABLE
from faultlab.simulated_gpus import devices, patching, unsupported
from faultlab.simulated_gpus.nccl import communicators, connections, failures
from faultlab.simulated_gpus.nccl.communicators import LONGEST_WAIT, Communicator, gloo_of
from faultlab.simulated_gpus.nccl.watchdog import end_process, watchdog

_DEFAULT_TIMEOUT = timedelta(seconds=DEFAULT_NCCL_TIMEOUT_S)
_ALIASES = "torch.distributed"
# In a group that has both backends, torch sends these calls to the CPU backend.
_ON_HOST = (
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list", "barrier", "monitored_barrier"),
)

_set_timeout = dist.ProcessGroupGloo._set_default_timeout  # without the tap
_bound_gpu: int | None = None  # `device_id` has bound the default group to this GPU, so barriers go to NCCL.


class ProcessGroupNCCL:
    """Stands in for the class that a CPU build lacks, so that programs can create its (ignored) options."""

    class NCCLConfig(SimpleNamespace):
        pass

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self._timeout = is_high_priority_stream, _DEFAULT_TIMEOUT
            self.config = ProcessGroupNCCL.NCCLConfig()

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        unsupported.refuse("a ProcessGroupNCCL that is built by hand")


def install() -> None:
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = _DEFAULT_TIMEOUT
    for module in (dist, c10d):
        vars(module).setdefault("ProcessGroupNCCL", ProcessGroupNCCL)
    for name, around in {
        "init_process_group": _init,
        "_new_process_group_helper": _build,
        "split_group": _split,
        "monitored_barrier": _monitored_barrier,
        "destroy_process_group": _with_host_group,
        "_abort_process_group": _with_host_group,
    }.items():
        patching.around(c10d, name, around, aliases_in=_ALIASES)
    for name in _ON_HOST:
        patching.around(c10d, name, _routing(getattr(c10d, name)), aliases_in=_ALIASES)
    for name in ("name", "_get_backend_name"):
        patching.answer(dist.ProcessGroup, name, _naming(getattr(dist.ProcessGroup, name)))
    for name in ("_get_object_coll_device", "_get_pg_default_device"):
        patching.answer(c10d, name, functools.partial(_device_for, on_behalf(getattr(c10d, name))))
    patching.around(dist.ProcessGroup, "shutdown", _shut_down)
    for owner, name in groups.TIMEOUT_SETTERS:
        if name in vars(owner):
            patching.around(owner, name, _change_timeout)


def _naming(original: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda group: "nccl" if group in communicators.of_group else original(group)


def _device_for(original: Callable[..., Any], group: object = None) -> Any:
    """Answer a library that asks torch where a group's tensors belong."""
    device, communicator = original(group), communicators.of_group.get(group or c10d._world.default_pg)
    return type(device)("cuda") if communicator and not communicator.host_name else device


def _init(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    global _bound_gpu
    gpu = _bound_gpu = devices.gpu_named(tap.argument(args, kwargs, 8, "device_id"))
    if gpu is not None:
        args, kwargs = tap.with_argument(args, kwargs, 8, "device_id", None)
        if tap.argument(args, kwargs, 0, "backend") is None:
            args, kwargs = tap.with_argument(args, kwargs, 0, "backend", "nccl")
        if devices.selected is None:
            devices.select(gpu)
    original(*args, **kwargs)


def _build(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Build a gloo group in place of an NCCL group, and register its communicator."""
    gpu = devices.gpu_named(tap.argument(args, kwargs, 9, "device_id"))
    args, kwargs = tap.with_argument(args, kwargs, 9, "device_id", None)
    asked = tap.argument(args, kwargs, 3, "backend")
    config = "cuda:nccl" if asked == "undefined" else str(asked) if ":" in asked else f"cuda:{asked}"
    on_gpu = next((part.removeprefix("cuda:") for part in config.split(",") if part.startswith("cuda:")), "")
    if (backend := backends.nccl_for(on_gpu, release_of(torch.__version__))) is None:
        return original(*args, **kwargs)
    if kwargs.get("enable_reconfigure"):
        unsupported.refuse("an NCCL group with `enable_reconfigure`")
    args, kwargs = tap.with_argument(args, kwargs, 3, "backend", dist.Backend("gloo"))
    args, kwargs = tap.with_argument(args, kwargs, 6, "backend_options", None)
    timeout = tap.argument(args, kwargs, 7, "timeout")
    args, kwargs = tap.with_argument(args, kwargs, 7, "timeout", min(timeout, LONGEST_WAIT))
    group, store = original(*args, **kwargs)
    if not isinstance(group, dist.ProcessGroup) or group in communicators.of_group:
        return group, store
    c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (asked, store), config
    handling = backends.ErrorHandling.from_environment(backend)
    communicator = communicators.of_group[group] = Communicator(
        weakref.ref(group), group.rank(), handling, timeout.total_seconds(), stores.place_of(store).address
    )
    if tap.observer and (view := groups.being_built()):
        tap.observer.emit(events.SimulatedNccl, group=view.n, backend=backend.name)
    if "cpu:" in config:
        communicator.host_name = _build_host_group(group, args, kwargs)
    _leave_timeout_to_watchdog(communicator, group)
    members = tap.argument(args, kwargs, 2, "global_ranks_in_group")
    communicator.global_rank = members[group.rank()] if members else group.rank()
    communicator.gpu = _bound_gpu if gpu is None else gpu
    communicator.is_lazy = backend.connects_lazily and communicator.gpu is None
    if not communicator.is_lazy:
        if communicator.gpu is None:
            communicator.gpu = _guess_gpu(communicator.global_rank)
        connections.connect(communicator, group, communicator.gpu)
    return group, store


def _guess_gpu(global_rank: int) -> int | None:
    """Choose a GPU as nccl2 does without `device_id`. It ignores the one that the program has selected."""
    if (local_rank := os.environ.get("LOCAL_RANK", "")).isdecimal():
        return int(local_rank) % devices.count()
    # A second command stands for another host, and the number of that host's GPUs is unknown.
    return global_rank % devices.count() if os.environ.get(LAUNCHER_VARIABLE, "0") == "0" else None


def _leave_timeout_to_watchdog(communicator: Communicator, group: dist.ProcessGroup) -> None:
    """Keep gloo from timing out, which would close its connections, and so fail a peer that is only late.

    A mixed group needs gloo's timeout for tensors on the host, and keeps it if a timeout is fatal anyway.
    """
    if not (communicator.host_name and communicator.is_watched and communicator.handling.ends_process):
        _set_timeout(gloo_of(group), LONGEST_WAIT)


def _change_timeout(original: Callable[..., None], subject: object, timeout: timedelta) -> None:
    if (group := communicators.group_of(subject)) is None:
        original(subject, timeout)
        return
    original(subject, min(timeout, LONGEST_WAIT))
    communicator = communicators.of_group[group]
    communicator.timeout_s = timeout.total_seconds()
    _leave_timeout_to_watchdog(communicator, group)


def _shut_down(original: Callable[[Any], None], group: dist.ProcessGroup) -> None:
    if communicator := communicators.of_group.get(group):
        failures.synchronize(communicator)
        if watchdog.is_ending:
            end_process()
        if (
            communicator.has_timed_out
            and communicator.handling.ends_process
            and connections.waits_for_neighbours
        ):
            watchdog.wait_for_end()  # NCCL joins the watchdog, which is about to end the process.
        communicator.is_closed = True
        communicators.forget(communicator)
        connections.disconnect(communicator, group)
    original(group)


def _build_host_group(group: dist.ProcessGroup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Build a second gloo group for the CPU backend of a mixed group, and return its name.

    Each backend orders its operations separately, and `async_save` relies on that.
    """
    name = f"{group.group_name}-cpu"
    args, kwargs = tap.with_argument(args, kwargs, 5, "group_name", name)
    args, kwargs = tap.with_argument(args, kwargs, 8, "pg_tag", name)
    host, _ = on_behalf(c10d._new_process_group_helper)(*args, **kwargs)
    ranks = tap.argument(args, kwargs, 2, "global_ranks_in_group") or range(group.size())
    c10d._world.pg_group_ranks[host] = {rank: index for index, rank in enumerate(ranks)}
    return name


def _host_group(group: object) -> dist.ProcessGroup | None:
    group = group or c10d._world.default_pg
    communicator = communicators.of_group.get(group) if isinstance(group, dist.ProcessGroup) else None
    if communicator is None or communicator.host_name is None:
        return None
    return next((host for host, name in c10d._world.pg_names.items() if name == communicator.host_name), None)


def _routing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that sends a call on a mixed group to its CPU backend, unless it names a GPU."""
    position = list(inspect.signature(function).parameters).index("group")

    def route(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names_gpu = kwargs.get("device_ids") or devices.gpu_named(kwargs.get("device")) is not None
        names_gpu = names_gpu or (_bound_gpu is not None and function.__name__ == "barrier")
        if not names_gpu and (host := _host_group(tap.argument(args, kwargs, position, "group"))):
            args, kwargs = tap.with_argument(args, kwargs, position, "group", host)
        return original(*args, **kwargs)

    return route


def _monitored_barrier(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Refuse an NCCL group. From 2.14 on, torch would accept it, because it serves the CPU here."""
    if (tap.argument(args, kwargs, 0, "group") or c10d._world.default_pg) in communicators.of_group:
        raise ValueError("monitored_barrier needs a GLOO group, and this one is NCCL's.")
    original(*args, **kwargs)


def _with_host_group(original: Callable[..., None], group: object = None) -> None:
    """Destroy or abort a group together with its host group. The default group takes all others with it."""
    if group is not None and group is not c10d._world.default_pg and (host := _host_group(group)):
        original(host)
    original(group)


def _split(
    original: Callable[..., Any],
    parent_pg: dist.ProcessGroup | None = None,
    split_ranks: list[list[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
    **kwargs: Any,
) -> Any:
    parent = parent_pg or c10d._get_default_group()
    if parent not in communicators.of_group or not split_ranks:
        return original(parent_pg, split_ranks, timeout, pg_options, group_desc, **kwargs)
    members = next((ranks for ranks in split_ranks if parent.rank() in ranks), None)
    if members is None:
        return None
    ranks = [dist.get_global_rank(parent, index) for index in members]
    backend = kwargs.get("backend") or dist.get_backend(parent)
    new_group = on_behalf(dist.new_group)
    return new_group(ranks, timeout, backend, use_local_synchronization=True, group_desc=group_desc)
