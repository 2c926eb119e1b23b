"""Renders self-contained pages. A template extends `base.html`; its CSS and scripts are inlined."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from faultlab.report.text import printable

_NOTHING = "default-src 'none'; base-uri 'none'; form-action 'none'"


def render(
    template: str, *, styles: Sequence[str] = (), scripts: Sequence[str] = (), **context: object
) -> str:
    """The names are of files in `assets/`. Every string that is shown is made printable and escaped.

    The page's content security policy admits these styles and scripts and nothing else, so a
    template can use no `style` or `on...` attribute.
    """
    style, script = _inlined(("base.css", *styles)), _inlined(tuple(scripts))
    policy = f"{_NOTHING}; style-src {_hash(style)}; script-src {_hash(script)}"
    return _environment().get_template(template).render(context, policy=policy, style=style, script=script)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _asset(name: str) -> str:
    return (files("faultlab.report.html") / "assets" / name).read_text(encoding="utf-8")


@cache
def _inlined(names: tuple[str, ...]) -> Markup:
    return Markup("\n".join(map(_asset, names)))


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
