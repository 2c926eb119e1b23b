"""The command `faultlab explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from faultlab import codes


def explain(
    code: Annotated[
        str | None, typer.Argument(metavar="[CODE]", help="The code of a finding.  [default: list all codes]")
    ] = None,
) -> None:
    """Explain the code of a finding, with a small wrong program and its fix."""
    for name in [code] if code else codes.names():
        print(f"{name}: {codes.title(name)}")
