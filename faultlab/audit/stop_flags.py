"""Follows the flag that a SIGTERM handler sets through the job's source, to the statements that act on it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from faultlab.audit.statements import FUNCTIONS, Source, number_in
from faultlab.protocol.events import Site
from faultlab.training.recording.assignments import assigned, name_of

_SETTERS = ("set", "append", "add", "update")  # of an Event, a list, a set or a dict
_EXITS = ("exit", "_exit", "SystemExit")


class StopFlag:
    """What a handler sets. `installs` are the lines that called `signal.signal`."""

    def __init__(self, source: Source, installs: Sequence[Site]) -> None:
        self._source = source
        calls = (call for call in source.calls_of("signal") if source.site_of(call) in installs)
        given = [handler for call in calls for handler in call.args[1:2]]
        functions = [node for node in source.nodes if isinstance(node, FUNCTIONS)]
        handlers = [*given, *(each for each in functions if each.name in map(name_of, given))]
        self._in_handler = {node for handler in handlers for node in ast.walk(handler)}
        self._own = {name_of(target) for node in self._in_handler for target in _set_by(node)} - {""}
        self._returns = [
            (scope, node.value)
            for node in source.nodes
            if isinstance(node, ast.Return) and node.value
            if isinstance(scope := source.scope_of(node), FUNCTIONS)
        ]

    def test_without_agreement(self) -> Site | None:
        """Return the line at which a rank's own flag, and not a reduced one, makes it leave."""
        source, own = self._source, set(self._own)
        own |= {name_of(target) for target, value in source.assignments if name_of(value) in own} - {""}
        values = (value for target, value in source.assignments if name_of(target) in own)
        if any(value not in self._in_handler and _has_call(value, "item", "bool") for value in values):
            return None  # The job overwrites the flag, as with the reduced value.
        scopes = [scope for scope, _ in self._returns]
        getters = {f for f, value in self._returns if scopes.count(f) == 1 and _is_test_of(value, own)}
        own |= {getter.name for getter in getters}
        tests = [value for scope, value in self._returns if scope not in getters]
        tests += [
            node.test
            for node in source.nodes
            if isinstance(node, ast.While) or (isinstance(node, ast.If) and any(map(_leaves, _body_of(node))))
        ]
        return source.only(t for t in tests if t not in self._in_handler and _is_test_of(t, own))

    def exit_with_0(self) -> Site | None:
        """Return the exit, or else the `return` or `break`, by which the job can leave with status 0."""
        leaving = [node for node in self._once_told() if _leaves(node) and not _has_other_status(node)]
        exits = [node for node in leaving if isinstance(node, ast.Call)]
        return self._source.only(exits or (node for node in leaving if node not in self._in_handler))

    def sleep_beyond(self, grace_s: float) -> Site | None:
        """Return the sleep that the signal leads to, if it alone outlasts the grace period."""
        calls = (node for node in self._once_told() if isinstance(node, ast.Call) and node.args)
        sleeps = (call for call in calls if name_of(call.func) == "sleep")
        return self._source.only(call for call in sleeps if (number_in(call.args[0]) or 0) >= grace_s)

    def _once_told(self) -> set[ast.AST]:
        """Return the handler's nodes, and those in the branches that the flag or a value from it chooses."""
        source, names = self._source, set(self._own)
        flows = [(name_of(target), value) for target, value in source.assignments]
        flows += [(node.target.id, node.value) for node in source.nodes if isinstance(node, ast.NamedExpr)]
        flows += [(scope.name, value) for scope, value in self._returns]
        inputs = [(name, set(map(name_of, ast.walk(value)))) for name, value in flows if name]
        while more := {name for name, used in inputs if name not in names and used & names}:
            names |= more
        return self._in_handler | {
            part
            for node in source.nodes
            if isinstance(node, ast.If) and not isinstance(node.test, ast.UnaryOp)
            if not names.isdisjoint(map(name_of, ast.walk(node.test)))
            for part in _body_of(node)
        }


def _set_by(node: ast.AST) -> Iterator[ast.AST]:
    yield from (target for target, _ in assigned(node))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _SETTERS:
        yield node.func.value


def _body_of(branch: ast.If) -> Iterator[ast.AST]:
    return (part for statement in branch.body for part in ast.walk(statement))


def _has_call(node: ast.AST, *names: str) -> bool:
    return any(isinstance(part, ast.Call) and name_of(part.func) in names for part in ast.walk(node))


def _is_test_of(node: ast.AST, names: set[str]) -> bool:
    """Return whether a flag itself decides an expression, and not something that it was passed to."""
    if isinstance(node, ast.BoolOp):
        return any(_is_test_of(value, names) for value in node.values)
    if isinstance(node, ast.UnaryOp):
        return _is_test_of(node.operand, names)
    if isinstance(node, ast.Call) and not node.args:
        func = node.func
        return _is_test_of(
            func.value if isinstance(func, ast.Attribute) and func.attr == "is_set" else func, names
        )
    return name_of(node) in names


def _leaves(node: ast.AST) -> bool:
    return isinstance(node, ast.Return | ast.Break) or (
        isinstance(node, ast.Call) and name_of(node.func) in _EXITS
    )


def _has_other_status(node: ast.AST) -> bool:
    given = node.args[:1] if isinstance(node, ast.Call) else [getattr(node, "value", None)]
    return any(isinstance(value, ast.Constant) and value.value for value in given)
