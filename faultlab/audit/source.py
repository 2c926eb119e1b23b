"""Reads the job's source, to find the `except` or the `if` behind something that the history shows.

The history has the lines of calls, but not those of the statements that decided which calls were made. What
is found here is a line to change, a save that was not reached or a value to try, and never fails a job.
Nothing is imported or run.
"""

from __future__ import annotations

import ast
import builtins
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from faultlab.protocol.events import Site

_JUMPS = (ast.Return, ast.Continue, ast.Break)
_SAVING = ("torch.save", "torch.distributed.checkpoint.save", "torch.distributed.checkpoint.async_save")


def swallowing_handlers(stack: Sequence[Site], errors: tuple[type[Exception], ...]) -> Iterator[Site]:
    """Yield the `except` clauses that may have ended an error of one of these classes, innermost first.

    `stack` holds the lines through which the error passed, innermost first.
    """
    for site in stack:
        for node in reversed(_enclosing(site)):
            if not (isinstance(node, ast.Try) and _holds(node.body, site.line)):
                continue
            handler = next((each for each in node.handlers if _may_catch(each.type, errors)), None)
            if handler is None or isinstance(handler.body[-1], ast.Raise):
                continue
            yield Site(site.file, handler.lineno)
            if not any(isinstance(inner, ast.Raise) for inner in ast.walk(handler)):
                return


def skipping_branch(skipped: Sequence[Site], after: Sequence[Site]) -> Site | None:
    """Return the `if` by which a rank that had made one call can have left out the next, if only one can.

    Each call is given as its stack, outermost first.
    """
    for depth in reversed(range(len(skipped))):
        site = skipped[depth]
        nodes = _enclosing(site)
        was_here = len(after) > depth and after[:depth] == skipped[:depth]
        since = after[depth].line if was_here and after[depth].line <= site.line else 0
        guards = [node for node in nodes if isinstance(node, ast.If) and node.test.lineno != site.line]
        guards += [
            node
            for outer in nodes
            for node in ast.iter_child_nodes(outer)
            if isinstance(node, ast.If) and _end(node) < site.line and isinstance(node.body[-1], _JUMPS)
        ]
        if lines := {node.lineno for node in guards if node.lineno >= since}:
            return Site(site.file, lines.pop()) if len(lines) == 1 else None
        if was_here:
            break
    return None


def saves_in(file: str) -> Iterator[range]:
    """Yield the lines of each call of torch's saving functions, under whatever name they were imported."""
    nodes = list(ast.walk(parsed(file) or ast.Pass()))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        if isinstance(node, ast.ImportFrom)
        else alias.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    for node in nodes:
        if isinstance(node, ast.Call):
            first, dot, rest = ast.unparse(node.func).partition(".")
            if imported.get(first, first) + dot + rest in _SAVING:
                yield range(node.lineno, (node.end_lineno or node.lineno) + 1)


def compared_strings(files: Iterable[str]) -> dict[str, list[str]]:
    """Return for each name the strings that it is compared with, as in `args.resume == "latest"`."""
    found: dict[str, list[str]] = {}
    for node in (node for file in files for node in ast.walk(parsed(file) or ast.Pass())):
        if isinstance(node, ast.Compare):
            values = [
                inner.value for inner in ast.walk(node.comparators[0]) if isinstance(inner, ast.Constant)
            ]
            for name in re.findall(r"\w+", ast.unparse(node.left).lower()):
                found.setdefault(name, []).extend(value for value in values if isinstance(value, str))
    return found


def parsed(file: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The program's own syntax warnings are not faultlab's to show.
            return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def _enclosing(site: Site) -> list[ast.AST]:
    """Return the nodes around a line, outermost first, from its function or else its module."""
    node = parsed(site.file)
    nodes: list[ast.AST] = []
    while node:
        nodes = [node] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else [*nodes, node]
        parts = (
            part for part in ast.iter_child_nodes(node) if isinstance(part, ast.stmt | ast.ExceptHandler)
        )
        node = next((part for part in parts if part.lineno <= site.line <= _end(part)), None)
    return nodes


def _end(node: ast.stmt | ast.ExceptHandler) -> int:
    return node.end_lineno or node.lineno


def _holds(body: list[ast.stmt], line: int) -> bool:
    return body[0].lineno <= line <= _end(body[-1])


def _may_catch(caught: ast.expr | None, errors: tuple[type[Exception], ...]) -> bool:
    """Return whether an `except` names a built-in base of these errors, or one of torch.distributed's."""
    if caught is None:
        return True
    if isinstance(caught, ast.Tuple):
        return any(_may_catch(each, errors) for each in caught.elts)
    name = ast.unparse(caught).rpartition(".")[2]
    base = getattr(builtins, name, None)
    return name.startswith("Dist") or (isinstance(base, type) and any(issubclass(e, base) for e in errors))
