"""Whether the programs that a scenario names exist. It looks at files, and runs none of them."""

import ast
import importlib.util
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

from faultlab.scenario import program
from faultlab.scenario.base import apply, under
from faultlab.scenario.model import Launch, Scenario
from faultlab.scenario.placeholders import literal, unset_variable, variable_names
from faultlab.scenario.problems import Flaw, nearest, shown

_LARGEST_PARSED_BYTES = 2 * 1024 * 1024


def flaws(scenario: Scenario, here: Path) -> Iterator[Flaw]:
    return apply(scenario, partial(_launch, here, True), partial(_then, here))


def _launch(here: Path, first: bool, launch: Scenario) -> Iterator[Flaw]:
    rules = (_cwd, _file, _modules, _commands, _services, _variables)
    return apply(launch, *(partial(rule, here=here, first=first) for rule in rules))


def _then(here: Path, scenario: Scenario) -> Iterator[Flaw]:
    def own(entry: Launch) -> Iterator[Flaw]:
        found = _launch(here, False, scenario._followed_by(entry))
        return (flaw for flaw in found if flaw.path[0] in entry.model_fields_set)

    for index, entry in enumerate(scenario.then):
        yield from under(("then", index), apply(entry, own))


def _missing(noun: str, path: str) -> str:
    folder, name = os.path.split(path)
    try:
        guess = nearest(name, os.listdir(folder))
    except (OSError, UnicodeError):
        guess = None
    remedy = f"did you mean {guess!r}?" if guess else "check the path, which starts at the scenario's folder"
    return f"there is no {noun} {path}; {remedy}"


def _variables(launch: Scenario, *, here: Path, first: bool) -> Iterator[Flaw]:
    resumes = launch.expect.resumes
    texts = {
        "run": launch.run or (),
        "command": chain(*launch.command),
        "services": chain(*launch.services.values()),
        "env": launch.env.values(),
        "expect": [*resumes.args, *resumes.env.values()] if resumes else (),
    }
    for key, words in texts.items():
        yield from (
            Flaw((key,), unset_variable(name)) for name in variable_names(words) if name not in os.environ
        )


def _cwd(launch: Scenario, *, here: Path, first: bool) -> Iterator[Flaw]:
    if first and launch.cwd and (cwd := literal(launch.cwd)) and not os.path.isdir(cwd):
        yield Flaw(("cwd",), _missing("folder", cwd))


def _file(launch: Scenario, *, here: Path, first: bool) -> Iterator[Flaw]:
    path = launch.run and literal(program.file(launch.run) or "")
    if not path:
        return
    if not (os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))):
        yield Flaw(("run",), _missing("file", path))
    elif launch.function:
        yield from _function(path, launch.function[1])


def _function(path: str, dotted_name: str) -> Iterator[Flaw]:
    name = dotted_name.partition(".")[0]
    names = _names_in(path)
    if names is not None and not names & {name, "*", "__getattr__"}:
        guess = nearest(name, names)
        remedy = f"did you mean {guess!r}?" if guess else "define it at the top level of that file"
        yield Flaw(("run",), f"{path} has no function {name!r}; {remedy}")


def _names_in(path: str) -> frozenset[str] | None:
    """The names that a file binds at its top level, or None if that cannot be told."""
    try:
        with open(path, "rb") as stream:
            source = stream.read(_LARGEST_PARSED_BYTES + 1)
    except OSError:
        return None
    return _parsed_names(source) if len(source) <= _LARGEST_PARSED_BYTES else None


