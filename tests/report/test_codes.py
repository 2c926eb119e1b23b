"""The manual explains exactly the codes that the source gives to findings and symptoms."""

import ast
from typing import get_args, get_type_hints

from faultlab import codes
from faultlab.search.flakes.ports import PortFinding
from tests.support import ROOT

FOLDERS = ("checks", "audit", "training")


def codes_in(sources):
    """Return the strings that reach something named `code`, directly or through a constant or a function."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    values, positions = {}, {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            for name, value in assignments(target, node.value):
                if name == "code" or name.isupper():
                    values.setdefault(name, []).append(value)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            if "code" in node.name:
                values[node.name] = [each.value for each in ast.walk(node) if isinstance(each, ast.Return)]
            names = parameters(node)
            if "code" in names and getattr(getattr(node, "returns", None), "id", "") != "Untested":
                positions[node.name] = names.index("code")
    given = values.pop("code", [])
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        given += [keyword.value for keyword in call.keywords if keyword.arg == "code"]
        if (position := positions.get(name_of(call.func))) is not None:
            given += call.args[position : position + 1]
    return {code for value in given for code in strings(value, values) if code}


def assignments(target, value):
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return zip(map(name_of, target.elts), value.elts, strict=False)
    return [(name_of(target), value)]


def parameters(node):
    if isinstance(node, ast.ClassDef):
        return [name_of(field.target) for field in node.body if isinstance(field, ast.AnnAssign)]
    return [argument.arg for argument in node.args.args if argument.arg != "self"]


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def strings(node, values):
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    if isinstance(node, ast.IfExp | ast.BoolOp):
        parts = [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.values
    else:
        parts = values.get(name_of(node.func if isinstance(node, ast.Call) else node), [])
    return [text for part in parts for text in strings(part, values)]


def test_the_manual_and_the_source_have_the_same_codes():
    paths = [path for folder in FOLDERS for path in (ROOT / "faultlab" / folder).rglob("*.py")]
    in_source = codes_in(path.read_text() for path in paths)
    in_source.update(get_args(get_type_hints(PortFinding)["code"]))
    assert sorted(codes.names()) == sorted(in_source)


def test_each_way_to_give_a_code_is_noticed():
    source = """
A = "a"
def _code(): return "b" if x else "c"
def make(facts, code): ...
f(code=A), f(code=_code()), make(facts, "d"), f(kind="no")
code, site = "e", None
"""
    assert codes_in([source]) == set("abcde")
