"""Searches the job's source for the statement that did something which the history shows.

Each search names a line only if exactly one statement can have done it. Variables and functions are known by
the last part of their names, so `self.best` and `stopper.best` are one variable. As in `source.py`, nothing
is imported or run, and no verdict depends on what is found.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from faultlab.audit.source import parsed
from faultlab.protocol.events import Site
from faultlab.protocol.variables import number_text
from faultlab.training.recording.assignments import assigned, name_of

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

_MOST_FILES = 200
_LISTINGS = ("glob", "iglob", "rglob", "iterdir", "listdir", "scandir")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class Source:
    """Some files of the user's, with the modules beside them that they import."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files: dict[ast.AST, str] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        waiting = list(dict.fromkeys(files))
        roots = list(dict.fromkeys(Path(file).parent for file in waiting))
        for count, file in enumerate(waiting):
            tree = parsed(file) if count < _MOST_FILES else None
            for node in ast.walk(tree) if tree else ():
                self._files[node] = file
                self._parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
                waiting += {*_imported(node, [Path(file).parent, *roots])} - {*waiting}
        self.nodes = list(self._files)
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.assignments = [pair for node in self.nodes for pair in assigned(node)]

    def calls_of(self, *names: str) -> list[ast.Call]:
        return [call for call in self.calls if name_of(call.func) in names]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that enclose a node, innermost first, up to its function or else its module."""
        while node in self._parents:
            yield (node := self._parents[node])
            if isinstance(node, FUNCTIONS):
                return

    def scope_of(self, node: ast.AST) -> ast.AST:
        return [node, *self.around(node)][-1]

    def site_of(self, node: ast.AST) -> Site:
        return Site(self._files[node], getattr(node, "lineno", 0))

    def only(self, nodes: Iterable[ast.AST]) -> Site | None:
        """Return the line of these nodes, if they have just one."""
        sites = set(map(self.site_of, nodes))
        return sites.pop() if len(sites) == 1 else None


def _imported(node: ast.AST, folders: Sequence[Path]) -> Iterator[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        package = getattr(node, "module", None) or ""
        for name in (package, *(f"{package}.{alias.name}" for alias in node.names)):
            paths = (folder / f"{name.strip('.').replace('.', '/')}.py" for folder in folders)
            yield from (str(path) for path in paths if path.is_file())


def number_in(node: ast.AST) -> float | None:
    """Return the value of a literal number, which may be an infinity."""
    text = ast.unparse(node).replace("float(", "").strip(")").replace("'", "")
    try:
        return float(text.replace("math.", "").replace("np.", ""))
    except ValueError:
        return None


def process_start(source: Source, commands: Sequence[str]) -> Site | None:
    """Return the `Popen` whose literal words are all in one of these command lines."""

    def fits(call: ast.Call) -> bool:
        parts = (part for argument in call.args[:1] for part in ast.walk(argument))
        texts = (part.value for part in parts if isinstance(part, ast.Constant))
        words = [word for text in texts if isinstance(text, str) for word in text.split()]
        # A command line is recorded only up to some length, and with its quotes.
        return bool(words) and any(all(word in command for word in words[:3]) for command in commands)

    return source.only(call for call in source.calls_of("Popen") if fits(call))


def rate_assignment(source: Source) -> Site | None:
    """Return the assignment to a group's `["lr"]`, unless a scheduler may follow a rank's own metric."""
    if source.calls_of("ReduceLROnPlateau"):
        return None
    targets = (target for target, _ in source.assignments if isinstance(target, ast.Subscript))
    return source.only(
        target
        for target in targets
        if name_of(target) == "lr"
        if any("param_groups" in map(name_of, ast.walk(part)) for part in _with_loops(source, target))
    )


def _with_loops(source: Source, node: ast.AST) -> list[ast.AST]:
    return [node, *(outer.iter for outer in source.around(node) if isinstance(outer, ast.For))]


def choice_by_text(source: Source) -> Site | None:
    """Return the `max` or sort with no key that is applied to the listing of a folder."""

    def lists(node: ast.AST) -> bool:
        return any(isinstance(part, ast.Call) and name_of(part.func) in _LISTINGS for part in ast.walk(node))

    def sorts_listing(call: ast.Call) -> bool:
        operands = [call.func] if name_of(call.func) == "sort" else call.args
        if len(operands) != 1 or any(keyword.arg == "key" for keyword in call.keywords):
            return False
        scope = list(ast.walk(source.scope_of(call)))
        bound = [pair for node in scope for pair in assigned(node)]
        bound += [(node.target, node.value) for node in scope if isinstance(node, ast.NamedExpr)]
        names = {name_of(part) for part in ast.walk(operands[0])} - {""}
        values = [operands[0], *(value for target, value in bound if name_of(target) in names)]
        is_numeric = any(name_of(part) == "int" for value in values for part in ast.walk(value))
        return any(map(lists, values)) and not is_numeric

    return source.only(call for call in source.calls_of("max", "sorted", "sort") if sorts_listing(call))


def reset(source: Source, name: str, text: str) -> Site | None:
    """Return the assignment that gives a variable the literal value `text` after it was restored."""
    own = [(target, value) for target, value in source.assignments if name_of(target) == name]
    restores = [target for target, value in own if _looks_up_key(value)]
    plain = (pair for pair in own if not isinstance(next(source.around(pair[0])), ast.AugAssign))
    literal = {target: number for target, value in plain if (number := number_in(value)) is not None}

    def undoes(target: ast.AST, restore: ast.AST) -> bool:
        scope = source.scope_of(target)
        if scope is source.scope_of(restore):
            statement = next(outer for outer in source.around(target) if isinstance(outer, ast.stmt))
            block = getattr(next(source.around(statement)), "body", [])
            earlier = block[: block.index(statement)] if statement in block else []
            return any(outer in earlier for outer in source.around(restore))
        # A constructor runs before the load, and a method that also updates the field does so in training.
        is_called = isinstance(scope, FUNCTIONS) and scope.name != "__init__" and source.calls_of(scope.name)
        updates = any(other not in literal and source.scope_of(other) is scope for other, _ in own)
        return isinstance(target, ast.Attribute) and bool(is_called) and not updates

    return source.only(
        target
        for target, number in literal.items()
        if number_text(number) == text and any(undoes(target, restore) for restore in restores)
    )


def _looks_up_key(value: ast.AST) -> bool:
    """Return whether an expression has a part such as `state["best"]` or `state.get("best")`."""
    keys = [part.slice for part in ast.walk(value) if isinstance(part, ast.Subscript)]
    gets = (part for part in ast.walk(value) if isinstance(part, ast.Call) and name_of(part.func) == "get")
    keys += [key for call in gets for key in call.args[:1]]
    return any(isinstance(key, ast.Constant) and isinstance(key.value, str) for key in keys)


def batch_dropping(source: Source, fetches: Sequence[Site]) -> Site | None:
    """Return the `islice` or the `if ...: continue` that drops the first batches fetched at these lines."""
    found: list[ast.AST] = [
        call for call in source.calls_of("islice") if len(call.args) > 2 and source.site_of(call) in fetches
    ]
    loops = (node for node in source.nodes if isinstance(node, ast.For) and source.site_of(node) in fetches)
    return source.only(found + [
        branch
        for loop in loops
        for branch in loop.body
        if isinstance(branch, ast.If) and isinstance(branch.body[-1], ast.Continue)
        if any(isinstance(part, _ORDERINGS) for part in ast.walk(branch.test))
    ])  # fmt: skip
