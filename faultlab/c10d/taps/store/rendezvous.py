"""Sees gloo's own store traffic, which never passes through Python.

Only a Python subclass of Store sees it, but a permanent proxy would extend the store's lifetime. So a proxy
replaces the PrefixStore's inner store only while gloo's constructor runs.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from faultlab.c10d import native
from faultlab.c10d.taps.store import relayed, stores
from faultlab.observe.observer import Observer, Timeout
from faultlab.protocol import events

_PREFIX_STORE_WORDS = 8  # vtable, counts, timeout, a std::string, the inner store


class _ProxyStore(dist.Store):
    """Stands between a PrefixStore and its inner store, and passes everything on."""

    def __init__(self, observer: Observer, outer: dist.Store, timeout: Timeout) -> None:
        super().__init__()
        self._observer, self._timeout, self._place = observer, timeout, stores.place_of(outer)
        self._inner = outer.underlying_store  # type: ignore[attr-defined]
        self._longest = timeout.duration

    def _pass(self, method: str, keys: list[str], *args: Any) -> Any:
        work = functools.partial(stores.unobserved(method), self._inner, *args)
        timeout = self._timeout if method == "wait" else None
        return stores.observe(self._observer, self._inner, method, keys, timeout, work)

    def set(self, key: str, value: Any) -> None:
        if self._observer.settings.relays_peers:
            value = relayed.published(self._observer, repr(self._place), key, value)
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
def watched(observer: Observer, store: dist.Store, timeout: Timeout) -> Iterator[dist.Store]:
    """Yields the store to build the group on. With a relay, a bare one is wrapped in a PrefixStore."""
    if (
        observer.settings.relays_peers
        and isinstance(store, dist.Store)
        and type(store) is not dist.PrefixStore
    ):
        store = dist.PrefixStore("", store)
    slot = _inner_slot(store) if type(store) is dist.PrefixStore else None
    if slot is None:
        observer.emit(events.UnseenRendezvous)
        relayed.missed(observer, "gloo's rendezvous could not be seen in this release of torch")
        yield store
        return
    proxy = _ProxyStore(observer, store, timeout)
    real, slot.value = slot.value, native.pointer_of(proxy)
    try:
        yield store
    finally:
        slot.value = real


def _inner_slot(store: dist.PrefixStore) -> ctypes.c_void_p | None:
    """The one word of the C++ object that points to the inner store. None if it is not recognised."""
    try:
        # Stale bytes in the string's unused buffer could look the same, so only the last word will do.
        address = native.pointer_of(store) + (_PREFIX_STORE_WORDS - 1) * native.WORD
        inner = store.underlying_store
        is_known = native.word(address) == native.pointer_of(inner) != 0
    except OSError:
        return None
    return ctypes.c_void_p.from_address(address) if is_known else None
