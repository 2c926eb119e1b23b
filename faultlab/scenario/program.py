"""What `run` names: a script, a module or a function."""

import os
import re

from faultlab.adapters import is_launcher
from faultlab.scenario.problems import shown
from faultlab.scenario.vocabulary import is_dotted_name

_FORMS = "write `train.py args`, `-m package.module args`, `file.py:name` or `package.module:name`"
_INTERPRETERS = re.compile(r"python[\d.]*|bash|sh")


def starts_another_program(word: str) -> bool:
    return is_launcher(word) or bool(_INTERPRETERS.fullmatch(word))


def function(run: tuple[str, ...]) -> tuple[str, str] | None:
    """The file or module, and the name, if `run` is a function."""
    home, _, name = run[0].rpartition(":")
    if (home.endswith(".py") or is_dotted_name(home)) and is_dotted_name(name) and not name.endswith(".py"):
        return home, name
    return None


def file(run: tuple[str, ...]) -> str | None:
    """The file that `run` names, if it names one and not a module."""
    if named := function(run):
        return named[0] if named[0].endswith(".py") else None
    return None if run[0].startswith("-") or starts_another_program(run[0]) else run[0]


def absolute(path: str, here: str = "") -> str:
    """`path`, seen from `here` or else the current folder. One in `${workdir}` is left for run time."""
    if path.startswith("${workdir}"):
        return path
    return os.path.abspath(os.path.join(here, os.path.expanduser(path)))


def located(run: tuple[str, ...], here: str = "") -> tuple[str, ...]:
    """`run` with its file made absolute."""
    path = file(run)
    return run if path is None else (absolute(path, here) + run[0].removeprefix(path), *run[1:])


def checked(run: tuple[str, ...]) -> tuple[str, ...]:
    if starts_another_program(run[0]):
        raise ValueError(f"faultlab starts the ranks itself; leave out {run[0]!r}, or use `command` instead")
    if run[0].startswith("-") and not (run[0] == "-m" and len(run) > 1 and is_dotted_name(run[1])):
        raise ValueError(f"{shown(' '.join(run))} names no program; {_FORMS}")
    if function(run) and len(run) > 1:
        raise ValueError(f"a function takes no arguments; remove {shown(' '.join(run[1:]))}, or use `env`")
    return located(run)
