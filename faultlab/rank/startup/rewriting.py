"""Imports a function's module in a rank from its file, with pytest's messages for failed asserts.

It uses private names of pytest, whose oldest supported release `make test-oldest` tries.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


def install(modules: dict[str, str]) -> None:
    """`modules` gives the file of each module, or the folder of a package that has none."""
    sys.meta_path.insert(1, _Finder(modules))


class _Finder:
    def __init__(self, modules: dict[str, str]) -> None:
        self._modules = modules

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        file = self._modules.get(name)
        if file is None:
            return None
        if file.endswith(".py"):
            return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [file]
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        if b"assert" not in source:
            return super().get_code(fullname)
        from _pytest.assertion import rewrite, util

        util._reprcompare = _explain
        file = Path(self.path)
        if cached := rewrite._read_pyc(file, rewrite.get_cache_dir(file) / (file.stem + rewrite.PYC_TAIL)):
            return cached
        tree = ast.parse(source, self.path)
        rewrite.rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _explain(op: str, left: object, right: object) -> str | None:
    from _pytest.assertion import pytest_assertrepr_compare

    lines = pytest_assertrepr_compare(_config(), op, left, right)
    return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%") if lines else None


@functools.cache
def _config() -> Any:
    from _pytest.config import create_terminal_writer, get_config

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    config = get_config()
    config.parse(["-c", os.devnull, "--noconftest", "--capture=no", "--color=no", "-vv"], addopts=False)
    # Before pytest 9.1, a diff asks the terminal reporter for colours, and only a session has a reporter.
    config.get_terminal_writer = functools.partial(create_terminal_writer, config)  # type: ignore[method-assign]
    return config
