"""Lets a module be preloaded that reads the rank only to store it in an attribute of a function.

Lightning and torchmetrics do that, with `rank_zero_only.rank = ...`. Such a statement is undone after the
preloading, and runs again at the program's own import. That is right only if no import has used the value.
So a `_StandIn` takes its place during the preloading, and gives away any module that uses it or keeps it.
"""

from __future__ import annotations

import ast
import contextlib
import sys
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

_MISSING: Any = object()


class _StandIn:
    """Acts as a number, and calls back whenever it is used."""

    def __init__(self, value: int, on_use: Callable[[], None]) -> None:
        self.value, self.on_use = value, on_use

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` asks for this.
        self.on_use()
        return int


def _delegating(name: str) -> Callable[..., Any]:
    def method(stand_in: _StandIn, *args: Any) -> Any:
        stand_in.on_use()
        return getattr(stand_in.value, name)(*args)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "int", "index", "float", "repr", "format"):
    setattr(_StandIn, f"__{_name}__", _delegating(f"__{_name}__"))
for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(_StandIn, f"__{_name}__", _delegating(f"__{_name}__"))
    setattr(_StandIn, f"__r{_name}__", _delegating(f"__r{_name}__"))


def _plain(value: Any) -> Any:
    return value.value if type(value) is _StandIn else value


class StoredRank:
    """A statement `function.name = ...` at the top level of a module, which reads the rank."""

    def __init__(self, statement: ast.Assign, frame: FrameType, function: FunctionType, name: str) -> None:
        self.lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
        self._code = compile(ast.Module([statement], []), frame.f_code.co_filename, "exec", dont_inherit=True)
        self._globals, self._attributes, self._name = frame.f_globals, vars(function), name
        self._before = _plain(self._attributes.get(name, _MISSING))
        self._value: Any = _MISSING
        self._used: dict[str, object] = {}  # the globals that the statement names, as they were then
        self._stand_in: Callable[[], object] = lambda: None

    @classmethod
    def running_in(cls, frame: FrameType, on_use: Callable[[], None]) -> StoredRank | None:
        """Return the statement that a module's frame is running, if it has this form, and watch its value."""
        statements: list[ast.stmt] = []
        with contextlib.suppress(OSError, SyntaxError), open(frame.f_code.co_filename, "rb") as file:
            statements = ast.parse(file.read()).body
        match [each for each in statements if each.lineno <= frame.f_lineno <= (each.end_lineno or 0)]:
            case [ast.Assign(targets=[ast.Attribute(value=ast.Name(id=owner), attr=name)]) as statement]:
                if isinstance(function := frame.f_globals.get(owner), FunctionType):
                    stored = cls(statement, frame, function, name)
                    stored._watch_when_over(frame, on_use)
                    return stored
        return None

    def _watch_when_over(self, frame: FrameType, on_use: Callable[[], None]) -> None:
        tracer, frames_tracer = sys.gettrace(), frame.f_trace

        def trace(frame: FrameType, event: str, _: object) -> Any:
            if event == "line" and frame.f_lineno in self.lines:
                return trace
            sys.settrace(tracer)
            frame.f_trace = frames_tracer
            self._value = _plain(self._attributes.get(self._name, _MISSING))
            self._used = {name: self._globals.get(name) for name in self._code.co_names}
            self.watch(on_use)
            return None

        frame.f_trace = trace
        sys.settrace(lambda *_: None)

    def watch(self, on_use: Callable[[], None]) -> None:
        if type(self._value) is int:
            self._attributes[self._name] = stand_in = _StandIn(self._value, on_use)
            self._stand_in = weakref.ref(stand_in)

    def stop_watching(self) -> bool:
        """Put the value back. Return whether running the statement again is all that a fork needs."""
        is_unchanged = type(self._value) is int and _plain(self._attributes.get(self._name)) == self._value
        if is_unchanged:
            self._attributes[self._name] = self._value
        has_its_names = all(self._globals.get(name) is value for name, value in self._used.items())
        return is_unchanged and has_its_names and self._stand_in() is None

    def undo(self) -> None:
        if self._before is _MISSING:
            self._attributes.pop(self._name, None)
        else:
            self._attributes[self._name] = self._before

    def run_again(self) -> None:
        exec(self._code, self._globals)
