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
import weakref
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

# A file that one of these functions opens natively has been recorded already.
_RECORDED_BY = ((__name__, "_torch_save"), (__name__, "_safe_open"), ("torch.serialization", "load"))
_LARGEST_FLUSHED_BYTES = 1 << 24  # A larger map is data, which may be flushed after every row.
_closers: dict[int, Callable[[], object]] = {}  # by the id of a PyTorchFileWriter that writes to a path
_recorders: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()  # by mapping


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


def _open_error(error: OSError) -> Exception:
    return RuntimeError(f"open file failed with strerror: {error.strerror}")


def _write_error(error: OSError) -> Exception:
    return RuntimeError("PytorchStreamWriter failed writing file: file write failed")


@contextlib.contextmanager
def _torch_save(recorder: Recorder, given: Any, writer_of: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield torch's zip writer for a path. `writer_of` makes one from a path or from a stream."""
    path = absolute(given)
    with _failing_as(_open_error):
        call = arrive(recorder, "write:", path, mode="truncate", anywhere=True)
    if _counts_bytes(call):
        with (
            _failing_as(_write_error),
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
    torch = sys.modules["torch"]
    native = torch._C
    tap.patch(native.PyTorchFileReader, "__init__", functools.partial(_read_natively, 1, "name"))
    tap.patch(native, "import_ir_module", functools.partial(_read_natively, 1, "filename"))  # torch.jit.load
    tap.patch(native.PyTorchFileWriter, "__init__", _open_writer)
    tap.patch(native.PyTorchFileWriter, "write_record", _write_record)
    tap.patch(native.PyTorchFileWriter, "write_end_of_file", _close_writer)
    for kind in (native.ScriptModule, native.ScriptFunction):
        tap.patch(kind, "save", _save_script)
    tap.patch(torch, "from_file", _map_file)
    tap.replace(torch.UntypedStorage, "from_file", lambda real: staticmethod(tap.wrapped(real, _map_file)))


def _unrecorded_path(given: object) -> str | None:
    """Return the path that native code is about to open. A stream was recorded when it was opened."""
    is_path = isinstance(given, str | bytes)
    return absolute(given) if is_path and not arrivals.is_within_call(*_RECORDED_BY) else None


def _read_natively(
    position: int, name: str, recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with _failing_as(_open_error):
        call = arrive(recorder, "read:", _unrecorded_path(tap.argument(args, kwargs, position, name)))
    return perform(recorder, call, lambda: original(*args, **kwargs))


def _map_file(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tap `from_file`. A shared mapping creates the file if need be, and writes to it."""
    path = _unrecorded_path(tap.argument(args, kwargs, 0, "filename"))
    if not (path and tap.argument(args, kwargs, 1, "shared")):
        return _read_natively(0, "filename", recorder, original, *args, **kwargs)
    with _failing_as(_open_error):
        if os.path.exists(path):
            perform(recorder, arrive(recorder, "read:", path), lambda: None)
        call = arrive(recorder, "write:", path, mode="update")
    mapped = perform(recorder, call, lambda: original(*args, **kwargs))
    note_closed(recorder, call, path)
    storage = mapped.untyped_storage() if hasattr(mapped, "untyped_storage") else mapped
    arrivals.follow_mapping(recorder, call, path, storage)
    return mapped


def _open_writer(recorder: Recorder, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if (path := _unrecorded_path(tap.argument(args, kwargs, 1, "file_name"))) is None:
        original(*args, **kwargs)
        return
    with _failing_as(_open_error):
        call = arrive(recorder, "write:", path, mode="truncate", anywhere=True)
        if _counts_bytes(call):
            file = opened(recorder, call, lambda: _open_file(path, "wb", buffering=0))
            original(args[0], file, *args[2:], **{k: v for k, v in kwargs.items() if k != "file_name"})
        else:
            file = None
            perform(recorder, call, lambda: original(*args, **kwargs))
    key = id(args[0])

    def close() -> None:
        del _closers[key]
        if file:
            file.close()
        elif tap.observer is recorder:
            note_closed(recorder, call, path)

    # A writer that is only dropped finishes its file too.
    _closers[key] = finalizer = weakref.finalize(args[0], tap.guarded(close))
    finalizer.atexit = False


def _write_record(recorder: Recorder, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    with _failing_as(_write_error) if id(args[0]) in _closers else contextlib.nullcontext():
        original(*args, **kwargs)


def _close_writer(recorder: Recorder, original: Callable[..., None], /, writer: object) -> None:
    try:
        _write_record(recorder, original, writer)
    except RuntimeError as error:  # After a failed write, torch raises an error of its own here.
        if error.__context__ and (origin := hook_errors.origin_of(error.__context__)):
            hook_errors.note_origin(error, origin)
        raise
    if close := _closers.get(id(writer)):
        close()


def _save_script(recorder: Recorder, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Tap `torch.jit.save` to a path."""
    path = absolute(tap.argument(args, kwargs, 1, "filename"))
    with _failing_as(_open_error):
        call = arrive(recorder, "write:", path, mode="truncate", anywhere=True)
    if not (path and _counts_bytes(call)):
        perform(recorder, call, lambda: original(*args, **kwargs))
        note_closed(recorder, call, path)
        return
    extra_files = tap.argument(args, kwargs, 2, "_extra_files") or {}
    data = on_behalf(args[0].save_to_buffer)(_extra_files=extra_files)
    with _failing_as(_write_error), opened(recorder, call, lambda: _open_file(path, "wb", 0)) as file:
        on_behalf(file.write)(data)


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
    memmap = sys.modules["numpy"].memmap
    tap.replace(memmap, "__new__", lambda real: staticmethod(tap.wrapped(real, _new_memmap)))
    tap.patch(memmap, "flush", _flush_memmap)


def _new_memmap(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Follow what is written through a memmap. NumPy opens the file with `open`, and closes it at once."""
    array = original(*args, **kwargs)
    if array.mode in ("r+", "w+") and (path := absolute(array.filename)):
        _recorders[array._mmap] = arrivals.follow_mapping(
            recorder, arrivals.latest_write(path), path, array._mmap
        )
    return array


def _flush_memmap(recorder: Recorder, original: Callable[..., None], /, array: Any) -> None:
    original(array)
    is_whole = array._mmap is not None and array.base is array._mmap  # A view flushes its base in turn.
    if is_whole and array.nbytes <= _LARGEST_FLUSHED_BYTES and (record := _recorders.get(array._mmap)):
        record()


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
