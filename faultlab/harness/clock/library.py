"""Builds and finds the C library. The package's build runs this file alone, so it imports no faultlab."""

from __future__ import annotations

import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

BUILD_COMMAND = "python -m faultlab.harness.clock.library"

_SOURCES = Path(__file__).resolve().parent / "native"
_FLAGS = ("-std=gnu11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden")
_LINKING = ("-Wl,-z,now", "-Wl,--no-as-needed")
# Before glibc 2.34, dlsym and some wrapped functions are in these, which must be loaded even if the program
# needs none. A later glibc would link dlsym at version 2.34, and the result would not load on an earlier one.
# So the library is linked against stand-ins, which have these names and no versions.
_LIBRARIES = {"libdl.so.2": ("dladdr", "dlsym", "dlvsym"), "libpthread.so.0": (), "librt.so.1": ()}


class BuildError(Exception):
    """The compiler is missing, or has failed."""


@functools.cache
def path() -> Path:
    """Return the library's path. The name holds a hash of the sources, so a stale build is never loaded."""
    sources = b"".join(source.read_bytes() for source in sorted(_SOURCES.glob("*.[ch]")))
    return _SOURCES / f"libfaultlab-clock-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def build(target: Path) -> None:
    partial = target.with_suffix(f".{os.getpid()}.partial")
    with tempfile.TemporaryDirectory() as folder:
        for name, functions in _LIBRARIES.items():
            source = Path(folder, f"{name}.c")
            source.write_text("".join(f"void {function}(void) {{}}\n" for function in functions))
            _compile("-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{name}", "-o", Path(folder, name), source)
        stand_ins = (Path(folder, name) for name in _LIBRARIES)
        _compile(*_FLAGS, "-o", partial, *sorted(_SOURCES.glob("*.c")), *_LINKING, *stand_ins)
    partial.replace(target)


def _compile(*arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        status = subprocess.run([*compiler, *arguments], check=False).returncode
    except OSError as error:
        raise BuildError(f"cannot run the C compiler `{compiler[0]}`: {error.strerror}") from None
    if status:
        raise BuildError(f"`{compiler[0]}` ended with status {status}")


def build_in_place() -> None:
    """Build the library beside its sources if it is missing, and delete older builds."""
    if not path().exists():
        build(path())
    for outdated in set(_SOURCES.glob("*.so")) - {path()}:
        outdated.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        build_in_place()
    except BuildError as failure:
        sys.exit(f"The virtual clock's library was not built: {failure}.")
