"""The codes of findings, as the manual describes them.

`findings.md` in this package is a link to the manual's page, and a wheel holds a copy of it. Each `###`
heading there is a code. Its section begins with the title in bold, and ends with an example in a `diff`
block, which `examples` expands.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from importlib import resources

from faultlab.codes.examples import Example, expand

_PROGRAM = re.compile(r'^```python title="(?P<name>[^"]+)"\n(?P<text>.*?)^```$', re.M | re.S)
_SECTION = re.compile(
    r"^### (?P<code>\S+)\n\n\*\*(?P<title>[^\n]+?)\.\*\*(?P<body>.*?)(?=^##|\Z)", re.M | re.S
)
_LINK = re.compile(r"\[([^\]]+)\]\([^)]+\)")


@dataclass(frozen=True)
class Explanation:
    """What the manual says about one code."""

    code: str
    title: str
    paragraphs: tuple[str, ...]  # Each is one line, in which a link has become its text.
    diff: str

    def example(self) -> Example | None:
        """Return the example as whole files, or None if no mistake in a program can cause this code."""
        return expand(self.diff, dict(_PROGRAM.findall(_page()))) if self.diff else None


@functools.cache
def _page() -> str:
    return resources.files(__name__).joinpath("findings.md").read_text(encoding="utf-8")


@functools.cache
def _explanations() -> dict[str, Explanation]:
    explanations = {}
    for code, heading, body in _SECTION.findall(_page()):
        prose, _, diff = body.partition("```diff\n")
        paragraphs = tuple(" ".join(text.split()) for text in _LINK.sub(r"\1", prose).strip().split("\n\n"))
        clause = heading[0].lower() + heading[1:]
        explanations[code] = Explanation(code, clause, paragraphs, diff.rpartition("```")[0])
    return explanations


def names() -> tuple[str, ...]:
    """Return every code, in the order of the manual."""
    return tuple(_explanations())


def title(code: str) -> str:
    """Return a short clause that says what a code means. An unknown code is returned as words."""
    return explanation(code).title if code in _explanations() else code.replace("-", " ")


def explanation(code: str) -> Explanation:
    """Return the manual's section on a code. This raises KeyError if there is none."""
    return _explanations()[code]
