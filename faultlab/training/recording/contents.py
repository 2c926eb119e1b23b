"""Lists the tensors and numbers in a file that a rank has just closed.

Two saves of the same state seldom have the same bytes, so each file is parsed, and each tensor in it gets a
name, a digest and a sketch. The format is recognized by the content, because a temporary name says nothing
about it. Nothing is unpickled for real, and no tensor is built.

A file may hold several parts, as when a program calls `pickle.dump` twice. The entries of the second part
have names that begin with "part 2". Bytes that are in no known format are listed as unreadable.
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
import pickle
import re
import shutil
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from faultlab.protocol.events import Format
from faultlab.system import linux
from faultlab.training.recording import digests, objects, pickles
from faultlab.training.recording.entries import Content, Entries, join
from faultlab.training.recording.pickles import Inert
from faultlab.training.recording.spans import Span

_LARGEST_TEXT_BYTES = 1 << 18  # A log may be closed after every line, and is read each time.
_LARGEST_JSON_BYTES = 1 << 23  # A larger file is data, and would take long to parse.
_MOST_PARTS = 200  # A log of pickles is read each time too.
_ARCHIVE_ID = ".data/serialization_id"
_ZIP_END, _ZIP_END_BYTES = b"PK\x05\x06", 22
_NUMBER = re.compile(rb"\s*[-+]?\d+(\.\d*)?(e[-+]?\d+)?\s*")
_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_SAFETENSORS_DTYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def of_path(path: str) -> Content | None:
    """Return a file's content, or None if the file is gone or is not a regular file."""
    if not os.path.isfile(path):
        return None
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    entries = Entries()
    try:
        name = os.path.realpath(path)
        reader = _Reader(entries, os.path.dirname(name))
        entries.content.format = "shard" if name.endswith(".distcp") else reader.read(Span.of_file(fd), "")
    except Exception:  # A truncated file can break a parser in any way, and the program must go on.
        return Content("damaged")
    finally:
        os.close(fd)
    return entries.content


def _is_safetensors(span: Span) -> bool:
    head = span.at(0, 9)
    return head[8:] == b"{" and head[4:8] == bytes(4)


def _is_cut_short(error: Exception) -> bool:
    return isinstance(error, EOFError) or (
        isinstance(error, pickle.UnpicklingError) and "truncated" in str(error)
    )


def _safetensors_in(span: Span) -> tuple[dict[str, tuple[str, list[int], Span]], int]:
    """Return the dtype, shape and bytes of each tensor, and the place where the last one ends."""
    start = end = 8 + int.from_bytes(span.at(0, 8), "little")
    tensors = {}
    for key, tensor in json.loads(span.part(8, start - 8).stream().read()).items():
        if key != "__metadata__":
            first, last = tensor["data_offsets"]
            dtype = _SAFETENSORS_DTYPES.get(tensor["dtype"], tensor["dtype"])
            tensors[key] = dtype, tensor["shape"], span.part(start + first, last - first)
            end = max(end, start + last)
    return tensors, end


@contextlib.contextmanager
def _unpacked(packed: Any) -> Iterator[Span]:
    with packed, io.FileIO(linux.memfd_create("faultlab"), "r+") as file:
        shutil.copyfileobj(packed, file)
        yield Span.of_file(file.fileno())


