"""Finds the lines of the user's source that make a seed of the time, the pid or the system's entropy.

These sources also give deadlines, keys and unique names, which have to stay real. So a line counts only if
all that it takes from them goes into a seed. If a seed is missed, the job is reported as not repeatable.
"""

from __future__ import annotations

import ast
import functools
import io
import re
import warnings
from collections.abc import Iterator

CLOCKS = ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns")
DATES = ("now", "utcnow")
_ENTROPY = ("urandom", "uuid4", "token_bytes", "token_hex", "token_urlsafe", "randbits", "randbelow")
_OF_SYSTEM_RANDOM = ("getrandbits", "randint", "randrange", "randbytes", "choice", "choices", "sample")
_SOURCES = {*CLOCKS, *DATES, "getpid", *_ENTROPY, *_OF_SYSTEM_RANDOM}
_GENERATORS = ("Random", "RandomState", "default_rng", "PCG64", "MT19937", "Philox")
_MAY_SEED = re.compile(f"[Ss]eed|SEED|{'|'.join(_GENERATORS)}".encode())
_LOOKS_UP = ("get", "getenv", "setdefault", "add_argument", "option")  # as in `config.get("seed", default)`
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@functools.cache
def seed_lines(path: str, must_have: re.Pattern[bytes] = _MAY_SEED) -> dict[int, set[str]]:
    """Return the sources that each such line calls. A file that lacks `must_have` is not parsed."""
    try:
        with io.open_code(path) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python prints them itself when it compiles the file.
            source = file.read()
            tree = ast.parse(source if _MAY_SEED.search(source) and must_have.search(source) else "")
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}
    seeds = _parts_of_seeds(tree)
    lines: dict[int, set[str]] = {}
    others: set[int] = set()
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and _name_of(call.func) in _SOURCES:
            for line in range(call.lineno, (call.end_lineno or call.lineno) + 1):
                lines.setdefault(line, set()).add(_name_of(call.func))
                others.update(() if call in seeds else [line])
    return {line: sources for line, sources in lines.items() if line not in others}


def _parts_of_seeds(tree: ast.Module) -> set[ast.AST]:
    """Return the expressions of all seeds, and of the variables and functions that serve only for seeds."""
    nodes = list(ast.walk(tree))
    seeds = {part for node in nodes for seed in _seeds_in(node) for part in ast.walk(seed)}
    uses: dict[str, list[ast.AST]] = {}
    values: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            uses.setdefault(node.id, []).append(node)
        elif isinstance(node, ast.Assign) and len(node.targets) == 1:
            if isinstance(node.targets[0], ast.Name):
                values.setdefault(node.targets[0].id, []).append(node.value)
        elif isinstance(node, _Function):
            values.setdefault(node.name, []).extend(_results(node))
    while names := [name for name in values if name in uses and seeds.issuperset(uses[name])]:
        seeds.update(part for name in names for value in values.pop(name) for part in ast.walk(value))
    return seeds


def _seeds_in(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.Call):
        name = _name_of(node.func)
        if "seed" in name.lower() or name in _GENERATORS:
            yield from node.args[:1]
        elif name in _LOOKS_UP and any(map(_is_seed, node.args[:1])):
            yield from (*node.args[1:], *(word.value for word in node.keywords if word.arg == "default"))
    elif isinstance(node, ast.keyword | ast.NamedExpr | ast.AnnAssign | ast.AugAssign | ast.Assign):
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        if node.value and all(map(_is_seed, targets)):
            yield node.value
    elif isinstance(node, ast.Dict):
        yield from (value for key, value in zip(node.keys, node.values, strict=True) if key and _is_seed(key))
    elif isinstance(node, _Function) and _is_seed(node):
        yield from _results(node)


def _results(function: _Function) -> list[ast.expr]:
    return [node.value for node in ast.walk(function) if isinstance(node, ast.Return) and node.value]


def _is_seed(node: ast.AST) -> bool:
    return _name_of(node).lower().endswith("seed")


def _name_of(node: ast.AST) -> str:
    """Return the name of a variable, an attribute, a keyword or a function, or the text of a key."""
    node = node.slice if isinstance(node, ast.Subscript) else node
    names = (getattr(node, field, None) for field in ("id", "attr", "arg", "name", "value"))
    return next((name for name in names if isinstance(name, str)), "")
