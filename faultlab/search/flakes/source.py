"""Reads the user's functions, and makes digests of them that change only if their code does.

A digest leaves out comments, layout and line numbers, so an edit elsewhere in a file does not change it.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from faultlab.history.model import Launch
from faultlab.observe.sites import is_users
from faultlab.protocol.existing_tests import Lines

Digests = dict[str, str]  # by "FILE::NAME", with the file's path from pytest's root folder

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Function(NamedTuple):
    """A function or a method. One that is nested in it is a part of it."""

    name: str  # with the names of its classes, as in "Trainer.save"
    node: ast.FunctionDef | ast.AsyncFunctionDef
    scopes: tuple[ast.Module | ast.ClassDef, ...]  # its module and its classes

    @property
    def lines(self) -> range:
        first = min(node.lineno for node in (self.node, *self.node.decorator_list))
        return range(first, (self.node.end_lineno or first) + 1)


def lines_in(launch: Launch) -> Lines:
    """Return the user's lines on the stacks of all recorded calls."""
    forms = {call.form for call in launch.calls}
    sites = {site for form in forms for site in (form.site, *form.callers) if site}
    return sorted(site for site in sites if is_users(site.file))


def function_at(file: str, line: int) -> Function | None:
    return next((function for function in _functions_in(file) if line in function.lines), None)


def digests_of(lines: Iterable[tuple[str, int]], root: str) -> Digests:
    """Return the digests of the functions that hold these lines."""
    functions = {(file, function.name) for file, line in lines if (function := function_at(file, line))}
    return {f"{os.path.relpath(file, root)}::{name}": _digest(file, name) for file, name in sorted(functions)}


def have_changed(digests: Digests, root: str) -> bool:
    places = (key.rpartition("::") for key in digests)
    now = (_digest(os.path.normpath(os.path.join(root, file)), name) for file, _, name in places)
    return any(new != old for new, old in zip(now, digests.values(), strict=True))


def _digest(file: str, name: str) -> str:
    """Return a digest of a function, and of the constants and imports of its module and classes."""
    functions = tuple(function for function in _functions_in(file) if function.name == name)
    return _digest_of(functions)


@functools.cache
def _digest_of(functions: tuple[Function, ...]) -> str:
    parts = [ast.dump(function.node) for function in functions]
    parts += [_outline(scope) for function in functions for scope in function.scopes]
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]


@functools.cache
def _outline(scope: ast.Module | ast.ClassDef) -> str:
    """Return the statements of a module or a class that define no function."""
    return "\n".join(ast.dump(node) for node in scope.body if not any(_defined_in([node], (scope,), "")))


def _functions_in(file: str) -> list[Function]:
    try:
        status = os.stat(file)
        return _parsed(file, (status.st_mtime_ns, status.st_size))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []


@functools.cache
def _parsed(file: str, _version: object) -> list[Function]:
    module = ast.parse(Path(file).read_bytes())
    return list(_defined_in(module.body, (module,), ""))


def _defined_in(
    nodes: Iterable[ast.AST], scopes: tuple[ast.Module | ast.ClassDef, ...], prefix: str
) -> Iterator[Function]:
    for node in nodes:
        if isinstance(node, _FUNCTIONS):
            yield Function(prefix + node.name, node, scopes)
        elif isinstance(node, ast.ClassDef):
            yield from _defined_in(node.body, (*scopes, node), f"{prefix}{node.name}.")
        elif not isinstance(node, ast.expr):  # A definition may stand in an `if` or a `try`.
            yield from _defined_in(ast.iter_child_nodes(node), scopes, prefix)
