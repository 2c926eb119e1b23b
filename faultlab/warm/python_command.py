"""Decides whether a command line starts this very Python, so that a fork can stand in for it.

`parse` resolves the command as `execvpe` and the kernel would, through PATH and any `#!` line. `why_cold`
then compares what a process fixes as it starts, such as the interpreter's options. A cold start only costs
time, so every doubt must lead to one.
"""

from __future__ import annotations

import glob
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from faultlab.protocol.plan import SITE_FOLDER
from faultlab.system import linux

# Python, the dynamic loader and the C library read these once, as a process starts.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "GLIBC_", "TZ", "COVERAGE_PROCESS_")
_LIBRARY_PATH = "LD_LIBRARY_PATH"
HASH_SEED_VARIABLE = "PYTHONHASHSEED"
_HEAD_BYTES = 4096  # This is enough for the first two lines of a script.
_THROUGH_SHELL = re.compile(
    r"""#!/bin/sh\n'''exec' (?P<beside>"\$\(dirname .*\)"/)?["']?(?P<python>[^"'$\n]+)["']? "\$0" "\$@"\n"""
)
_SHELLS = ("bash", "dash")  # These ignore a child that they have not started, such as a fork server.


@dataclass(frozen=True)
class PythonCommand:
    executable: str
    argv: list[str]  # as the kernel would pass it, with the interpreter of a `#!` line first
    name: str  # as `ps` would show it

    @property
    def program(self) -> list[str]:
        return _split(self.argv)[1]

    @property
    def title(self) -> str:
        return title_of(self.argv)


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the interpreter's own options, and the program: a script, `-m` or `-c`, and what follows."""
    end = 1
    while end < len(argv) and argv[end].startswith("-") and argv[end] not in ("-m", "-c"):
        end += 2 if argv[end] in ("-X", "-W") else 1
    return list(argv[1:end]), list(argv[end:])


_OWN_OPTIONS = _split(sys.orig_argv)[0]  # This is read now, because a fork gets another `orig_argv`.


def title_of(argv: Sequence[str]) -> str:
    """Return the name of the script or module that a Python's command line runs."""
    first, *rest = _split(argv)[1] or ["-"]
    if first == "-m" and rest:
        return rest[0]
    return f"python {first}" if first.startswith("-") else os.path.basename(first)


def candidates(word: str, env: Mapping[str, str]) -> list[str]:
    """Return the paths that `execvpe` would try."""
    return [word] if os.sep in word else [os.path.join(folder, word) for folder in os.get_exec_path(env)]


def parse(
    argv: Sequence[str], paths: Sequence[str], env: Mapping[str, str], cwd: str
) -> PythonCommand | None:
    """Parse a command. Return None unless the first executable of `paths` is this Python or its script."""
    if not (path := _first_executable(paths, cwd)):
        return None
    executable, words = path, list(argv)
    if not _is_this_python(os.path.join(cwd, path)):
        line = _interpreter_line(os.path.join(cwd, path))
        if len(line) not in (1, 2):
            return None
        words = [*line, path, *argv[1:]]
        executable = words[0]
        if os.path.basename(executable) == "env":
            words = words[1:]
            path = executable = _first_executable(candidates(words[0], env), cwd)
        if not _is_this_python(os.path.join(cwd, executable)):
            return None
    return PythonCommand(os.path.abspath(os.path.join(cwd, executable)), words, os.path.basename(path))


def _first_executable(paths: Sequence[str], cwd: str) -> str:
    for path in paths:
        whole = os.path.join(cwd, path)
        if os.path.isfile(whole) and os.access(whole, os.R_OK | os.X_OK):
            return path
    return ""