class _Reader:
    """Adds what it reads to `entries`. Each method takes the dotted `name` of the value that it is given."""

    def __init__(self, entries: Entries, folder: str) -> None:
        self._entries, self._folder = entries, folder

    def read(self, span: Span, name: str) -> Format:
        return self._parts(span, name) or self._plain(span, name)

    def _parts(self, span: Span, name: str) -> Format | None:
        """Read each part in turn. Return None if the first is in no known format."""
        if not (first := self._part(span, name)):
            return None
        kind, end = first
        for number in range(2, _MOST_PARTS + 1):
            if end == span.size:
                break
            if not (part := self._part(span.after(end), join(name, f"part {number}"), is_first=False)):
                break
            end += part[1]
        if end < span.size:
            self._entries.unreadable(join(name, "trailing bytes"), span.after(end).chunks())
        return kind

    def _part(self, span: Span, name: str, *, is_first: bool = True) -> tuple[Format, int] | None:
        """Read the part that a span begins with, and return its format and its size."""
        head = span.at(0, 9)
        if head.startswith(b"PK\x03\x04"):
            return self._zip(span, name)
        if head[:3] in _COMPRESSED and head[8:] != b"{":
            with _unpacked(_COMPRESSED[head[:3]](span.stream())) as inner:
                return self.read(inner, name), span.size
        if head.startswith(b"\x93NUMPY"):
            return "tensors", self._npy(span, name)
        if _is_safetensors(span):
            tensors, end = _safetensors_in(span)
            for key, (dtype, shape, data) in tensors.items():
                self._entries.tensor(join(name, key), dtype, shape, data.chunks())
            return "tensors", end
        if re.match(rb"\x80[\x02-\x05]", head):
            return self._pickle(span, name, is_first=is_first)
        return None

    def _walk(self, value: Any, name: str, storages: objects.Storages | None = None) -> None:
        objects.Walker(self._entries, self._nested, storages).walk(value, name)

    def _nested(self, span: Span, name: str) -> None:
        with contextlib.suppress(Exception):  # Arbitrary bytes may begin as a known format does.
            if self._parts(span, name):
                return
        self._entries.unreadable(name, span.chunks())

    def _plain(self, span: Span, name: str) -> Format:
        head, whole = span.at(0, 4096), join(name, "bytes")
        if re.search(rb"[\0-\x06\x0e-\x1a]", head):
            self._entries.unreadable(whole, span.chunks_without_zeros())
            return "binary"
        if _NUMBER.fullmatch(head):
            self._entries.number(join(name, "number"), float(head))
            return "numbers"
        is_json = head.lstrip().startswith((b"{", b"["))
        if is_json and span.size <= _LARGEST_JSON_BYTES:
            with contextlib.suppress(ValueError):  # The lines of a log may begin with a bracket too.
                self._walk(json.loads(span.at(0, span.size)), name)
                return "numbers"
        if span.size <= _LARGEST_TEXT_BYTES:
            self._entries.text(whole, digests.of_chunks(span.chunks(), "uint8").text)
        else:
            self._entries.unreadable(whole)
        return "other" if is_json or b"\n" in head.rstrip() else "marker"

    def _zip(self, span: Span, name: str) -> tuple[Format, int]:
        tail = span.at(tail_start := max(0, span.size - (1 << 16) - _ZIP_END_BYTES), span.size)
        end = tail.rindex(_ZIP_END) + _ZIP_END_BYTES
        end += tail_start + int.from_bytes(tail[end - 2 : end], "little")  # A comment may follow.
        with zipfile.ZipFile(span.part(0, end).stream()) as archive:
            members = {info.filename: info for info in archive.infolist()}
            # A zip file is read from its end, so this may be the last of several archives.
            if start := min(info.header_offset for info in members.values()):
                return self._zip(span.part(0, start), name)

            def member(path: str) -> Span:
                """Bypass zipfile, which would copy the data and verify checksums that may be absent."""
                info = members[path]
                if info.compress_type != zipfile.ZIP_STORED:
                    return Span.of_bytes(archive.read(path))
                lengths = struct.unpack("<HH", span.at(info.header_offset + 26, 4))
                return span.part(info.header_offset + 30 + sum(lengths), info.file_size)

            if main := next((path for path in members if path.endswith("/data.pkl")), None):
                self._torch_archive(list(members), member, main.removesuffix("data.pkl"), name)
                return "tensors", end
            # A PyTorchFileWriter puts its records in a folder that is named after the file, and adds an id.
            own = next((path for path in members if path.endswith(_ARCHIVE_ID)), "")
            root, formats = own.removesuffix(_ARCHIVE_ID), set()
            for path, info in members.items():
                if path == own:
                    continue
                is_stored = info.compress_type == zipfile.ZIP_STORED
                with (
                    contextlib.nullcontext(member(path))
                    if is_stored
                    else _unpacked(archive.open(path)) as inner
                ):
                    formats.add(self.read(inner, join(name, path.removeprefix(root).removesuffix(".npy"))))
        return "tensors" if "tensors" in formats else "binary" if "binary" in formats else "other", end

    def _torch_archive(self, paths: list[str], member: Callable[[str], Span], root: str, name: str) -> None:
        """Read what `torch.save` or `torch.jit.save` wrote. The latter adds constants and extra files."""

        def read_pickle(stem: str, name: str) -> None:
            try:
                value = pickles.load(member(f"{root}{stem}.pkl").stream())
            except Exception:  # The archive is whole, so the pickle is too.
                spans = (member(path) for path in paths if path.startswith(root + stem))
                self._entries.unreadable(name, (chunk for span in spans for chunk in span.chunks()))
            else:
                self._walk(value, name, lambda key: member(f"{root}{stem}/{key}"))

        read_pickle("data", name)
        for path in paths:
            if path == f"{root}constants.pkl":
                read_pickle("constants", join(name, "constants"))
            elif path.startswith(f"{root}extra/"):
                self.read(member(path), join(name, path.removeprefix(root)))

    def _npy(self, span: Span, name: str) -> int:
        formats, file = numpy.lib.format, span.stream()
        is_version_1 = formats.read_magic(file) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            self._walk(pickles.load(file), name)
            return file.tell()
        data = span.part(file.tell(), math.prod(shape) * dtype.itemsize)
        objects.add_array(self._entries, name, data, dtype, shape, is_fortran=is_fortran)
        return file.tell() + data.size

    def _pickle(self, span: Span, name: str, *, is_first: bool) -> tuple[Format, int] | None:
        """Read a pickle, and return its format and size, unless the bytes are not one that can be loaded."""
        file = span.stream()
        try:
            value = pickles.load(file)
        except Exception as error:
            # Raw data may begin as a pickle does, but seldom also ends as one does, or follows one.
            if _is_cut_short(error) and (not is_first or span.at(span.size - 1, 1) == b"."):
                raise
            return None
        if isinstance(value, str) and is_first and file.tell() == span.size:
            # This is only text, such as the traceback that a rank of `mp.spawn` leaves for its parent.
            return self._plain(Span.of_bytes(value.encode(errors="replace")), name), span.size
        if value == objects.LEGACY_MAGIC:
            value, storages, end = objects.read_legacy(span, file)
            self._walk(value, name, storages)
            return "tensors", end
        if isinstance(value, Inert) and value.name == "Metadata" and "storage_data" in value.fields:
            self._distributed_checkpoint(value.fields["storage_data"])
        else:
            self._walk(value, name)
        return "tensors", file.tell()

    def _distributed_checkpoint(self, places: dict[Inert, Inert]) -> None:
        """Read the shards. Only `.metadata` says what they hold, and it is written once they are whole."""
        by_shard: dict[str, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
        for index, place in places.items():
            by_shard.setdefault(place.fields["relative_path"], []).append((index.fields, place.fields))
        for path, items in by_shard.items():
            try:
                fd = os.open(os.path.join(self._folder, path), os.O_RDONLY)
            except FileNotFoundError:  # It is on the disk of another node, and `.metadata` is whole.
                self._entries.unreadable(path)
                continue
            try:
                self._shard(Span.of_file(fd), items)
            finally:
                os.close(fd)

    def _shard(self, shard: Span, items: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        """Read a shard's items. In the safetensors format, all tensors name the place of their one header."""
        tensors = None
        for index, place in items:
            corner = list(index["offset"].args[0]) if index.get("offset") else []
            name = index["fqn"] + (f" from {corner}" if any(corner) else "")
            if _is_safetensors(rest := shard.after(place["offset"])):
                tensors = tensors or _safetensors_in(rest)[0]
                dtype, shape, data = tensors[index["fqn"]]
                self._entries.tensor(name, dtype, shape, data.chunks())
            else:
                self.read(rest.part(0, place["length"]), name)
