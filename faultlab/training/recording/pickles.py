"""Reads the structure of a pickle without importing or calling anything that it names."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable
from typing import IO, Any


class Inert:
    """Stands for an object of any class, and keeps what it would have been built from."""

    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Inert:
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, kwargs
        return self

    def __call__(self, *args: Any) -> Inert:
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))

    @property
    def name(self) -> str:
        """Of the class or function, without its module."""
        return type(self).__name__

    @property
    def fields(self) -> dict[str, Any]:
        """A class with slots has a pair of dicts as its state."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class _Unpickler(pickle.Unpickler):
    storages: list[tuple[Any, ...]]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, _: text.encode("latin-1")
        return _inert_class(name)

    def persistent_load(self, identifier: Any) -> Any:
        self.storages.append(identifier)
        return identifier


@functools.cache
def _inert_class(name: str) -> type[Inert]:
    return type(name, (Inert,), {})


def load(file: IO[bytes], storages: list[tuple[Any, ...]] | None = None) -> Any:
    """A storage of torch's is a tuple ("storage", class, key, device, size). Each is added to `storages`."""
    unpickler = _Unpickler(file)
    unpickler.storages = [] if storages is None else storages
    return unpickler.load()
