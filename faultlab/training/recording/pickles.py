"""Reads the structure of a pickle without importing or calling anything that it names."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

# With these, dill and cloudpickle rebuild a class that cannot be imported.
_CLASS_MAKERS = {("dill._dill", "_create_type"), ("cloudpickle.cloudpickle", "_make_skeleton_class")}


@dataclass(frozen=True)
class Storage:
    """A reference to a torch storage, whose bytes are elsewhere in the file."""

    kind: type
    key: str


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
    def module(self) -> str:
        return type(self).__module__

    @property
    def fields(self) -> dict[str, Any]:
        """Return the object's attributes."""
        return fields_in(self.state) or {}


def fields_in(state: Any) -> dict[str, Any] | None:
    """Return the attributes in an object's state, or None if the class has a state of its own design.

    The state of a class with slots is a pair of dicts, of which the first may be None.
    """
    parts = state if isinstance(state, tuple) and len(state) == 2 else (None, state)
    if not (isinstance(parts[0], dict | None) and isinstance(parts[1], dict)):
        return None
    fields = {**(parts[0] or {}), **parts[1]}
    return fields if all(isinstance(key, str) for key in fields) else None


class _Unpickler(pickle.Unpickler):
    storages: list[Storage]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 writes bytes in this way.
            return lambda text, _: text.encode("latin-1")
        if (module, name) == ("__builtin__", "bytes"):  # It writes empty bytes in this way.
            return lambda: b""
        if (module, name) in _CLASS_MAKERS:
            return lambda metaclass, name, *rest: _inert_class("__main__", name)
        return _inert_class(module, name)

    def persistent_load(self, identifier: Any) -> Any:
        if not (isinstance(identifier, tuple) and identifier[:1] == ("storage",)):
            return identifier
        self.storages.append(Storage(*identifier[1:3]))
        return self.storages[-1]


@functools.cache
def _inert_class(module: str, name: str) -> type[Inert]:
    return type(name, (Inert,), {"__module__": module})


def load(file: IO[bytes], storages: list[Storage] | None = None) -> Any:
    """Load a pickle, with an `Inert` in place of each object.

    A torch storage becomes a `Storage`, and is appended to `storages`.
    """
    unpickler = _Unpickler(file)
    unpickler.storages = [] if storages is None else storages
    return unpickler.load()
