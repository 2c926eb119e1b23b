"""Finds the tensors and numbers in the objects that `pickles` has loaded.

An object is recognized by the function that would have rebuilt it. Any other object is walked field by field,
so its numbers and tensors are found whatever its class. Strings are left out.

A library's private fields, such as the cached hash of a DeviceMesh, are not the job's state, so only the
tensors in them count. That does not apply to a class with a `state_dict` method, which exists to hold state.
"""

from __future__ import annotations

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy

from faultlab.observe import sites
from faultlab.training.recording import digests, pickles
from faultlab.training.recording.entries import Entries, item_bytes, join
from faultlab.training.recording.pickles import Inert, Storage
from faultlab.training.recording.spans import Span

if TYPE_CHECKING:
    from numpy.typing import NDArray

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # This number begins torch.save's format from before zip files.
_LONGEST_LISTED = 16  # A longer list of numbers becomes a single entry.
_STORAGE_DTYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "UntypedStorage": "uint8",
    "QInt8Storage": "qint8",
    "QUInt8Storage": "quint8",
    "QInt32Storage": "qint32",
}
_QUANTIZED = {"qint8": "i1", "quint8": "u1", "qint32": "i4"}  # Other types pack several numbers into a byte.

Storages = Callable[[str], Span]  # returns the bytes of a storage, given torch's key for it


def read_legacy(span: Span, file: IO[bytes]) -> tuple[Any, Storages, int]:
    """Read torch.save's format from before zip files, in which `pickle` still writes each storage.

    `file` is a stream of `span`, just past `LEGACY_MAGIC`. Return the value, its storages and where they end.
    """
    named: list[Storage] = []
    _, _, value, keys = (pickles.load(file, named) for _ in range(4))
    kinds, storages = {storage.key: storage.kind for storage in named}, {}
    start = file.tell()
    for key in keys:
        size = int.from_bytes(span.at(start, 8), "little") * item_bytes(_dtype_of(kinds[key]))
        storages[key] = span.part(start + 8, size)
        start += 8 + size
    return value, storages.__getitem__, start


def add_array(entries: Entries, name: str, span: Span, dtype: Any, shape: Any, *, is_fortran: bool) -> None:
    """Add a NumPy array, unless it holds strings or dates."""
    if dtype.kind in "SUM":
        return
    chunks: Iterator[Any] = span.chunks()
    if is_fortran or not dtype.isnative:
        array = numpy.ndarray(shape, dtype, span.stream().read(), order="F" if is_fortran else "C")
        chunks = digests.chunks_of(array.astype(dtype.newbyteorder("="), copy=False))
    entries.tensor(name, dtype.name, shape, chunks)


