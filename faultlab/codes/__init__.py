"""The codes of findings, as the manual describes them.

`findings.md` in this package is a link to the manual's page, and a wheel holds a copy of it.
"""

from __future__ import annotations

import functools
import re
from importlib import resources


@functools.cache
def _titles() -> dict[str, str]:
    page = resources.files(__name__).joinpath("findings.md").read_text(encoding="utf-8")
    found = re.findall(r"^### (\S+)\n\n\*\*(.+?)\.\*\*", page, re.MULTILINE)
    return {code: text[0].lower() + text[1:] for code, text in found}


def names() -> tuple[str, ...]:
    """Return every code, in the order of the manual."""
    return tuple(_titles())


def title(code: str) -> str:
    """Return a short clause that says what a code means. An unknown code is returned as words."""
    return _titles().get(code) or code.replace("-", " ")