@lru_cache(maxsize=8)  # every case of a matrix asks
def _parsed_names(source: bytes) -> frozenset[str] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return frozenset(_bound(ast.parse(source).body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # the run shows Python's own traceback


def _bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id == "globals"):
            yield "*" if node.id == "globals" else node.id
        else:
            yield from _bound(ast.iter_child_nodes(node))


def _modules(launch: Scenario, *, here: Path, first: bool) -> Iterator[Flaw]:
    extra = [literal(launch.cwd or ""), literal(launch.env.get("PYTHONPATH", ""))]
    if None in extra or not first:
        return  # an earlier launch or a service may write the module
    roots = [*":".join(filter(None, extra)).split(":"), str(here), *sys.path]
    remedy = "install it, or add its folder to `env: {PYTHONPATH: ...}`"
    for index, module in enumerate(launch.preload):
        if _module_path(module, roots) is None:
            yield Flaw(("preload", index), f"there is no module {module!r}; {remedy}")
    if launch.run and program.file(launch.run) is None:
        module, name = launch.function or (launch.run[1], None)
        if (path := _module_path(module, roots)) is None:
            yield Flaw(("run",), f"there is no module {module!r}; {remedy}")
        elif name and path.endswith(".py"):
            yield from _function(path, name)


def _module_path(module: str, roots: list[str]) -> str | None:
    """Its source file; "" if it may exist without one; None if it does not exist."""
    top, *rest = module.split(".")
    places = [os.path.join(root, top) for root in roots]
    try:
        spec = importlib.util.find_spec(top)  # imports nothing, since the name has no parent
    except (ImportError, ValueError):
        return ""
    places += (spec and spec.submodule_search_locations) or []
    for place in places:
        stem = os.path.join(place, *rest)
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if os.path.isfile(path):
                return path
    # Compiled modules, namespace packages and aliases such as os.path have no file to look into.
    return "" if spec or any(map(os.path.isdir, places)) else None


def _commands(launch: Scenario, *, here: Path, first: bool) -> Iterator[Flaw]:
    for index, words in enumerate(launch.command):
        for message in _command(launch, words, here, first):
            yield Flaw(("command", index), message)


def _services(launch: Scenario, *, here: Path, first: bool) -> Iterator[Flaw]:
    for name, words in launch.services.items():
        for message in _command(launch, words, here, first):
            yield Flaw(("services", name), message)


def _command(launch: Scenario, words: tuple[str, ...], here: Path, first: bool) -> Iterator[str]:
    if not (executable := literal(words[0])):
        return
    if "/" in executable:
        yield from _path_in_command(launch, executable, here, first, os.X_OK)
    elif not _on_path(launch, executable):
        yield f"there is no program {shown(executable)} on PATH; {_executable_remedy(executable, here)}"
    elif script := _script(words):
        yield from _path_in_command(launch, script, here, first, os.F_OK)


def _on_path(launch: Scenario, executable: str) -> bool:
    folders = literal(launch.env["PATH"]) if "PATH" in launch.env else os.environ.get("PATH", os.defpath)
    return folders is None or bool(shutil.which(executable, path=f"{folders}:{Path(sys.executable).parent}"))


def _executable_remedy(executable: str, here: Path) -> str:
    if "=" in executable:
        return "there is no shell, so set variables under `env`"
    if executable.endswith(".py") or executable.startswith("-"):
        return "each item of a `command` list is a whole command, such as `python ${here}/train.py`"
    if os.path.isfile(here / executable):
        return f"did you mean ${{here}}/{executable}?"
    return "install it, or give its full path"


def _script(words: tuple[str, ...]) -> str | None:
    """The script that a well-known interpreter or launcher is given."""
    if not program.starts_another_program(words[0]):
        return None
    for word in words[1:]:
        if re.fullmatch(r"-[a-z]*[cm]|--module", word):
            break
        if word.endswith((".py", ".sh")) and not word.startswith("-"):
            return literal(word)
    return None


def _path_in_command(launch: Scenario, path: str, here: Path, first: bool, access: int) -> Iterator[str]:
    if not first:
        return  # an earlier launch may write it
    if launch.cwd is None and not os.path.isabs(path):
        yield f"{path} is looked for in the run's empty folder; write ${{here}}/{path}, or set `cwd`"
    elif (cwd := literal(launch.cwd or "/")) is not None:
        path = os.path.join(cwd, path)
        if not os.path.isfile(path):
            yield _missing("file", path)
        elif not os.access(path, access):
            yield f"{path} is not executable; use chmod +x, or put its interpreter before it"
