"""Tells from the user's source which variables carry a value from one step to the next.

A variable that is merely overwritten, such as the latest validation loss, loses nothing in a restart. One
that the program updates from its own value, or keeps as the best so far, does.
"""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator

from faultlab.protocol.variables import Kind

_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


@functools.cache
def kinds_in(file: str) -> dict[str, Kind]:
    """Return "best" or "running" for each name, attribute or key that the file treats as such."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already warned of the file's faults once.
            return _kinds(list(ast.walk(ast.parse("".join(linecache.getlines(file))))))
    except Exception:  # The file may have been edited since, or be nested too deeply for a walk from here.
        return {}


def _kinds(nodes: list[ast.AST]) -> dict[str, Kind]:
    rivals = {(name_of(one), _text(other)) for node in nodes for one, other in _compared(node)}
    kinds: dict[str, Kind] = {}
    for node in nodes:
        for target, value in assigned(node):
            name, parts = name_of(target), list(ast.walk(value))
            if any((name, _text(part)) in rivals for part in parts):
                kinds[name] = "best"
            elif isinstance(node, ast.AugAssign) or _text(target) in map(_text, parts):
                kinds.setdefault(name, "running")
    return kinds


def _text(node: ast.AST) -> str:
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) else ""


def name_of(node: ast.AST) -> str:
    """Return the last part of `a`, `a.b` or `a["b"]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _compared(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield the operands of a comparison, both ways round. A function in a condition may compare too."""
    sides: list[list[ast.expr]] = []
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS):
        sides = [[node.left, node.comparators[0]]]
    elif isinstance(node, ast.If):
        sides = [call.args for call in ast.walk(node.test) if isinstance(call, ast.Call)]
    for pair in (pair for pair in sides if len(pair) == 2):
        # An operand may have a margin, as in `loss < best - 1e-4`.
        one, other = (side.left if isinstance(side, ast.BinOp) else side for side in pair)
        if _text(one) and _text(other) and _text(one) != _text(other):
            yield from ((one, other), (other, one))


def assigned(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield each target of an assignment with its value."""
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            elif name_of(target):
                yield target, node.value
