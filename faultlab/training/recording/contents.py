"""Lists the tensors and numbers in a file that a rank has just closed.

Two saves of the same state seldom have the same bytes, so each file is parsed, and each tensor in it gets a
name and a digest. The format is recognized by the content, because a temporary name says nothing about it.
Nothing is unpickled for real, and no tensor is built.

Files are read with `pread`. Another rank may truncate a file meanwhile, which would be fatal with a mapping.
"""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import json
import lzma
import math
import os
import re
import shutil
import struct
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from faultlab.protocol.events import Format, NonFinite
from faultlab.system import linux
from faultlab.training.recording import digests, pickles, sketches
from faultlab.training.recording.pickles import Inert

_LARGEST_TEXT_BYTES = 1 << 18  # A log may be closed after every line, and is read each time.
_LARGEST_JSON_BYTES = 1 << 23  # A larger file is data, and would take long to parse.
_MOST_ENTRIES = 20_000  # Any further entries share one digest, which bounds the size of an event.
_LONGEST_LISTED = 16  # A longer list of numbers becomes a single entry.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # This number begins torch.save's format from before zip files.
_NUMBER = re.compile(rb"\s*[-+]?\d+(\.\d*)?(e[-+]?\d+)?\s*")
_DAY_S = 86_400
_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_DTYPES = {  # torch's storage classes, and safetensors' names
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
    "QInt32Storage": "int32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}


class _Span(io.RawIOBase):
    """A range of a file, or of bytes in memory, that can be read like a whole file."""

    def __init__(self, read_at: Callable[[int, int], bytes], start: int, size: int) -> None:
        self._read_at, self._start, self.size, self._position = read_at, start, size, 0
        self._data_ranges: Callable[[], Iterable[tuple[int, int]]] = lambda: [(0, size)]

    @classmethod
    def of_file(cls, fd: int) -> _Span:
        span = cls(lambda size, start: os.pread(fd, size, start), 0, os.fstat(fd).st_size)
        span._data_ranges = lambda: linux.data_ranges(fd)
        return span

    @classmethod
    def of_bytes(cls, data: bytes) -> _Span:
        return cls(lambda size, start: data[start : start + size], 0, len(data))

    def part(self, start: int, size: int) -> _Span:
        if start + size > self.size:
            raise EOFError
        return _Span(self._read_at, self._start + start, size)

    def at(self, start: int, size: int) -> bytes:
        return self._read_at(max(0, min(size, self.size - start)), self._start + start)

    def chunks(self) -> Iterator[bytes]:
        return (self.at(start, digests.CHUNK_BYTES) for start in range(0, self.size, digests.CHUNK_BYTES))

    def chunks_without_zeros(self) -> Iterator[bytes]:
        """Yield the size, and the place and bytes of each chunk that is not all zeros. No hole is read."""
        yield b"%d" % self.size
        size = digests.CHUNK_BYTES
        starts = {at for start, end in self._data_ranges() for at in range(start - start % size, end, size)}
        for start in sorted(starts):
            if (chunk := self.at(start, size)) != bytes(len(chunk)):
                yield from (b" %d" % start, chunk)

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(self.part(0, self.size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position


@dataclass
class Content:
    """The fields of a `FileContent` event."""

    format: Format = "other"
    tensors: dict[str, str] = field(default_factory=dict)  # name -> "float32[4, 2] DIGEST"
    numbers: dict[str, str] = field(default_factory=dict)
    non_finite: dict[str, NonFinite] = field(default_factory=dict)  # only for tensors with several elements
    sketches: dict[str, list[float]] = field(default_factory=dict)


def of_path(path: str) -> Content | None:
    """Return a file's content, or None if the file is gone or is not a regular file."""
    if not os.path.isfile(path):
        return None
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        name = os.path.realpath(path)
        reader = _Reader(os.path.dirname(name))
        reader.content.format = "shard" if name.endswith(".distcp") else reader.read(_Span.of_file(fd), "")
    except Exception:  # A truncated file can break a parser in any way, and the program must go on.
        return Content("damaged")
    finally:
        os.close(fd)
    return reader.content


def _is_pickle(span: _Span) -> bool:
    head, has_end = span.at(0, 32), span.at(max(0, span.size - 1), 1) == b"."
    is_legacy = _LEGACY_MAGIC.to_bytes(10, "little") in head
    return bool(re.match(rb"\x80[\x02-\x05]", head)) and (has_end or is_legacy)


def _is_time(number: float) -> bool:
    """Return whether a number is a timestamp within a day of now, in any unit from minutes to nanoseconds.

    Timestamps are left out, because two fault-free runs may agree on a rounded one by chance.
    """
    now_s = time.time()
    return number > 1e7 and any(
        (now_s - _DAY_S) * unit < number < (now_s + _DAY_S) * unit for unit in (1 / 60, 1, 1e3, 1e6, 1e9)
    )


def _join(name: str, part: object) -> str:
    return f"{name}.{part}" if name else str(part)


def _item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _dtype_of(kind: type) -> str:
    return _DTYPES.get(kind.__name__, kind.__name__)


class _Reader:
    """Adds what it reads to `content`. Each method takes the dotted `name` of the value that it is given."""

    def __init__(self, folder: str) -> None:
        self.content = Content()
        self._folder = folder
        self._storages: Callable[[str], _Span] = dict[str, _Span]().__getitem__  # by torch's key
        self._inside: set[int] = set()  # the containers that are being walked, which may form a cycle

    def read(self, span: _Span, name: str) -> Format:
        head = span.at(0, 9)
        if head.startswith(b"PK\x03\x04"):
            return self._zip(span, name)
        if head[:3] in _COMPRESSED and head[8:] != b"{":
            with _COMPRESSED[head[:3]](span.stream()) as packed:
                return self._unpacked(packed, name)
        if head.startswith(b"\x93NUMPY"):
            self._npy(span.stream(), name)
        elif head[8:] == b"{" and head[4:8] == bytes(4):
            self._safetensors(span, name)
        elif _is_pickle(span):
            self._pickle(span, name)
        else:
            return self._plain(span, name)
        return "tensors"

    def _unpacked(self, packed: Any, name: str) -> Format:
        with io.FileIO(linux.memfd_create("faultlab"), "r+") as file:
            shutil.copyfileobj(packed, file)
            return self.read(_Span.of_file(file.fileno()), name)

    def _plain(self, span: _Span, name: str) -> Format:
        head = span.at(0, 4096)
        if re.search(rb"[\0-\x06\x0e-\x1a]", head):
            digest = digests.of_chunks(span.chunks_without_zeros(), "uint8")
            self.content.numbers[_join(name, "bytes")] = digest.text
            return "binary"
        if _NUMBER.fullmatch(head):
            self._walk(float(head), _join(name, "number"))
            return "numbers"
        is_json = head.lstrip().startswith((b"{", b"["))
        if is_json and span.size <= _LARGEST_JSON_BYTES:
            with contextlib.suppress(ValueError):  # The lines of a log may begin with a bracket too.
                self._walk(json.loads(span.at(0, span.size)), name)
                return "numbers"
        if not name and span.size <= _LARGEST_TEXT_BYTES:
            self.content.numbers["bytes"] = digests.of_chunks(span.chunks(), "uint8").text
        return "other" if is_json or b"\n" in head.rstrip() else "marker"

    def _zip(self, span: _Span, name: str) -> Format:
        with zipfile.ZipFile(span.stream()) as archive:
            members = {info.filename: info for info in archive.infolist()}
            if main := next((path for path in members if path.endswith("/data.pkl")), None):

                def member(path: str) -> _Span:
                    """Bypass zipfile, which would copy the data and verify checksums that may be absent."""
                    info = members[path]
                    lengths = struct.unpack("<HH", span.at(info.header_offset + 26, 4))
                    return span.part(info.header_offset + 30 + sum(lengths), info.file_size)

                folder, value = main.removesuffix(".pkl"), pickles.load(member(main).stream())
                self._with_storages(lambda key: member(f"{folder}/{key}"), value, name)
                return "tensors"
            formats = set()
            for path in members:
                with archive.open(path) as file:
                    formats.add(self._unpacked(file, _join(name, path.removesuffix(".npy"))))
        return "tensors" if "tensors" in formats else "other"

    def _with_storages(self, storages: Callable[[str], _Span], value: Any, name: str) -> None:
        outer, self._storages = self._storages, storages
        self._walk(value, name)
        self._storages = outer

    def _npy(self, file: Any, name: str) -> None:
        formats = numpy.lib.format
        is_version_1 = formats.read_magic(file) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            self._walk(pickles.load(file), name)
        else:
            self._array(name, file.read(), dtype, shape, is_fortran=is_fortran)

    def _safetensors(self, span: _Span, name: str) -> None:
        start = 8 + int.from_bytes(span.at(0, 8), "little")
        for key, tensor in json.loads(span.part(8, start - 8).stream().read()).items():
            if key != "__metadata__":
                first, end = tensor["data_offsets"]
                dtype = _DTYPES.get(tensor["dtype"], tensor["dtype"])
                self._add_tensor(
                    _join(name, key), dtype, tensor["shape"], span.part(start + first, end - first).chunks()
                )

    def _pickle(self, span: _Span, name: str) -> None:
        file = span.stream()
        value = pickles.load(file)
        if value == _LEGACY_MAGIC:
            self._legacy(span, file, name)
        elif isinstance(value, Inert) and value.name == "Metadata" and "storage_data" in value.fields:
            self._distributed_checkpoint(value.fields["storage_data"])
        else:
            self._walk(value, name)

    def _legacy(self, span: _Span, file: io.BufferedReader, name: str) -> None:
        """Read torch.save's format from before zip files, in which `pickle` still writes each storage."""
        named: list[tuple[Any, ...]] = []
        _, _, value, keys = (pickles.load(file, named) for _ in range(4))
        kinds, storages = {storage[2]: storage[1] for storage in named}, {}
        start = file.tell()
        for key in keys:
            size = int.from_bytes(span.at(start, 8), "little") * _item_bytes(_dtype_of(kinds[key]))
            storages[key] = span.part(start + 8, size)
            start += 8 + size
        if isinstance(value, tuple) and value[:1] == ("storage",):
            dtype = _dtype_of(value[1])
            self._add_tensor(name, dtype, [value[4]], storages[value[2]].chunks())
        else:
            self._with_storages(storages.__getitem__, value, name)

    def _distributed_checkpoint(self, places: dict[Inert, Inert]) -> None:
        """Read the shards. Only `.metadata` says what they hold, and it is written once they are whole."""
        for index, place in places.items():
            offset = index.fields.get("offset")
            corner = list(offset.args[0]) if offset else []
            where = place.fields
            fd = os.open(os.path.join(self._folder, where["relative_path"]), os.O_RDONLY)
            try:
                item = _Span.of_file(fd).part(where["offset"], where["length"])
                self.read(item, index.fields["fqn"] + (f" from {corner}" if any(corner) else ""))
            finally:
                os.close(fd)

    def _walk(self, value: Any, name: str) -> None:
        if isinstance(value, int | float) and not isinstance(value, bool):
            is_whole = isinstance(value, float) and value.is_integer()
            if not _is_time(value):
                self._add(self.content.numbers, name, repr(int(value) if is_whole else value))
        elif isinstance(value, bytes) and (value.startswith(b"PK\x03\x04") or value[:1] == b"\x80"):
            self._nested(value, name)
        elif (
            isinstance(value, dict | list | tuple | set | frozenset | Inert) and id(value) not in self._inside
        ):
            self._inside.add(id(value))
            self._container(value, name)
            self._inside.remove(id(value))

    def _nested(self, data: bytes, name: str) -> None:
        try:
            self.read(_Span.of_bytes(data), name)
        except Exception:  # Arbitrary bytes may begin as a pickle does.
            self._add(self.content.numbers, name, digests.of_bytes(data))

    def _container(self, value: Any, name: str) -> None:
        if isinstance(value, Inert):
            self._object(value, name)
        elif isinstance(value, dict):
            for position, (key, item) in enumerate(value.items()):
                self._walk(item, _join(name, key if isinstance(key, str | int | float) else position))
        elif all(isinstance(item, int | float) for item in value) and (
            len(value) > _LONGEST_LISTED or isinstance(value, set | frozenset)
        ):
            numbers = sorted(value) if isinstance(value, set | frozenset) else list(value)
            digest = digests.of_bytes(repr(numbers).encode())
            self._add(self.content.numbers, name, f"{len(value)} numbers with digest {digest}")
            if name in self.content.numbers and any(isinstance(number, float) for number in numbers):
                sketcher = sketches.Sketcher()
                sketcher.add(numpy.array(numbers, numpy.float64))
                self._add_sketch(name, sketcher)
        elif isinstance(value, list | tuple):
            for position, item in enumerate(value):
                self._walk(item, _join(name, position))

    def _object(self, value: Inert, name: str) -> None:
        """Walk a pickled object, which is recognized by the function that would have rebuilt it."""
        args = value.args
        if value.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            self._tensor(name, args, args[6] if value.name.endswith("3") else None)
        elif value.name.startswith("_rebuild_parameter"):
            self._walk(args[0], name)
        elif value.name == "_rebuild_from_type_v2":  # This is a tensor subclass, such as a DTensor.
            if isinstance(args[3], dict) and "_local_tensor" in args[3]:
                self._walk(args[3]["_local_tensor"], name)
            else:
                self._walk(args[0](*args[2]), name)
                self._walk(args[3], name)
        elif value.name == "_reconstruct" and isinstance(value.state, tuple):  # This is a NumPy array.
            _, shape, dtype, is_fortran, data = value.state
            self._pickled_array(name, data, dtype, shape, is_fortran=is_fortran)
        elif value.name == "_frombuffer":
            self._pickled_array(name, args[0], args[1], args[2], is_fortran=args[3] == "F")
        elif value.name == "scalar" and len(args) == 2 and isinstance(args[1], bytes):
            if args[1]:
                self._walk(numpy.frombuffer(args[1], args[0].args[0]).tolist()[0], name)
        elif value.name == "set" and args:
            self._walk(frozenset(args[0]), name)
        else:
            for part in (args[0] if len(args) == 1 else args, value.items, value.fields or value.state):
                self._walk(part, name)

    def _tensor(self, name: str, args: tuple[Any, ...], kind: type | None) -> None:
        """Digest the elements that a tensor views in its storage, so that a view equals its copy."""
        storage, offset, shape, strides = args[:4]
        if isinstance(storage, Inert):  # A plain pickle holds the whole storage inline.
            self._walk(storage.args[0], name)
            return
        dtype = _dtype_of(kind or storage[1])
        size = _item_bytes(dtype)
        axes = list(zip(shape, strides, strict=True))
        count = 1 + sum((length - 1) * stride for length, stride in axes) if math.prod(shape) else 0
        span = self._storages(storage[2]).part(offset * size if count else 0, count * size)
        is_dense = all(
            length == 1 or stride == math.prod(shape[n + 1 :]) for n, (length, stride) in enumerate(axes)
        )
        if is_dense or not count:
            self._add_tensor(name, dtype, shape, span.chunks())
        else:
            data = b"".join(span.chunks())
            array = numpy.ndarray(shape, f"V{size}", data, strides=[stride * size for stride in strides])
            self._add_tensor(name, dtype, shape, digests.chunks_of(array))

    def _pickled_array(self, name: str, data: Any, dtype: Inert, shape: Any, *, is_fortran: bool) -> None:
        if isinstance(data, list):  # The array holds Python objects.
            self._walk(data, name)
        else:
            self._array(name, data, numpy.dtype(dtype.args[0]), shape, is_fortran=is_fortran)

    def _array(self, name: str, data: Any, dtype: Any, shape: Any, *, is_fortran: bool) -> None:
        if dtype.kind in "biufcV":
            array = numpy.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
            self._add_tensor(name, dtype.name, shape, digests.chunks_of(array))

    def _add_tensor(self, name: str, dtype: str, shape: Sequence[int], chunks: Iterable[Any]) -> None:
        sketcher = sketches.Sketcher()

        def sketched() -> Iterator[Any]:
            for chunk in chunks:
                sketcher.add(sketches.decoded(chunk, dtype))
                yield chunk

        digest = digests.of_chunks(sketched() if sketches.is_floating(dtype) else chunks, dtype)
        self._add(self.content.tensors, name, f"{dtype}{list(shape)} {digest.text}")
        if digest.non_finite and math.prod(shape) > 1:
            self.content.non_finite[name] = digest.non_finite
        if sketches.is_floating(dtype) and name in self.content.tensors:
            self._add_sketch(name, sketcher)

    def _add_sketch(self, name: str, sketcher: sketches.Sketcher) -> None:
        if sketch := sketcher.sketch():
            self.content.sketches[name] = sketch

    def _add(self, entries: dict[str, str], name: str, text: str) -> None:
        if len(entries) >= _MOST_ENTRIES:
            name, text = "the rest", digests.of_bytes((entries.get("the rest", "") + text).encode())
        entries[name] = text