class Walker:
    """Walks one loaded value. `read_nested(span, name)` reads any bytes in it, which may be a file."""

    def __init__(
        self, entries: Entries, read_nested: Callable[[Span, str], object], storages: Storages | None = None
    ) -> None:
        self._entries, self._read_nested = entries, read_nested
        self._storages = storages or dict[str, Span]().__getitem__
        self._inside: set[int] = set()  # the containers that are being walked, which may form a cycle
        self._is_private = False

    def walk(self, value: Any, name: str) -> None:
        if isinstance(value, int | float):
            if not self._is_private:
                self._entries.number(name, value)
        elif isinstance(value, bytes | bytearray):
            if value and not self._is_private:
                self._read_nested(Span.of_bytes(bytes(value)), name)
        elif (
            isinstance(value, dict | list | tuple | set | frozenset | Inert | Storage)
            and id(value) not in self._inside
        ):
            self._inside.add(id(value))
            try:
                self._container(value, name)
            except EOFError:  # The file is damaged.
                raise
            except Exception:  # A known function may have other arguments in another release.
                self._entries.unreadable(name)
            finally:
                self._inside.remove(id(value))

    def _with_privacy(self, *, is_private: bool) -> Walker:
        walker = copy.copy(self)
        walker._is_private = is_private
        return walker

    def _container(self, value: Any, name: str) -> None:
        if _is_storage(value):
            dtype, span = self._storage(value)
            self._entries.tensor(name, dtype, [span.size // item_bytes(dtype)], span.chunks())
        elif isinstance(value, Inert):
            self._object(value, name)
        elif isinstance(value, dict):
            for position, (key, item) in enumerate(value.items()):
                if isinstance(key, str) and key.startswith("/"):  # Each run has its own folders.
                    key = f"{position}:{key.rpartition('/')[2]}"
                self.walk(item, join(name, key if _is_plain(key) else position))
        elif isinstance(value, set | frozenset):
            self._set([item for item in value if not isinstance(item, str)], name, is_empty=not value)
        elif len(value) > _LONGEST_LISTED and all(isinstance(item, int | float) for item in value):
            if not self._is_private:
                self._entries.numbers(name, value)
        else:
            for position, item in enumerate(value):
                self.walk(item, join(name, position))

    def _set(self, items: list[Any], name: str, *, is_empty: bool) -> None:
        if self._is_private or not (items or is_empty):
            return
        if all(isinstance(item, int | float) for item in items):
            self._entries.numbers(name, sorted(items))
        elif all(map(_is_plain, items)):
            digest = digests.of_bytes(repr(sorted(map(repr, items))).encode())
            self._entries.text(name, f"{len(items)} items with digest {digest}")
        else:  # Objects have no order that would be the same in another process.
            self._entries.unreadable(name)

    def _object(self, value: Inert, name: str) -> None:
        args, package = value.args, value.module.partition(".")[0]
        if package == "torch" and value.name.startswith("_rebuild"):
            self._torch_object(value, name)
        elif package == "numpy" and value.name in ("_reconstruct", "_frombuffer", "scalar"):
            self._numpy_object(value, name)
        elif package in ("builtins", "__builtin__") and value.name in ("set", "frozenset"):
            self.walk(frozenset(*args), name)
        elif package in ("decimal", "fractions"):
            self._entries.text(name, "/".join(map(str, args)))
        elif package != "datetime" or value.name == "timedelta":  # Dates are left out, as timestamps are.
            if any(map(_is_storage, args)):  # Only the function knows what the storage's bytes mean.
                self._entries.unreadable(name, self._all_bytes(args))
                args = tuple(None if _is_storage(arg) else arg for arg in args)
            self.walk(args[0] if len(args) == 1 else args, join(name, "args") if value.items else name)
            self.walk(value.items, name)
            self._state(type(value), value.state, name)

    def _state(self, kind: type, state: Any, name: str) -> None:
        """Walk what `__getstate__` returned for an object of the class that `kind` stands for."""
        if (fields := pickles.fields_in(state)) is None:
            self.walk(state, name)
            return
        has_private_fields = _has_private_fields(kind)
        for key, item in fields.items():
            is_private = has_private_fields and (self._is_private or str(key).startswith("_"))
            self._with_privacy(is_private=is_private).walk(item, join(name, key))

    def _torch_object(self, value: Inert, name: str) -> None:
        function, args = value.name.removeprefix("_rebuild_"), value.args
        if function in ("tensor", "tensor_v2", "tensor_v3"):
            dtype, span = self._storage(args[0])
            dtype = _dtype_of(args[6]) if function == "tensor_v3" else dtype
            self._entries.tensor(name, dtype, args[2], _elements(span, dtype, *args[1:4]))
            self.walk(args[7:] if function == "tensor_v3" else args[6:], name)  # the bit of a lazy negation
        elif function in ("parameter", "parameter_with_state"):
            self.walk(args[0], name)
            self.walk(args[3] if args[3:] else None, name)
        elif function.startswith("device_tensor_from"):
            self.walk(args[0], name)
        elif function == "qtensor":
            self._quantized(name, *args[:5])
        elif function == "sparse_tensor":
            is_compressed = isinstance(args[1][2], Inert) and args[1][2].name != "Size"
            parts = ["offsets", "indices", "values"] if is_compressed else ["indices", "values"]
            self.walk(dict(zip([*parts, "size"], args[1], strict=False)), name)
        elif function == "nested_tensor":
            self.walk(dict(zip(("values", "sizes", "strides", "offsets"), args, strict=True)), name)
        elif function in ("from_type", "from_type_v2"):
            self._subclass(name, *args)
        elif function == "njt":  # A jagged tensor passes the arguments of its constructor, and caches.
            self.walk({key: args[0][key] for key in ("values", "offsets", "lengths")}, name)
        else:
            self._entries.unreadable(name, self._all_bytes(args))
            self.walk([None if _is_storage(arg) else arg for arg in args], name)

    def _subclass(self, name: str, rebuild: type[Inert], kind: type, args: Any, state: Any) -> None:
        """Walk a tensor subclass. A wrapper has no elements of its own, but holds other tensors."""
        if kind.__name__ == "DTensor":  # Its spec describes the processes, and is no part of the state.
            self.walk((pickles.fields_in(state) or {})["_local_tensor"], name)
            return
        tensors_before = len(self._entries.content.tensors)
        if rebuild.__name__ != "_rebuild_wrapper_subclass":
            self.walk(rebuild(*args), name)
        self._state(kind, state, name)
        if len(self._entries.content.tensors) == tensors_before:
            self._entries.unreadable(name)

    def _quantized(self, name: str, storage: Any, offset: int, shape: Any, strides: Any, scheme: Any) -> None:
        """Add the integers of a quantized tensor, with the sketch of the numbers that they stand for."""
        dtype, span = self._storage(storage)
        _, scale, zero_point, *axis = scheme
        self.walk({"scale": scale, "zero_point": zero_point, "axis": axis[0] if axis else None}, name)
        if dtype not in _QUANTIZED:
            self._entries.unreadable(name, span.chunks())
            return
        scales, zero_points = self._values(scale), self._values(zero_point)
        per_channel, done = math.prod(shape[axis[0] + 1 :]) if axis else 1, 0

        def decode(chunk: Any) -> NDArray[Any]:
            nonlocal done
            levels = numpy.frombuffer(chunk, _QUANTIZED[dtype])
            channels = numpy.arange(done, done + levels.size) // per_channel % scales.size if axis else 0
            done += levels.size
            return numpy.asarray((levels - zero_points[channels]) * scales[channels])

        self._entries.tensor(name, dtype, shape, _elements(span, dtype, offset, shape, strides), decode)

    def _values(self, value: Any) -> NDArray[Any]:
        """Return a number, a list or a small tensor as a flat array."""
        if isinstance(value, Inert):
            dtype, span = self._storage(value.args[0])
            value = numpy.frombuffer(b"".join(_elements(span, dtype, *value.args[1:4])), dtype)
        return numpy.array(value, numpy.float64).reshape(-1)

    def _storage(self, value: Any) -> tuple[str, Span]:
        """Return the dtype and the bytes of a storage."""
        storages = self._storages
        if isinstance(value, Inert):  # A plain pickle holds each storage inline, as a file of its own.
            span = Span.of_bytes(value.args[0])
            pickles.load(file := span.stream())
            value, storages, _ = read_legacy(span, file)
        return _dtype_of(value.kind), storages(value.key)

    def _all_bytes(self, args: Sequence[Any]) -> Iterator[bytes] | None:
        spans = [self._storage(arg)[1] for arg in args if _is_storage(arg)]
        return (chunk for span in spans for chunk in span.chunks()) if spans else None

    def _numpy_object(self, value: Inert, name: str) -> None:
        if value.name == "scalar":
            kind, data = value.args
            if not isinstance(data, bytes):
                self.walk(data, name)
            elif (dtype := _numpy_dtype(kind)).kind not in "SUM":
                number = numpy.frombuffer(data, dtype)[0]
                parts = [float(number.real), float(number.imag)] if dtype.kind == "c" else None
                self.walk(parts or (float(number) if dtype.kind == "f" else number.item()), name)
            return
        if value.name == "_frombuffer":
            data, kind, shape, order = value.args[:4]
            is_fortran = order == "F"
            if order == "K":  # The bytes are in the order of other axes.
                array = numpy.ndarray(shape, _numpy_dtype(kind), data).transpose(value.args[4])
                data, shape = array.tobytes(), array.shape
        else:
            _, shape, kind, is_fortran, data = value.state
        if isinstance(data, list):  # The array holds Python objects.
            self.walk(data, name)
        else:
            span = Span.of_bytes(data)
            add_array(self._entries, name, span, _numpy_dtype(kind), shape, is_fortran=is_fortran)


def _dtype_of(kind: type) -> str:
    return _STORAGE_DTYPES.get(kind.__name__, kind.__name__)


def _numpy_dtype(kind: Inert) -> Any:
    return numpy.dtype(kind.args[0]).newbyteorder(kind.state[1])


def _is_storage(value: Any) -> bool:
    return isinstance(value, Storage) or (isinstance(value, Inert) and value.name == "_load_from_bytes")


def _is_plain(value: Any) -> bool:
    """Return whether a value prints the same in every process."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | bytes | int | float)


def _has_private_fields(kind: type) -> bool:
    """Return whether `kind` stands for an installed library's class that is not meant to hold state.

    The process has just pickled an object of the class, so its module is loaded. Nothing is imported.
    """
    owner: Any = sys.modules.get(kind.__module__)
    file = getattr(owner, "__dict__", {}).get("__file__")
    if not file or kind.__module__ == "__main__" or sites.kind_of(file) is not sites.Code.LIBRARY:
        return False
    with contextlib.suppress(KeyError, TypeError):
        for part in kind.__name__.split("."):
            owner = vars(owner)[part]
    return isinstance(owner, type) and not any("state_dict" in vars(base) for base in owner.__mro__)


def _elements(storage: Span, dtype: str, offset: int, shape: Any, strides: Any) -> Iterator[Any]:
    """Return chunks of the elements that a tensor views in its storage, so that a view equals its copy."""
    size, axes = item_bytes(dtype), list(zip(shape, strides, strict=True))
    count = 1 + sum((length - 1) * stride for length, stride in axes) if math.prod(shape) else 0
    span = storage.part(offset * size if count else 0, count * size)
    is_dense = all(
        length == 1 or stride == math.prod(shape[n + 1 :]) for n, (length, stride) in enumerate(axes)
    )
    if is_dense or not count:
        return span.chunks()
    kind, steps = f"u{size}" if size <= 8 else f"V{size}", [stride * size for stride in strides]
    return digests.chunks_of(numpy.ndarray(shape, kind, span.stream().read(), strides=steps))
