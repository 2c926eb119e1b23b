"""Finds mistakes in the shape of a command line, before the options are parsed.

Without `--`, the parser would take the job's options for faultlab's own, and complain of the wrong thing.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from typer.core import TyperCommand

from faultlab.scenario import Problem, ScenarioError
from faultlab.scenario.launch import SCRIPT_SUFFIXES, starts_another_program
from faultlab.scenario.loader import is_yaml
from faultlab.scenario.problems import shown
from faultlab.scenario.secrets import Secrets, in_arguments


class ProgramCommand(TyperCommand):
    """A command that takes scenario files, or a program after `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for name in (*option.opts, *option.secondary_opts)
            if name.startswith("-")
        }
        _check(ctx.command_path, args, takes_value)
        return super().parse_args(ctx, args)


def is_script(word: str) -> bool:
    """Return whether a word names a Python script, or a function in one."""
    return word.endswith(".py") or ".py:" in word


def _check(command: str, args: Sequence[str], takes_value: Mapping[str, bool]) -> None:
    """Walk over faultlab's own options, up to `--`. Raise ScenarioError for a word that is out of place."""
    first: int | None = None  # This is the position of the first word that is no option or value.
    position = 0
    while position < len(args) and (word := args[position]) != "--":
        if takes_value.get(word):
            _check_value(word, args[position + 1 :])
            position += 1
        elif first is None and (word == "-m" or not word.startswith("-")):
            first = position
            if "--" not in args and _starts_a_command(word):
                _refuse_without_dashes(command, args, first, f"{shown(word)} is not a scenario file")
        elif first is not None and is_script(args[first]) and _is_unknown_option(word, takes_value):
            _refuse_without_dashes(command, args, first, f"{word.partition('=')[0]} is no option of faultlab")
        position += 1


def _is_unknown_option(word: str, takes_value: Mapping[str, bool]) -> bool:
    name = word.partition("=")[0] if word.startswith("--") else word[:2]
    return word.startswith("-") and name not in takes_value


def _starts_a_command(word: str) -> bool:
    if is_yaml(word) or is_script(word) or os.path.isdir(word):
        return False
    is_program = starts_another_program(word) or shutil.which(word) is not None
    return is_program or word == "-m" or word.endswith(SCRIPT_SUFFIXES)


def _check_value(option: str, rest: Sequence[str]) -> None:
    """Refuse a value that the shell has split into several words, or has removed."""
    if rest and rest[0] == "--":
        hint = "give it one, in single quotes if it holds a placeholder such as ${checkpoint}"
        raise ScenarioError([Problem(f"{option} has no value before `--`; {hint}")])
    if len(rest) < 2 or (stray := rest[1]).startswith("-"):
        return
    is_what_to_run = is_yaml(stray) or is_script(stray) or _starts_a_command(stray)
    if not is_what_to_run and ("--" in rest or rest[0].startswith("-")):
        whole = _typed([" ".join(rest[:2])])
        message = (
            f"{option} takes one word, so {shown(stray)} is left over; use quotes, as in {option} {whole}"
        )
        raise ScenarioError([Problem(message)])


def _refuse_without_dashes(command: str, args: Sequence[str], first: int, complaint: str) -> NoReturn:
    corrected = _typed([*args[:first], "--", *(word for word in args[first:] if word != "--")])
    remedy = "put `--` between faultlab's options and the job's command"
    raise ScenarioError([Problem(f"{complaint}; {remedy}:\n  {command} {corrected}")])


def _typed(words: Sequence[str]) -> str:
    """Return the words as a shell takes them, with their secrets masked."""
    return Secrets(in_arguments(words)).mask(shlex.join(words))
