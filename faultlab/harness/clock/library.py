"""Builds and finds the C library. The package's build runs this file alone, so it imports no faultlab."""

from __future__ import annotations

import functools
import hashlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

BUILD_COMMAND = "python -m faultlab.harness.clock.library"

_SOURCES = Path(__file__).resolve().parent / "native"
_FLAGS = ("-std=gnu11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden")
# Before glibc 2.34, some wrapped functions are in these. They must be loaded even if the program needs none.
_LIBRARIES = ("-Wl,-z,now", "-Wl,--no-as-needed", "-ldl", "-lpthread", "-lrt")


class BuildError(Exception):
    """The compiler is missing, or has failed."""


@functools.cache
def path() -> Path:
    """Return the library's path. The name holds a hash of the sources, so a stale build is never loaded."""
    sources = b"".join(source.read_bytes() for source in sorted(_SOURCES.glob("*.[ch]")))
    return _SOURCES / f"libfaultlab-clock-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def build(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    partial = target.with_suffix(f".{os.getpid()}.partial")
    command = [*compiler, *_FLAGS, "-o", str(partial), *map(str, sorted(_SOURCES.glob("*.c"))), *_LIBRARIES]
    try:
        status = subprocess.run(command, check=False).returncode
    except OSError as error:
        raise BuildError(f"cannot run the C compiler `{compiler[0]}`: {error.strerror}") from None
    if status:
        raise BuildError(f"`{compiler[0]}` ended with status {status}")
    partial.replace(target)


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
