"""Taps the life cycle of groups: init, new_group, reconfigure and destroy, also for groups built by hand.

A public call such as `new_group` is a point, at which faults can fire. The group itself is announced lower
down, where torch builds it, and gets a `GroupView`. The other taps look that view up in `views`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d

from faultlab.c10d import backends
from faultlab.c10d.facts import DEFAULT_GROUP_TIMEOUT_S
from faultlab.c10d.taps import connections, stores, unobserved
from faultlab.c10d.taps.timeouts import cap_argument
from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import Detail, GroupView, ObservedCall, Observer, Timeout
from faultlab.protocol import events
from faultlab.protocol.points import BUILD_GROUP

# The keys are groups and their backends.
views: weakref.WeakKeyDictionary[object, GroupView] = weakref.WeakKeyDictionary()
_places: weakref.WeakKeyDictionary[GroupView, stores.Place] = weakref.WeakKeyDictionary()  # of its keys


TIMEOUT_SETTERS = [
    (owner, name)
    for owner in (native.ProcessGroup, native.Backend, native.ProcessGroupGloo)
    for name in ("set_timeout", "_set_default_timeout")
]


class _Local(threading.local):
    building: GroupView | None = None  # The group that torch is making in this thread.


_local = _Local()


def install() -> None:
    for name, around in (
        ("init_process_group", _init),
        ("new_group", _new_group),
        ("destroy_process_group", _destroy),
        ("_new_process_group_helper", _build),
    ):
        tap.patch(distributed_c10d, name, around, aliases_in="torch.distributed")
    announcing = functools.partial(_announcing_rank, of_gloo=False)
    tap.replace(distributed_c10d, "init_process_group", announcing, aliases_in="torch.distributed")
    if hasattr(distributed_c10d, "shrink_group"):  # It exists from torch 2.10 on.
        tap.patch(distributed_c10d, "shrink_group", _shrink, aliases_in="torch.distributed")
    else:
        tap.note_missing(distributed_c10d, "shrink_group")
    tap.patch_present(native.ProcessGroup, ["split_group"], _split)
    tap.patch(native.ProcessGroupGloo, "__init__", _build_gloo)
    tap.replace(native.ProcessGroupGloo, "__init__", functools.partial(_announcing_rank, of_gloo=True))
    tap.patch(native.ProcessGroup, "_register_backend", _register_backend)
    tap.patch(native.ProcessGroup, "_get_backend", _get_backend)
    for owner, name in TIMEOUT_SETTERS:
        tap.patch_present(owner, [name], _set_timeout)
    if hasattr(native, "ProcessGroupNCCL"):  # Only a CUDA build has this class.
        for name in {"_set_default_timeout"} & vars(native.ProcessGroupNCCL).keys():
            tap.patch(native.ProcessGroupNCCL, name, _set_timeout)
    for owner in (native.ProcessGroup, native.Backend):
        tap.patch_present(owner, ["reconfigure"], _reconfigure)


def being_built() -> GroupView | None:
    return _local.building


def view_of(group: object) -> GroupView | None:
    """Return the view of a group. As in torch, None stands for the default group."""
    with contextlib.suppress(TypeError):
        return views.get(dist.group.WORLD if group is None else group)
    return None


def group_of(view: GroupView | None) -> object | None:
    """Return the live group behind a view, or the default group if there is no view."""
    if view is None:
        return dist.group.WORLD
    found = (group for group, other in list(views.items()) if other is view)
    return next((group for group in found if isinstance(group, native.ProcessGroup)), None)


def _timeout(observer: Observer, given: object) -> Timeout:
    return observer.capped(given.total_seconds() if isinstance(given, timedelta) else DEFAULT_GROUP_TIMEOUT_S)


def _perform(
    observer: Observer, call: ObservedCall | None, timeout: Timeout | None, work: Callable[[], Any]
) -> Any:
    if call is None:
        return work()
    if call.instead == "skip":
        return None
    call.timeout = timeout
    result = observer.perform(call, work)
    if call.instead == "timeout":
        reason = f"this {call.op} waited for no other rank, so it could not time out"
        observer.emit(events.Blind, reason=reason)
    return result


def _given_or_set(given: object, variable: str) -> int | None:
    if isinstance(given, int) and given >= 0:
        return given
    return int(os.environ[variable]) if os.environ.get(variable, "").isdigit() else None


def _announcing_rank(init: Callable[..., None], *, of_gloo: bool) -> Callable[..., None]:
    """Wrap `init` to report the rank first. Unlike a tap, this works before the process is observed."""

    def announce(*args: Any, **kwargs: Any) -> None:
        if of_gloo:
            rank, world_size = tap.argument(args, kwargs, 2, "rank"), tap.argument(args, kwargs, 3, "size")
        else:
            rank = _given_or_set(tap.argument(args, kwargs, 4, "rank"), "RANK")
            world_size = _given_or_set(tap.argument(args, kwargs, 3, "world_size"), "WORLD_SIZE")
        if isinstance(rank, int) and isinstance(world_size, int):
            tap.report_rank(rank, world_size)
        on_behalf(init)(*args, **kwargs)

    return functools.wraps(init)(tap.guarded(announce, init))


def _init(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    world_size = _given_or_set(tap.argument(args, kwargs, 3, "world_size"), "WORLD_SIZE")
    everyone = GroupView(-1, tuple(range(world_size or 0)), _timeout(observer, None))
    timeout = tap.argument(args, kwargs, 2, "timeout")
    detail: Detail = {"world_size": world_size, "default_timeout": timeout is None}
    call = observer.arrive("init", detail.copy, key=tuple(detail.values()), group=everyone)
    _perform(observer, call, _timeout(observer, timeout), lambda: original(*args, **kwargs))


def _new_group(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        given = tap.argument(args, kwargs, 0, "ranks")
        ranks = tuple(range(dist.get_world_size()) if given is None else sorted(map(int, list(given[:]))))
    except (TypeError, ValueError):
        return original(*args, **kwargs)  # The group is still seen if it is ever built.
    timeout = tap.argument(args, kwargs, 1, "timeout")
    is_local = bool(tap.argument(args, kwargs, 4, "use_local_synchronization"))
    members = GroupView(-1, ranks, _timeout(observer, timeout))
    work = functools.partial(original, *args, **kwargs)
    return _make(observer, members, work, is_local=is_local, has_default=timeout is None)


def _destroy(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    error, view = sys.exc_info()[1], view_of(tap.argument(args, kwargs, 0, "group"))
    # In a `finally`, this is the error that is on its way out.
    detail = {"after_error": type(error).__name__} if isinstance(error, Exception) else {}
    del error
    call = observer.arrive("destroy", detail.copy, key=tuple(detail.values()), group=view)
    _perform(observer, call, None, lambda: original(*args, **kwargs))


def _announce(
    observer: Observer, store: dist.Store, name: str, index: int, ranks: tuple[int, ...], timeout: Timeout
) -> GroupView:
    return _announce_at(observer, stores.place_of(store), name, index, ranks, timeout)


def _announce_at(
    observer: Observer, place: stores.Place, name: str, index: int, ranks: tuple[int, ...], timeout: Timeout
) -> GroupView:
    enclosing = observer.enclosing()
    n = observer.emit(
        events.Group,
        name=name,
        store=place.address,
        prefix=place.prefix + name,
        index=index,
        size=len(ranks),
        ranks=ranks,
        timeout=timeout.seconds,
        asked=timeout.asked_s,
        call=enclosing.n if enclosing else None,
        torch=str(torch.__version__),
    )
    view = GroupView(n, ranks, timeout)
    _places[view] = dataclasses.replace(place, prefix=f"{place.prefix}{name}/")
    return view


def _build(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tap the helper that makes every group that torch manages, whatever its backend."""
    names = ("group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name")
    size, index, ranks, _, store, name = (tap.argument(args, kwargs, *named) for named in enumerate(names))
    if index is None:  # This rank is not a member.
        return original(*args, **kwargs)
    if not ranks:
        tap.report_rank(index, size)
    timeout = _timeout(observer, tap.argument(args, kwargs, 7, "timeout"))
    _, (args, kwargs) = cap_argument(observer, (args, kwargs), 7)
    view = _announce(observer, store, str(name), int(index), tuple(map(int, ranks or range(size))), timeout)
    _local.building = view
    try:
        result = original(*args, **kwargs)
    finally:
        _local.building = None
    _ready(observer, result[0], view)
    return result


