"""Taps torch, safetensors and NumPy, which read and write files in native code.

Their data goes through a Python file only if a fault must count its bytes. An injected error is turned into
the one that the library itself would raise.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from faultlab.observe import hook_errors, tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import ObservedCall
from faultlab.rank.points.files import arrivals
from faultlab.rank.points.files.arrivals import absolute, arrive, note_closed, perform
from faultlab.rank.points.files.standard_library import opened
from faultlab.rank.recording import errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports

# These stay untapped. Their errors are the program's, as the library would have met the same ones.
_open_file, _open, _rename, _remove = on_behalf(io.open), on_behalf(os.open), on_behalf(os.rename), os.remove


def install() -> None:
    imports.after("torch", _tap_torch)
    imports.after("safetensors", _tap_safetensors)
    imports.after("numpy", _tap_numpy)


def _counts_bytes(call: ObservedCall | None) -> bool:
    return call is not None and any(fault.bytes is not None for fault in call.faults)


@contextlib.contextmanager
def _failing_as(library_error: Callable[[OSError], Exception]) -> Iterator[None]:
    """Convert an injected `io_error`, so that `except OSError` catches it only as it would a real one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or hook_errors.origin_of(error) != "injected":
            raise
        raise errors.note_injected(library_error(error)) from None


@contextlib.contextmanager
def _torch_save(recorder: Recorder, given: Any, writer_of: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield torch's zip writer for a path. `writer_of` makes one from a path or from a stream."""
    path = absolute(given)
    with _failing_as(lambda error: RuntimeError(f"open file failed with strerror: {error.strerror}")):
        call = arrive(recorder, "write:", path, mode="truncate", anywhere=True)
    if _counts_bytes(call):
        with (
            _failing_as(lambda _: RuntimeError("PytorchStreamWriter failed writing file: file write failed")),
            opened(recorder, call, lambda: _open_file(given, "wb")) as file,
            writer_of(file) as writer,
        ):
            yield writer
    else:
        with perform(recorder, call, lambda: writer_of(given)) as writer:
            yield writer
        note_closed(recorder, call, path)


@tap.installer
def _tap_torch() -> None:
    importlib.import_module("faultlab.c10d.taps.saves").install(_torch_save)


@tap.installer
def _tap_safetensors() -> None:
    library = sys.modules["safetensors"]
    tap.patch(library, "serialize_file", _serialize_file, aliases_in="")
    tap.replace(library, "safe_open", _tapped_class, aliases_in="")


def _tapped_class(real: type) -> type:
    """Return a stand-in for a native class, which cannot be patched. A function would break annotations."""
    make = tap.wrapped(real, _safe_open)

    class StandIn(type):
        __call__ = staticmethod(make)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return StandIn(real.__name__, (), {"__module__": "safetensors", "__doc__": real.__doc__})


def _safe_open(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = arrive(recorder, "read:", absolute(tap.argument(args, kwargs, 0, "filename")))
    return perform(recorder, call, lambda: original(*args, **kwargs))


def _safetensors_error(error: OSError) -> Exception:
    message = f"Error while serializing: I/O error: {error.strerror} (os error {error.errno})"
    failure: Exception = sys.modules["safetensors"].SafetensorError(message)
    return failure


@functools.cache
def _replaces_file(serialize_file: Callable[..., Any], folder: str) -> bool:
    """Test whether safetensors renames a temporary file into place, as its newer releases do."""
    path = os.path.join(folder, f"safetensors-{secrets.token_hex(8)}")
    with _open_file(path, "wb") as old:
        serialize_file({}, path)
        replaced = os.fstat(old.fileno()).st_nlink == 0
    _remove(path)
    return replaced


def _serialize_file(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    if (path := absolute(tap.argument(args, kwargs, 1, "filename"))) is None:
        original(*args, **kwargs)
        return
    replaces = _replaces_file(original, recorder.plan.folder)
    with _failing_as(_safetensors_error):
        call = arrive(recorder, "write:", path, mode="replace" if replaces else "truncate")
        if not _counts_bytes(call) or not os.access(os.path.dirname(path), os.W_OK):
            perform(recorder, call, lambda: original(*args, **kwargs))
            note_closed(recorder, call, path)
            return
        # safetensors writes only to a path, so it writes a scratch file, which is then copied.
        scratch = os.path.join(recorder.plan.folder, f"safetensors-{secrets.token_hex(8)}")
        args, kwargs = tap.with_argument(args, kwargs, 1, "filename", scratch)
        original(*args, **kwargs)
        with _open_file(scratch, "rb") as source:
            _remove(scratch)
            with (
                _replacing(path) if replaces else contextlib.nullcontext(path) as name,
                opened(recorder, call, lambda: _open_file(name, "wb", buffering=0)) as target,
            ):
                on_behalf(shutil.copyfileobj)(source, target)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Yield a temporary path that is named, renamed to `path` or removed just as safetensors would do."""
    temporary = os.path.join(os.path.dirname(path), f".tmp{secrets.token_hex(3)}")
    os.close(_open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    try:
        yield temporary
        _rename(temporary, path)
    except BaseException:
        _remove(temporary)
        raise


@tap.installer
def _tap_numpy() -> None:
    tap.patch(importlib.import_module("numpy.lib.format"), "write_array", _write_array, aliases_in="numpy")


def _write_array(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    stream, array = tap.argument(args, kwargs, 0, "fp"), tap.argument(args, kwargs, 1, "array")
    is_file = isinstance(getattr(stream, "raw", stream), io.FileIO)
    if not (is_file and (file := arrivals.find(stream.fileno())) and file.is_counted):
        return original(*args, **kwargs)
    # NumPy writes natively to a real file, and calls `write` on any other object.
    args, kwargs = tap.with_argument(args, kwargs, 0, "fp", SimpleNamespace(write=stream.write))
    with _failing_as(
        lambda _: OSError(f"{array.size} requested and {file.written // array.itemsize} written")
    ):
        original(*args, **kwargs)
        on_behalf(stream.flush)()
    return None
