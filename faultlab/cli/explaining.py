"""The command `faultlab explain`."""

from __future__ import annotations

import difflib
import re
import textwrap
from typing import Annotated

import typer

from faultlab import codes
from faultlab.cli import common
from faultlab.report.text import printable

_WIDEST = 100


def explain(
    code: Annotated[
        str | None, typer.Argument(metavar="[CODE]", help="The code of a finding.  [default: list all codes]")
    ] = None,
) -> None:
    """Explain the code of a finding, with a small wrong program and its fix."""
    if code is None:
        width = max(map(len, codes.names()))
        for name in codes.names():
            common.console.print(f"{name:{width}}  {codes.title(name)}")
        return
    # The user may have pasted the start of a finding, such as `error[hang]: a rank is still running`.
    bracketed = re.search(r"\[(.+?)\]", code)
    name = (bracketed[1] if bracketed else code).strip().lower().replace("_", "-")
    if name not in codes.names():
        common.errors.print(printable(f"unknown code {name!r}; {_advice(name)}"))
        raise typer.Exit(common.BAD_INPUT)
    _print(codes.explanation(name))


def _advice(name: str) -> str:
    """Suggest the codes that have this word in them, or else the one that is spelt most like it."""
    with_word = [code for code in codes.names() if name in code.split("-")]
    if guesses := with_word or difflib.get_close_matches(name, codes.names(), n=1):
        return f"did you mean {' or '.join(map(repr, guesses))}?"
    return "`faultlab explain` lists all codes"


def _print(explanation: codes.Explanation) -> None:
    console = common.console
    console.print(f"{explanation.code}: {explanation.title}", style="bold")
    for paragraph in explanation.paragraphs:
        lines = textwrap.wrap(paragraph, min(console.width, _WIDEST), break_on_hyphens=False)
        console.print("", *lines, sep="\n")
    if not (example := explanation.example()):
        return
    for name, text in example.wrong.items():
        heading = f"The wrong {name}:" if text != example.fixed[name] else f"{name}, which needs no change:"
        _print_block(heading, text, name.rpartition(".")[2])
    _print_block("This command reports the finding:", f"{example.command}\n", "sh")
    _print_block("The fix:", example.patch(), "diff")


def _print_block(heading: str, text: str, language: str) -> None:
    """Print code between fences. It is neither indented nor wrapped, so that it can be copied as it is."""
    from rich.syntax import Syntax  # This loads Pygments, which no other command needs.

    common.console.print(f"\n{heading}\n", style="bold")
    common.console.print(f"```{language}", style="dim")
    common.console.print(Syntax(text, language, theme="ansi_dark").highlight(text), end="")
    common.console.print("```", style="dim")
