"""Checks that the programs, modules, functions and variables that a scenario names exist.

These rules read files, but run and import none of them. They report only what is certain to be missing, and
leave anything that depends on the run to the run itself.
"""

import ast
import importlib.util
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from faultlab.adapters.slurm import is_slurm_command
from faultlab.scenario.base import apply
from faultlab.scenario.launch import file_in, starts_another_program, texts_that_start_program
from faultlab.scenario.model import Scenario, flaws_in_then
from faultlab.scenario.placeholders import literal, unset_variable, variable_names
from faultlab.scenario.problems import Flaw, did_you_mean, shown

_LARGEST_PARSED_BYTES = 2 * 1024 * 1024  # A larger file would take seconds to parse.


def flaws(scenario: Scenario, here: Path) -> Iterator[Flaw]:
    """Yield a flaw for each thing that the scenario names and that is missing. `here` is its folder."""
    first, later = _Rules(here, is_first=True), _Rules(here, is_first=False)
    return apply(scenario, first.flaws, lambda scenario: flaws_in_then(scenario, later.flaws))


@dataclass(frozen=True)
class _Rules:
    """The rules for one launch. A later launch is allowed more, since an earlier one may write its files."""

    here: Path
    is_first: bool

    def flaws(self, launch: Scenario) -> Iterator[Flaw]:
        return apply(launch, self._cwd, _run_file, self._modules, self._commands, self._services, _variables)

    def _cwd(self, launch: Scenario) -> Iterator[Flaw]:
        cwd = literal(launch.cwd or "")
        if self.is_first and cwd and not os.path.isdir(cwd):
            yield Flaw(("cwd",), _describe_missing("folder", cwd))

    def _modules(self, launch: Scenario) -> Iterator[Flaw]:
        """Look for the modules in `preload` and `run`."""
        cwd, python_path = literal(launch.cwd or ""), literal(launch.env.get("PYTHONPATH", ""))
        if cwd is None or python_path is None or not self.is_first:
            return  # An earlier launch or a service may write the module.
        added = ":".join(folders for folders in (cwd, python_path) if folders)
        roots = [*added.split(":"), str(self.here), *sys.path]
        hint = "install it, or add its folder to `env: {PYTHONPATH: ...}`"
        for index, module in enumerate(launch.preload):
            if _find_module(module, roots) is None:
                yield Flaw(("preload", index), f"there is no module {module!r}; {hint}")
        if launch.run and file_in(launch.run) is None:
            module, function = launch.function or (launch.run[1], None)
            path = _find_module(module, roots)
            if path is None:
                yield Flaw(("run",), f"there is no module {module!r}; {hint}")
            elif function and path.endswith(".py"):
                yield from _function_is_defined(path, function)

    def _commands(self, launch: Scenario) -> Iterator[Flaw]:
        for index, words in enumerate(launch.command):
            if message := self._problem_with_command(launch, words):
                yield Flaw(("command", index), message)

    def _services(self, launch: Scenario) -> Iterator[Flaw]:
        for name, words in launch.services.items():
            if message := self._problem_with_command(launch, words):
                yield Flaw(("services", name), message)

    def _problem_with_command(self, launch: Scenario, words: tuple[str, ...]) -> str | None:
        executable = literal(words[0])
        if not executable or is_slurm_command(executable):
            return None
        if "/" in executable:
            return self._problem_with_file(launch, executable, os.X_OK)
        if not _is_on_path(launch, executable):
            return f"there is no program {shown(executable)} on PATH; {self._hint_for_program(executable)}"
        script = _script_in(words)
        return self._problem_with_file(launch, script, os.F_OK) if script else None

    def _problem_with_file(self, launch: Scenario, path: str, access: int) -> str | None:
        """Look for a file as the command will, from the working folder."""
        if not self.is_first:
            return None
        if launch.cwd is None and not os.path.isabs(path):
            return f"{path} is looked for in the run's empty folder; write ${{here}}/{path}, or set `cwd`"
        cwd = literal(launch.cwd or "/")
        if cwd is None:
            return None
        path = os.path.join(cwd, path)
        if not os.path.isfile(path):
            return _describe_missing("file", path)
        if not os.access(path, access):
            return f"{path} is not executable; use chmod +x, or put its interpreter before it"
        return None

    def _hint_for_program(self, executable: str) -> str:
        if "=" in executable:
            return "there is no shell, so set variables under `env`"
        if executable.endswith(".py") or executable.startswith("-"):
            return "each item of a `command` list is a whole command, such as `python ${here}/train.py`"
        if os.path.isfile(self.here / executable):
            return f"did you mean ${{here}}/{executable}?"
        return "install it, or give its full path"