def _interpreter_line(path: str) -> list[str]:
    """Return the words after `#!`, or the Python to which an installer's shell lines pass the script."""
    fd = os.open(path, os.O_RDONLY)
    try:
        head = os.fsdecode(os.read(fd, _HEAD_BYTES))
    finally:
        os.close(fd)
    if passed_on := _THROUGH_SHELL.match(head):
        folder = os.path.dirname(os.path.realpath(path)) if passed_on["beside"] else ""
        return [os.path.join(folder, passed_on["python"])]
    return head[2:].partition("\n")[0].split() if head.startswith("#!") else []


def _is_this_python(path: str) -> bool:
    # The folder counts too, because it decides which virtual environment a link to Python belongs to.
    try:
        same_folder = os.path.samefile(os.path.dirname(path), os.path.dirname(sys.executable))
        return same_folder and os.path.samefile(path, sys.executable)
    except OSError:
        return False


def of_this_process() -> PythonCommand:
    return PythonCommand(sys.executable, sys.orig_argv, os.fsdecode(linux.read("/proc/self/comm").strip()))


def is_shell(path: str) -> bool:
    try:
        return os.path.basename(os.path.realpath(path)) in _SHELLS
    except OSError:  # From inside the sandbox, the link to the program of a process outside cannot be read.
        return False


def runs_a_shell(word: str, env: Mapping[str, str], cwd: str) -> bool:
    """Return whether the word names a shell, or a script whose `#!` line does."""
    if not (path := _first_executable(candidates(word, env), cwd)):
        return False
    path = os.path.join(cwd, path)
    return is_shell(path) or any(
        os.path.basename(word) in (*_SHELLS, "sh") for word in _interpreter_line(path)
    )


def startup_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a fork can no longer change."""
    return {name: env[name] for name in env if name.startswith(_READ_AT_START) and name != "PYTHONPATH"}


def fixes_hash_seed(env: Mapping[str, str]) -> bool:
    """Return whether all Pythons that start with these variables have one hash seed."""
    return env.get(HASH_SEED_VARIABLE, "").isdigit()


def python_path(env: Mapping[str, str], cwd: str) -> list[str]:
    """Return what PYTHONPATH adds to `sys.path`."""
    entries = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    folders = (os.path.abspath(os.path.join(cwd, entry)) for entry in entries if entry != SITE_FOLDER)
    return list(dict.fromkeys(folders))


def why_cold(command: PythonCommand, env: Mapping[str, str], cwd: str, own: Mapping[str, str]) -> str | None:
    """Return why a fork would differ from a new Python. `own` holds this process's start-up variables."""
    wanted, own = (_as_loader_sees(each, cwd) for each in (startup_variables(env), own))
    if names := sorted(name for name in wanted.keys() | own.keys() if wanted.get(name) != own.get(name)):
        return f"it is given another {names[0]}, which a process reads as it starts"
    # multiprocessing passes its own interpreter's options on, also those that came from variables.
    inherited = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    given, program = _split(command.argv)
    options = [word for word in given if word != "-u" or not own.get("PYTHONUNBUFFERED")]
    if options != inherited and (options or any(word != "-u" for word in _OWN_OPTIONS)):
        return "it is given other options of the interpreter"
    first, *rest = program or [""]
    if not (rest if first in ("-m", "-c") else _is_script(os.path.join(cwd, first))):
        return "it runs neither a script, nor `-m`, nor `-c`"
    return None


def _as_loader_sees(variables: Mapping[str, str], cwd: str) -> dict[str, str]:
    """Drop the folders that hold no library from LD_LIBRARY_PATH. Importing OpenCV adds such a folder."""
    folders = variables[_LIBRARY_PATH].split(os.pathsep) if variables.get(_LIBRARY_PATH) else []
    used = [each for each in folders if "$" in each or glob.glob("*.so*", root_dir=os.path.join(cwd, each))]
    return {**variables, _LIBRARY_PATH: repr(used)}


def _is_script(path: str) -> bool:
    """Return whether the path is Python source, and not a folder, an archive or bytecode."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    return path.endswith(".py") or ("." not in os.path.basename(path) and bool(_interpreter_line(path)))
