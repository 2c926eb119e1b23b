"""Taps stores: where they are, their timeouts, and their traffic from Python and from gloo.

gloo's own traffic never passes through Python. Only a Python subclass of Store can see it, but a permanent
proxy would extend the store's lifetime. So a proxy replaces the inner store of the group's PrefixStore, only
while gloo's constructor runs.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from faultlab.c10d import native
from faultlab.c10d.facts import DEFAULT_STORE_TIMEOUT_S
from faultlab.c10d.taps import connections
from faultlab.c10d.taps.timeouts import cap_argument
from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import Observer, Timeout
from faultlab.protocol import events
from faultlab.system.sockets import accepts

T = TypeVar("T")

_POINTS = {
    "store.set": ("set", "compare_set", "multi_set", "append", "queue_push"),
    "store.get": ("get", "multi_get", "check", "queue_pop", "queue_len", "num_keys", "list_keys"),
    "store.add": ("add",),
    "store.wait": ("wait", "barrier"),
    "store.delete": ("delete_key",),
}
_POINT_OF = {method: point for point, methods in _POINTS.items() for method in methods}
_TIMEOUT_POSITION = {"wait": 1, "barrier": 2}
_PREFIX_STORE_WORDS = 8  # The vtable, the counts, the timeout, a std::string and the inner store.


@dataclass(frozen=True)
class Place:
    """Where a store's keys live."""

    kind: str
    address: str
    prefix: str = ""


_places: weakref.WeakKeyDictionary[dist.Store, Place] = weakref.WeakKeyDictionary()
_asked_s: dict[str, float] = {}  # The timeout that the program asked for, by the store's address.
_connecting: dict[int, int | None] = {}  # The port that each thread in a TCPStore's constructor connects to.
tcp_ports: set[int] = set()  # The ports of all TCPStores that this process has opened.
named_ports: set[int] = set()  # These include the stores whose constructor has not returned.


def install() -> None:
    connections.install()
    tap.patch(dist.TCPStore, "__init__", _open_tcp)
    tap.patch(dist.FileStore, "__init__", _open_file)
    tap.patch(dist.PrefixStore, "__init__", _open_prefix)
    tap.patch(dist.Store, "set_timeout", _set_timeout)
    tap.patch_present(dist.Store, ["clone"], _clone)
    for method in _POINT_OF:
        tap.patch_present(dist.Store, [method], functools.partial(_use, method))
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers["env"] = tap.wrapped(handlers["env"], _env_rendezvous)


def place_of(store: dist.Store) -> Place:
    """Return a store's place. One that C++ returns as a new Python object has lost its prefix."""
    if place := _places.get(store):
        return place
    root = store._underlying_non_prefix_store if isinstance(store, dist.PrefixStore) else store  # type: ignore[attr-defined]
    if isinstance(root, dist.TCPStore):
        return Place("TCPStore", str(root.port))
    if isinstance(root, dist.FileStore):
        return Place("FileStore", os.path.abspath(root.path))  # type: ignore[attr-defined]
    return Place(type(root).__name__, type(root).__name__)


def about_to_connect() -> set[int]:
    """Return the threads that merely sleep between two tries, since their server has come up meanwhile."""
    return {thread for thread, port in list(_connecting.items()) if port and accepts(port)}


def held_files() -> list[str]:
    """Return the paths of the FileStores that Python objects hold. They keep no descriptor to look for."""
    return sorted({place.address for place in list(_places.values()) if place.kind == "FileStore"})


def _observe(
    observer: Observer,
    store: dist.Store,
    method: str,
    keys: list[str],
    timeout: Timeout | None,
    work: Callable[[], T],
) -> T:
    """Make and record one call on `store`, whether it comes from Python or from gloo."""
    place = place_of(store)
    full = tuple(place.prefix + key for key in keys)
    call = observer.arrive(
        _POINT_OF[method],
        lambda: {"method": method, "keys": full, "store": place.address},
        key=(method, full, place.address),
        keys=full,
    )
    if call is None:
        return work()
    if timeout is None:
        store_s = store.timeout.total_seconds()  # type: ignore[attr-defined]
        timeout = Timeout(store_s, max(store_s, _asked_s.get(place.address, 0.0)))
    call.timeout, enclosing = timeout, observer.enclosing()
    if call.instead == "timeout" or (enclosing and enclosing.instead == "timeout"):
        observer.perform(call, lambda: _time_out(store))
    return observer.perform(call, work)


