"""Reads from the source which `try` and `with` statements an error at a call would pass through."""

from __future__ import annotations

import ast
import builtins
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from faultlab.audit.evidence import in_users_folder
from faultlab.audit.source import parsed
from faultlab.checks.analysis.stray_calls import stack_of
from faultlab.history.model import Call
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.runner.result import Run

_ERRORS = (RuntimeError, OSError)  # An injected error, a lost peer and a full disk are among these.
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MOST_FILES_CACHED = 256


class Handler(NamedTuple):
    site: Site
    is_try: bool  # Otherwise it is a `with`.
    may_end_error: bool  # It has an `except` that does not end by raising.


def handlers_of(run: Run, call: Call) -> frozenset[Handler]:
    """Return the handlers around a call, in the user's code and in any library on the stack but torch.

    A line whose source cannot be read counts as a handler of its own.
    """
    handlers: set[Handler] = set()
    for site in [*in_users_folder(run, stack_of(call)), *call.form.library_callers]:
        by_line = _by_line(site.file, os.stat(site.file).st_mtime_ns) if os.path.isfile(site.file) else None
        around = [Handler(site, True, True)] if by_line is None else by_line.get(site.line, ())
        handlers.update(handler for handler in around if handler.is_try or is_users(site.file))
    return frozenset(handlers)


@functools.lru_cache(_MOST_FILES_CACHED)
def _by_line(file: str, _modified_ns: int) -> dict[int, tuple[Handler, ...]] | None:
    """Return the handlers around each line, within its own function."""
    tree = parsed(file)
    return dict(_lines(file, tree, ())) if tree else None


def _lines(
    file: str, node: ast.AST, around: tuple[Handler, ...]
) -> Iterator[tuple[int, tuple[Handler, ...]]]:
    """Yield the lines of a node with their handlers. A later entry for a line replaces an earlier one."""
    if isinstance(node, ast.stmt):
        yield from ((line, around) for line in range(node.lineno, (node.end_lineno or node.lineno) + 1))
    for field, value in ast.iter_fields(node):
        inner = () if isinstance(node, _SCOPES) else (*around, *_own_handlers(file, node, field))
        for child in value if isinstance(value, list) else ():
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from _lines(file, child, inner)


def _own_handlers(file: str, node: ast.AST, field: str) -> Iterator[Handler]:
    """Yield the handler that a statement puts around one of its parts, such as its `body`."""
    if isinstance(node, ast.With | ast.AsyncWith):
        # torch's own context managers, such as `torch.no_grad()`, only switch a mode back.
        if not all(ast.unparse(item.context_expr).startswith("torch.") for item in node.items):
            yield Handler(Site(file, node.lineno), False, False)
    elif isinstance(node, ast.stmt) and field != "finalbody":
        clauses = getattr(node, "handlers", ()) if field == "body" else ()
        catching = [clause for clause in clauses if _may_catch(clause.type)]
        if catching or getattr(node, "finalbody", None):
            yield Handler(Site(file, node.lineno), True, not all(map(_always_raises, catching)))


def _may_catch(caught: ast.expr | None) -> bool:
    """Return False only for built-in classes that have nothing to do with these errors."""
    if isinstance(caught, ast.Tuple):
        return any(map(_may_catch, caught.elts))
    kind = getattr(builtins, caught.id, None) if isinstance(caught, ast.Name) else None
    return not isinstance(kind, type) or any(issubclass(e, kind) or issubclass(kind, e) for e in _ERRORS)


def _always_raises(clause: ast.ExceptHandler) -> bool:
    jumps = (ast.Return, ast.Continue, ast.Break)
    return isinstance(clause.body[-1], ast.Raise) and not any(isinstance(n, jumps) for n in ast.walk(clause))
