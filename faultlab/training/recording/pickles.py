"""Reads the structure of a pickle without importing or calling anything that it names."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable
from typing import IO, Any


class Inert:
    """A stand-in for an object of any class, which keeps what that object would have been built from."""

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
        """Return the name of the class or function, without its module."""
        return type(self).__name__

    @property
    def fields(self) -> dict[str, Any]:
        """Return the object's attributes. The state of a class with slots is a pair of dicts."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class _Unpickler(pickle.Unpickler):
    storages: list[tuple[Any, ...]]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 writes bytes in this way.
            return lambda text, _: text.encode("latin-1")
        return _inert_class(name)

    def persistent_load(self, identifier: Any) -> Any:
        self.storages.append(identifier)
        return identifier


@functools.cache
def _inert_class(name: str) -> type[Inert]:
    return type(name, (Inert,), {})


def load(file: IO[bytes], storages: list[tuple[Any, ...]] | None = None) -> Any:
    """Load a pickle, with an `Inert` in place of each object.

    A torch storage becomes a tuple ("storage", class, key, device, size), and is appended to `storages`.
    """
    unpickler = _Unpickler(file)
    unpickler.storages = [] if storages is None else storages
    return unpickler.load()
