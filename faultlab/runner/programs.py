"""Describes the program of a launch, be it a script or a function, so that its ranks can run it."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from faultlab.observe import sites
from faultlab.protocol.plan import Program
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape


class Function:
    """A Python callable as a program: a closure, a lambda or a test's body. It is pickled once."""

    def __init__(self, function: Callable[..., object], *, replay: str | None = None) -> None:
        from faultlab.runner.pickling import pickled

        self._inner = inspect.unwrap(getattr(function, "func", function))
        module_name = getattr(self._inner, "__module__", "")
        self._module = sys.modules.get(module_name)
        self.name = getattr(self._inner, "__name__", "function")
        self.identity = module_name, getattr(self._inner, "__qualname__", self.name)
        is_in_main = getattr(self._module, "__name__", "__main__") == "__main__"
        self.pickle = pickled(function, self.name, with_globals=is_in_main)
        self.address = self._address() if function is self._inner else None
        self.replay = replay  # the command that runs it again, if no scenario file can name it

    def modules(self) -> dict[str, str]:
        """Return the files of the modules that a rank must load by path, by their names.

        These are the function's module, the modules whose asserts pytest has rewritten, and their packages.
        """
        modules = [module for module in list(sys.modules.values()) if _is_test_module(module)]
        if self._module and self._module.__name__ != "__main__" and not _is_installed(self._module):
            modules.append(self._module)
        names: set[str] = set()
        for module in modules:
            names.update(itertools.accumulate(module.__name__.split("."), "{}.{}".format))
        return {name: _location(sys.modules.get(name)) for name in names}

    def _address(self) -> str | None:
        """Return the `FILE:NAME` by which a scenario file can name a top-level function."""
        file = getattr(self._module, "__file__", None)
        is_top_level = getattr(self._module, self.name, None) is self._inner
        return escape(f"{os.path.abspath(file)}:{self.name}") if file and is_top_level else None


def _is_installed(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return file is not None and not sites.is_users(file)


def _is_test_module(module: object) -> bool:
    if type(module) is not ModuleType or "@pytest_ar" not in vars(module):
        return False
    return not _is_installed(module) and not module.__name__.startswith("faultlab.")


def _location(module: ModuleType | None) -> str:
    found: Any = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return str(found)


def program_of(
    scenario: Scenario, function: Function | None, fill: Callable[[str], str], pickle_path: str
) -> tuple[Program | None, tuple[str, ...]]:
    """Return the program of a launch, and the modules that faultlab needs in order to start it."""
    path = [os.path.abspath(entry) for entry in sys.path]
    if function and not scenario.command and scenario.run in (None, (function.address,)):
        Path(pickle_path).write_bytes(function.pickle)
        modules = function.modules()
        # A test module imports these at its top, and each rank would pay for that anew.
        imports = ("dill", "pytest", "faultlab.api") if "pytest" in sys.modules else ("dill",)
        return Program("function", pickle=pickle_path, path=path, modules=modules), imports
    if scenario.run is None:
        return None, ()
    if scenario.function is None:
        return Program("script", argv=list(scenario.run)), ()
    home, name = scenario.function
    if not home.endswith(".py"):
        return Program("function", function=[home, name], path=path), ()
    file = Path(fill(home))
    module = file.stem if file.stem not in sys.stdlib_module_names else f"{file.stem}_program"
    has_asserts = file.is_file() and b"assert" in file.read_bytes()
    program = Program(
        "function", function=[module, name], path=[str(file.parent), *path], modules={module: str(file)}
    )
    return program, ("pytest",) if has_asserts else ()


def self_contained(scenario: Scenario) -> Scenario:
    """Add the folders of the modules that a scenario names to its PYTHONPATH, so that it runs anywhere."""
    modules: list[str] = []
    for launch in scenario.launches():
        modules += launch.preload
        if launch.run and launch.run[0] == "-m":
            modules.append(launch.run[1])
        elif launch.function and not launch.function[0].endswith(".py"):
            modules.append(launch.function[0])
    path = scenario.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    missing = [folder for folder in _folders_holding(scenario, modules) if folder not in path]
    if not missing:
        return scenario
    pythonpath = os.pathsep.join(entry for entry in missing + path if entry)
    return scenario.replace(env=scenario.env | {"PYTHONPATH": pythonpath})


def _folders_holding(scenario: Scenario, modules: list[str]) -> list[str]:
    """Return the scenario's folder and the current folder, each only if it holds one of the modules."""
    tops = {module.partition(".")[0] for module in modules}
    folders = [scenario.here, Path.cwd()] if scenario.source and scenario.here else [Path.cwd()]
    return [
        str(folder)
        for folder in dict.fromkeys(folders)
        if any((folder / top).is_dir() or (folder / f"{top}.py").is_file() for top in tops)
    ]