@functools.cache
def _untapped(method: str) -> Callable[..., Any]:
    return on_behalf(getattr(dist.Store, method).__wrapped__)  # type: ignore[no-any-return]


def require_alive(store: dist.Store) -> None:
    """Raise the store's own error if its server is gone. The call is not recorded."""
    _untapped("check")(store, ["faultlab/unused"])


def _time_out(store: dist.Store) -> None:
    _untapped("wait")(store, ["faultlab/injected-timeout"], timedelta(milliseconds=1))


def _use(method: str, observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    store, arguments = args[0], (args[1:], kwargs)
    timeout = None
    if method in _TIMEOUT_POSITION:
        timeout, arguments = cap_argument(observer, arguments, _TIMEOUT_POSITION[method])
    named = tap.argument(*arguments, 0, "key")
    if not isinstance(named, list | tuple):
        named = [] if named is None else [named]
    keys = [os.fsdecode(key) if isinstance(key, bytes) else str(key) for key in named]
    work = functools.partial(original, store, *arguments[0], **arguments[1])
    return _observe(observer, store, method, keys, timeout, work)


def _open_tcp(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    store = args[0]
    timeout, (args, kwargs) = cap_argument(observer, (args[1:], kwargs), 4, DEFAULT_STORE_TIMEOUT_S)
    names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")
    options = dict(zip((*names, "master_listen_fd", "use_libuv"), args, strict=False)) | kwargs
    if not {"host_name", "port"} <= options.keys():
        original(store, **options)  # torch will report the wrong arguments.
    hosted = bool(options.get("is_master"))

    def connect() -> None:
        settings = observer.settings
        confined = options if settings.passive else connections.confine(options, settings.store_port)
        _connecting[threading.get_native_id()] = None if hosted else options["port"]
        try:
            original(store, **connections.relay_store(observer, confined))
        finally:
            del _connecting[threading.get_native_id()]

    detail = {"store": str(options["port"]), "hosted": hosted}
    call = None if observer.enclosing() else observer.arrive("connect", detail.copy, key=repr(detail))
    if options["port"]:  # Record it now, because a host waits for its peers in the constructor.
        _announce_tcp_store(observer, options["port"], hosted, options.get("world_size"))
    if call:
        call.timeout = timeout
        observer.perform(call, connect)
    else:
        connect()
    tcp_ports.add(store.port)
    _asked_s[str(store.port)] = timeout.asked_s if timeout else 0.0
    if store.port != options["port"]:  # The system chose the port.
        _announce_tcp_store(observer, store.port, hosted, options.get("world_size"))
    _places[store] = place_of(store)


def _announce_tcp_store(observer: Observer, port: int, hosted: bool, world_size: int | None) -> None:
    named_ports.add(port)
    observer.emit(events.Store, kind="TCPStore", address=str(port), hosted=hosted, world_size=world_size)
    if observer.settings.aims_at_store:
        observer.ask("store", port=port, hosted=hosted)


def _open_file(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    path = tap.argument(args, kwargs, 1, "file_name")
    # Some programs make an empty file first, to get a name.
    if isinstance(path, str) and not (os.path.exists(path) and os.path.getsize(path)):
        observer.ask("store_file", path=os.path.abspath(path))
    connections.cannot_relay(
        observer, "it is a FileStore, which has no connection; use `store: external`", store=True
    )
    original(*args, **kwargs)
    place = _places[args[0]] = place_of(args[0])
    world_size = tap.argument(args, kwargs, 2, "world_size")
    observer.emit(events.Store, kind=place.kind, address=place.address, hosted=False, world_size=world_size)
    args[0].set_timeout(args[0].timeout)


def _open_prefix(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    inner = place_of(tap.argument(args, kwargs, 2, "store"))
    _places[args[0]] = replace(inner, prefix=f"{inner.prefix}{tap.argument(args, kwargs, 1, 'prefix')}/")


def _clone(observer: Observer, original: Callable[..., dist.Store], store: dist.Store) -> dist.Store:
    clone = original(store)
    _places[clone] = place_of(store)
    return clone


def _set_timeout(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    timeout, (args, kwargs) = cap_argument(observer, (args, kwargs), 1)
    original(*args, **kwargs)
    if timeout:
        _asked_s[place_of(args[0]).address] = timeout.asked_s


def _env_rendezvous(
    observer: Observer, original: Callable[..., Iterator[Any]], url: str, **kwargs: Any
) -> Iterator[Any]:
    """Turn `env://` into a FileStore if the scenario says `store: file`."""
    path = observer.settings.store_file
    if path is None:
        return original(url, **kwargs)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return iter([(dist.FileStore(path, world_size), rank, world_size)])


# gloo's rendezvous


class _ProxyStore(dist.Store):
    """Stands between a PrefixStore and its inner store, and passes every call on."""

    def __init__(self, observer: Observer, outer: dist.Store, timeout: Timeout) -> None:
        super().__init__()
        self._observer, self._timeout, self._place = observer, timeout, place_of(outer)
        self._inner = outer.underlying_store  # type: ignore[attr-defined]
        self._longest = timeout.duration

    def _pass(self, method: str, keys: list[str], *args: Any) -> Any:
        work = functools.partial(_untapped(method), self._inner, *args)
        timeout = self._timeout if method == "wait" else None
        return _observe(self._observer, self._inner, method, keys, timeout, work)

    def set(self, key: str, value: Any) -> None:
        if self._observer.settings.relays_peers:
            value = connections.relay_address(self._observer, repr(self._place), key, value)
        self._pass("set", [key], key, value)

    def get(self, key: str) -> Any:
        return self._pass("get", [key], key)

    def add(self, key: str, value: int) -> Any:
        return self._pass("add", [key], key, value)

    def check(self, keys: list[str]) -> Any:
        return self._pass("check", keys, keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._pass("wait", keys, keys, min(timeout or self._longest, self._longest))

    def multi_get(self, keys: list[str]) -> Any:
        return self._pass("multi_get", keys, keys)

    def has_extended_api(self) -> Any:
        return self._inner.has_extended_api()

    def clone(self) -> dist.Store:
        return self


@contextlib.contextmanager
def observing_rendezvous(observer: Observer, store: dist.Store, timeout: Timeout) -> Iterator[dist.Store]:
    """Yield the store to build a gloo group on. With a relay, a bare store is wrapped in a PrefixStore."""
    is_bare = isinstance(store, dist.Store) and type(store) is not dist.PrefixStore
    if is_bare and observer.settings.relays_peers:
        store = dist.PrefixStore("", store)
    slot = _inner_slot(store) if type(store) is dist.PrefixStore else None
    if slot is None:
        observer.emit(events.UnseenRendezvous)
        connections.cannot_relay(observer, "gloo's rendezvous could not be seen in this release of torch")
        yield store
        return
    proxy = _ProxyStore(observer, store, timeout)
    real, slot.value = slot.value, native.pointer_of(proxy)
    try:
        yield store
    finally:
        slot.value = real


def _inner_slot(store: dist.PrefixStore) -> ctypes.c_void_p | None:
    """Return the word of the C++ object that points to the inner store, or None if it is not recognised."""
    try:
        # Stale bytes in the string's unused buffer could look the same, so only the last word will do.
        address = native.pointer_of(store) + (_PREFIX_STORE_WORDS - 1) * native.WORD
        inner = store.underlying_store
        is_known = native.word(address) == native.pointer_of(inner) != 0
    except OSError:
        return None
    return ctypes.c_void_p.from_address(address) if is_known else None
