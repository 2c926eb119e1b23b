"""Guesses the options of a script that has no parser, from its source."""

from __future__ import annotations

import ast
import io
import re
import sys
import warnings
from collections.abc import Iterator
from itertools import pairwise

from faultlab.observe import sites
from faultlab.protocol.options import Option
from faultlab.rank.recording.options.describing import described

_OPTION = re.compile(r"""["'](--[a-zA-Z][\w.-]*)(=?)["']""")


def guessed_options() -> Iterator[Option]:
    if not (sys.argv[0].endswith(".py") and sites.is_users(sys.argv[0])):
        return
    with io.open_code(sys.argv[0]) as file:
        source = file.read().decode(errors="replace")
    given = dict(pairwise(sys.argv[1:])) | dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    if "argv" in source:
        for name, joined in dict(_OPTION.findall(source)).items():
            yield described("globals" if joined else "sys.argv", [name], _value(given.get(name)))
    for name, default in _overridable_globals(source):
        value = _value(given[name]) if name in given else default
        # Once the script has run, its variable also shows what a configuration file has set.
        current = getattr(sys.modules["__main__"], name.removeprefix("--"), None)
        yield described("globals", [name], current if type(current) is type(default) else value)


def _overridable_globals(source: str) -> list[tuple[str, object]]:
    """Return the constants before a top-level `exec`, which is how nanoGPT and its heirs take options."""
    if "\nexec(" not in source:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python prints them itself when it compiles the script.
        statements = ast.parse(source[: source.index("\nexec(")]).body
    return [
        (f"--{target.id}", statement.value.value)
        for statement in statements
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
        for target in statement.targets
        if isinstance(target, ast.Name)
    ]


def _value(word: str | None) -> object:
    if word is None or word.startswith("--"):
        return None
    return int(word) if word.isdecimal() else {"True": True, "False": False}.get(word, word)
