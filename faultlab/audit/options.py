"""Reads the job's options from a run, and spells other values for them.

A value that is a string is a scenario's text, so it can hold a placeholder such as `${checkpoint}`. Pass any
other text through `placeholders.escape` first.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from faultlab.adapters import is_launcher
from faultlab.history.model import Process
from faultlab.protocol.options import GUESSED, Option
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape

_SHELLS = ("sh", "bash", "dash", "zsh")
_NEEDS_NO_QUOTES = re.compile(r"[\w./-]+|\$\{step\}")  # in hydra's grammar
_NOTHING = {"hydra": "null", "jsonargparse": "null", "argparse": ""}


def options_of(run: Run) -> list[Option]:
    """Return the options of the training program. Those of its launcher are left out."""
    launch = next(iter(run.history.launches), None)
    processes = [process for process in launch.processes if not _is_launcher(process)] if launch else []
    # A rank's options count first. Under `mp.spawn`, only the process that has spawned it has any.
    processes.sort(key=lambda process: (process.rank is None, process.rank or 0))
    for process in processes:
        if parsed := [option for option in process.options if option["parser"] not in GUESSED]:
            return _latest(parsed)
    return next((_latest(process.options) for process in processes if process.options), [])


def _latest(options: list[Option]) -> list[Option]:
    return list({option["name"]: option for option in options}.values())


def _is_launcher(process: Process) -> bool:
    program = next((word for word in process.argv[1:] if not word.startswith("-")), "")
    return process.rank is None and is_launcher(os.path.basename(program))


def words_for(option: Option, value: object) -> tuple[str, ...]:
    """Return the words that give the option this value when they are added to the job's command."""
    name, parser = escape(option["name"]), option["parser"]
    if option["kind"] == "flag":
        return (name,) if value else (escape(option["negation"]),) if "negation" in option else ()
    if value is None:
        text = _NOTHING.get(parser, "None")
    else:
        text = value if isinstance(value, str) else escape(str(value))
    if parser == "hydra" and not _NEEDS_NO_QUOTES.fullmatch(text):
        text = "'" + text.replace("'", "\\'") + "'"
    is_one_word = parser in ("hydra", "globals") or (text.startswith("-") and parser != "sys.argv")
    return (f"{name}={text}",) if is_one_word else (name, text)


def with_values(scenario: Scenario, values: Sequence[tuple[Option, object]]) -> dict[str, Any]:
    """Return the scenario keys, `command` or `run`, that give the options these values."""
    if scenario.command:
        return {"command": tuple(_command_with(words, values) for words in scenario.command)}
    return {"run": _command_with(scenario.run or (), values)}


def _command_with(command: Sequence[str], values: Sequence[tuple[Option, object]]) -> tuple[str, ...]:
    words = list(command)
    if len(words) > 2 and os.path.basename(words[0]) in _SHELLS and re.fullmatch("-[a-z]*c", words[-2]):
        added = [word for option, value in values for word in words_for(option, value)]
        return (*words[:-1], f"{words[-1].rstrip()} {shlex.join(added)}")
    start = _first_argument(words)
    arguments = words[start:]
    for option, value in values:
        arguments = _arguments_with(arguments, option, value)
    return (*words[:start], *arguments)


def _first_argument(words: list[str]) -> int:
    """Return where the program's arguments begin. A launcher may have an option with the same name."""
    for index, word in enumerate(words):
        if word.endswith(".py") or (index and words[index - 1] == "-m" and not is_launcher(word)):
            return index + 1
        if word.endswith(".sh"):
            break
    return 1


def _arguments_with(arguments: list[str], option: Option, value: object) -> list[str]:
    before = escape(option.get("before", ""))
    end = arguments.index(before) if before and before in arguments else len(arguments)
    words = words_for(option, value)
    if option["parser"] == "hydra":  # An override that has added the key must still add it.
        for index in reversed(range(len(arguments))):
            if match := re.match(rf"(\+*){re.escape(option['name'])}=", arguments[index]):
                return [*arguments[:index], match[1] + words[0], *arguments[index + 1 :]]
    # The new value goes last, where it also wins over a configuration file and a wrapper's own words.
    return [*_without(arguments[:end], option), *words, *arguments[end:]]


def _without(arguments: list[str], option: Option) -> list[str]:
    if option["kind"] == "other":  # It is not known how many words its value has.
        return arguments
    names = {option["name"], *option.get("aliases", ()), option.get("negation", option["name"])}
    if option["parser"] in ("tyro", "fire"):  # These take either spelling.
        names |= {name[:2] + name[2:].replace(old, new) for name in names for old, new in ("-_", "_-")}
    kept, may_be_its_value = [], False
    for word in arguments:
        is_its_value = may_be_its_value and not re.match("--?[a-zA-Z]|--$", word)
        may_be_its_value = word in names and option["kind"] != "flag"
        if not (is_its_value or word.partition("=")[0] in names):
            kept.append(word)
    return kept