def _describe_missing(noun: str, path: str) -> str:
    folder, name = os.path.split(path)
    try:
        siblings = os.listdir(folder)
    except (OSError, UnicodeError):
        siblings = []
    hint = did_you_mean(name, siblings, otherwise="check the path, which starts at the scenario's folder")
    return f"there is no {noun} {path}; {hint}"


def _variables(launch: Scenario) -> Iterator[Flaw]:
    texts = texts_that_start_program(launch)
    if resumes := launch.expect.resumes:
        texts["expect"] = [*resumes.args, *resumes.env.values()]
    texts["audit"] = launch.audit.resume
    for key, words in texts.items():
        for name in variable_names(words):
            if name not in os.environ:
                yield Flaw((key,), unset_variable(name))


def _run_file(launch: Scenario) -> Iterator[Flaw]:
    path = literal(file_in(launch.run) or "") if launch.run else None
    if not path:
        return
    if not (os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))):
        yield Flaw(("run",), _describe_missing("file", path))
    elif launch.function:
        yield from _function_is_defined(path, launch.function[1])


def _function_is_defined(path: str, dotted_name: str) -> Iterator[Flaw]:
    name = dotted_name.partition(".")[0]
    try:
        with open(path, "rb") as stream:
            names = _top_level_names(stream.read(_LARGEST_PARSED_BYTES + 1))
    except OSError:
        return
    if names is not None and not names & {name, "*", "__getattr__"}:
        hint = did_you_mean(name, names, otherwise="define it at the top level of that file")
        yield Flaw(("run",), f"{path} has no function {name!r}; {hint}")


@lru_cache(maxsize=8)  # Every case of a matrix asks about the same file.
def _top_level_names(source: bytes) -> frozenset[str] | None:
    """Return the names that a module binds at its top level, or None if it cannot be parsed."""
    if len(source) > _LARGEST_PARSED_BYTES:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return frozenset(_bound_names(ast.parse(source).body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # The run will show Python's own traceback.


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names that these statements bind. `*` means that they may bind any name."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id == "globals"):
            yield "*" if node.id == "globals" else node.id
        else:
            yield from _bound_names(ast.iter_child_nodes(node))


def _find_module(module: str, roots: list[str]) -> str | None:
    """Return the module's source file, "" if it may exist without one, or None if it does not exist."""
    top, *rest = module.split(".")
    places = [os.path.join(root, top) for root in roots]
    try:
        spec = importlib.util.find_spec(top)  # This imports nothing, since the name has no parent.
    except (ImportError, ValueError):
        return ""
    if spec and spec.submodule_search_locations:
        places += spec.submodule_search_locations
    for place in places:
        stem = os.path.join(place, *rest)
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if os.path.isfile(path):
                return path
    # Compiled modules, namespace packages and aliases such as os.path have no file to look into.
    return "" if spec or any(map(os.path.isdir, places)) else None


def _is_on_path(launch: Scenario, executable: str) -> bool:
    """Search PATH, and the folder of this Python, which the harness adds to it."""
    folders = literal(launch.env["PATH"]) if "PATH" in launch.env else os.environ.get("PATH", os.defpath)
    return folders is None or bool(shutil.which(executable, path=f"{folders}:{Path(sys.executable).parent}"))


def _script_in(words: tuple[str, ...]) -> str | None:
    """Return the script that the command gives to a well-known interpreter or launcher, if it does."""
    if not starts_another_program(words[0]):
        return None
    for word in words[1:]:
        if re.fullmatch(r"-[a-z]*[cm]|--module", word):
            break
        if word.endswith((".py", ".sh")) and not word.startswith("-"):
            return literal(word)
    return None