def _ready(observer: Observer, group: Any, view: GroupView) -> None:
    """Record the backends that really run a group's operations, whatever name they are registered under."""
    views[group] = view
    if isinstance(group, native.Backend):
        names = {group.name()}
    elif not isinstance(group, native.ProcessGroup):  # MPI gives no group to a rank that is not a member.
        names = set()
    elif unobserved.extends(type(group), native.ProcessGroup):
        names = {type(group).__name__}
    else:
        names = _note_backends(group, view)
    is_blocking_wait = backends.ErrorHandling.from_environment(backends.NCCL).is_blocking_wait
    observer.emit(
        events.GroupReady,
        group=view.n,
        backend=",".join(sorted(names)) or None,
        blocking_wait=is_blocking_wait or None,
    )


def _note_backends(group: Any, view: GroupView) -> set[str]:
    """Tell the view what the group's backends do, and return their names."""
    by_device = {
        device.type: backends.named(group._get_backend(device).name()) for device in group._device_types
    }
    view.backends = {} if set(by_device.values()) == {backends.GLOO} else by_device
    if queued := next((backend for backend in by_device.values() if backend.is_queued), None):
        view.handling = backends.ErrorHandling.from_environment(queued)
        is_lazy = queued.connects_lazily and group.bound_device_id is None
        view.connected = set() if is_lazy and view.handling.connect_timeout_s is None else None
    return {backend.name for backend in by_device.values()}


