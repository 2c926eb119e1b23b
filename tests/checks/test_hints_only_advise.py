"""A hint can change nothing but a finding's `hint`, and nothing takes a signature's text apart."""

import ast
from pathlib import Path

import pytest

import faultlab

PACKAGE = Path(faultlab.__file__).parent
HINTS = PACKAGE / "checks" / "hints.py"


def hints_used_elsewhere(source):
    """The names from `checks.hints` that are used outside a `hint=` argument."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if f"{node.module}.{alias.name}".startswith("faultlab.checks.hints")
    }
    arguments = [node for node in nodes if isinstance(node, ast.keyword) and node.arg == "hint"]
    allowed = {inner for argument in arguments for inner in ast.walk(argument)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in allowed} & imported


def reads_signature_text(source):
    def is_signature(node):
        return isinstance(node, ast.Attribute) and node.attr == "signature"

    return any(
        (isinstance(node, ast.Attribute | ast.Subscript) and is_signature(node.value))
        or (
            isinstance(node, ast.Compare)
            and isinstance(node.ops[0], ast.In | ast.NotIn)
            and is_signature(node.comparators[0])
        )
        for node in ast.walk(ast.parse(source))
    )


def sources(word):
    return {path: text for path in PACKAGE.rglob("*.py") if word in (text := path.read_text())}


def test_what_a_hint_returns_goes_only_into_a_findings_hint():
    users = {path: text for path, text in sources("hints").items() if path != HINTS}
    assert users
    assert {path: names for path, text in users.items() if (names := hints_used_elsewhere(text))} == {}


def test_signatures_are_only_compared_whole():
    assert [path for path, text in sources(".signature").items() if reads_signature_text(text)] == []


def test_a_hint_that_decides_something_is_noticed():
    source = "from faultlab.checks.hints import hint, stale\nf(hint=hint(), culprits=stale())"
    assert hints_used_elsewhere(source) == {"stale"}


@pytest.mark.parametrize("source", ["'x' in f.signature", "f.signature.endswith('x')", "f.signature[:3]"])
def test_reading_a_signatures_text_is_noticed(source):
    assert reads_signature_text(source)