def _make(
    observer: Observer, members: GroupView, work: Callable[[], Any], is_local: bool, has_default: bool = False
) -> Any:
    """Make a group at the point `new_group`. If it `is_local`, only its members need to make the call."""
    detail: Detail = {"ranks": members.ranks, "local": is_local, "default_timeout": has_default}
    call = observer.arrive("new_group", detail.copy, key=tuple(detail.values()), group=members)
    return _perform(observer, call, members.timeout, work)


def _split(
    observer: Observer, original: Callable[..., Any], parent: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Tap `split_group`. C++ builds that group, so no other tap sees it or its rendezvous."""
    source, given = views.get(parent), tap.argument(args, kwargs, 0, "ranks")
    if not (source and isinstance(given, Sequence) and all(i in range(len(source.ranks)) for i in given)):
        return original(parent, *args, **kwargs)  # torch will report the wrong arguments.
    timeout, (args, kwargs) = cap_argument(observer, (args, kwargs), 1)
    indices = sorted(given)
    members = GroupView(-1, tuple(source.ranks[index] for index in indices), timeout or source.timeout)

    def split() -> Any:
        if parent.rank() not in indices:
            return original(parent, *args, **kwargs)
        name = f"{parent.group_name}:split:{indices}"
        index = indices.index(parent.rank())
        view = _announce(observer, parent.get_group_store(), name, index, members.ranks, members.timeout)
        observer.emit(events.UnseenRendezvous)
        connections.cannot_relay(observer, "the connections of a group from split_group cannot be relayed")
        group = original(parent, *args, **kwargs)
        _ready(observer, group, view)
        return group

    return _make(observer, members, split, is_local=True)


def _shrink(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    source = view_of(tap.argument(args, kwargs, 1, "group"))
    excluded = tap.argument(args, kwargs, 0, "ranks_to_exclude")
    if not (source and isinstance(excluded, Sequence)):
        return original(*args, **kwargs)  # torch will report the wrong arguments.
    members = GroupView(-1, tuple(rank for rank in source.ranks if rank not in excluded), source.timeout)

    def shrink() -> Any:
        group = original(*args, **kwargs)
        store, name = group.get_group_store(), group.group_name
        view = _announce(observer, store, name, group.rank(), members.ranks, members.timeout)
        _ready(observer, group, view)
        return group

    return _make(observer, members, shrink, is_local=True)


def _reconfigure(observer: Observer, original: Callable[..., Any], group: Any, opts: Any) -> Any:
    """Tap `reconfigure`, which gives a live group other members. The history gets a new group for them."""
    source, own = views.get(group), on_behalf(group.get_reconfigure_handle)()
    handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)  # gloo sorts a set.
    if source is None or own not in handles:
        return original(group, opts)  # torch will report the wrong arguments.
    members = GroupView(-1, _first_numbers(handles), source.timeout)
    timeout = _timeout(observer, opts.timeout) if opts.timeout else source.timeout
    opts.timeout = timeout.duration

    def reconfigure() -> Any:
        place, name = _places[source], f"reconfigure/{opts.uuid}"
        view = _announce_at(observer, place, name, handles.index(own), members.ranks, members.timeout)
        _places[view] = place
        # A handle holds the store's address, so gloo would not know its own behind a proxy for the store.
        observer.emit(events.UnseenRendezvous)
        connections.cannot_relay(observer, "the connections of a reconfigured group cannot be relayed")
        work = original(group, opts)
        _ready(observer, group, view)
        return work

    detail: Detail = {"ranks": members.ranks}
    call = observer.arrive("reconfigure", detail.copy, key=members.ranks, group=members)
    return _perform(observer, call, timeout, reconfigure)


def _first_numbers(handles: list[str]) -> tuple[int, ...]:
    """Return each member's rank at its init. gloo's handle is `gloo:RANK:UUID:FIRST_RANK:STORE`."""
    found = (re.match(r"gloo:\d+:-?\d+:(\d+):", handle) for handle in handles)
    return tuple(int(match[1]) if match else index for index, match in enumerate(found))


def _build_gloo(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    work = functools.partial(_connect_gloo, observer, original, args, kwargs)
    if not (_local.building or observer.enclosing()) and (call := observer.arrive(BUILD_GROUP)):
        observer.perform(call, work, waits=False)
    else:
        work()


def _connect_gloo(
    observer: Observer, original: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    names = ("store", "rank", "size", "options")
    store, index, size, options = (tap.argument(args, kwargs, *named) for named in enumerate(names, 1))
    if hasattr(options, "_timeout"):
        timeout = _timeout(observer, options._timeout)
        options._timeout = timeout.duration
    else:
        timeout = _timeout(observer, tap.argument(args, kwargs, 4, "timeout"))
        _, (args, kwargs) = cap_argument(observer, (args, kwargs), 4, DEFAULT_GROUP_TIMEOUT_S)
    view = _local.building or _announce(observer, store, "", index, tuple(range(size)), timeout)
    with stores.observing_rendezvous(observer, store, view.timeout) as watched:
        args, kwargs = tap.with_argument(args, kwargs, 1, "store", watched)
        original(*args, **kwargs)
    views[args[0]] = view
    if view is not _local.building:
        observer.emit(events.GroupReady, group=view.n, backend="gloo")


def _register_backend(
    observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    original(*args, **kwargs)
    connections.note_backend(observer, tap.argument(args, kwargs, 2, "backend_type").name)
    backend = tap.argument(args, kwargs, 3, "backend")
    if backend is not None and backend in views:
        views[args[0]] = views[backend]
        if not _local.building:
            _note_backends(args[0], views[backend])
    # The backend was built by hand.
    elif backend is not None and not _local.building and backends.named(backend.name()) is not backends.GLOO:
        observer.emit(events.Transport, name=backend.name())


def _get_backend(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    backend = original(*args, **kwargs)
    if args[0] in views:
        views[backend] = views[args[0]]
    return backend


def _set_timeout(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    timeout, (args, kwargs) = cap_argument(observer, (args, kwargs), 1)
    original(*args, **kwargs)
    if timeout and args[0] in views:
        views[args[0]].timeout = timeout
