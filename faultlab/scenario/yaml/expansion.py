"""Fills in what is known when a scenario is read: `${here}` and the matrix's names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from faultlab.scenario import fields, limits, program, sandbox
from faultlab.scenario.base import Model
from faultlab.scenario.placeholders import PATTERN, PROGRAM_KEYS, RUN_TIME_KEYS, RUN_TIME_NAME, escape, key_of
from faultlab.scenario.problems import Flaw, KeyPath, nearest, shown
from faultlab.scenario.yaml import writer
from faultlab.scenario.yaml.reader import Plain

_ESCAPE_HINT = "for a literal ${, such as a shell's, write $${"


class TooLarge(Exception):
    """The argument is the Flaw."""


@dataclass
class Budget:
    """What all the cases of one file may still expand to."""

    values: int = limits.EXPANDED_VALUES
    characters: int = limits.EXPANDED_CHARACTERS

    def spend(self, path: KeyPath, *, values: int = 0, characters: int = 0) -> None:
        self.values -= values
        self.characters -= characters
        if len(path) > 2 * limits.NESTING:
            raise TooLarge(Flaw(path[:1], f"nested too deeply; the limit is {limits.NESTING} levels"))
        if self.values < 0 or self.characters < 0:
            most = f"{limits.EXPANDED_VALUES} values and {limits.EXPANDED_CHARACTERS} characters"
            raise TooLarge(
                Flaw((), f"the cases are too large; the limit is {most} in all, so split the file")
            )


@dataclass
class Expansion:
    """Expands one case. What it cannot expand goes to `flaws`, and stays as literal text."""

    here: Path
    names: Mapping[str, Any]
    budget: Budget
    flaws: list[Flaw] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the names that reached a key which bears on the run

    def value(self, value: Any, path: KeyPath) -> Any:
        self.budget.spend(path, values=1)
        key = key_of(path)
        if isinstance(value, Model | Mapping) and _within_launch(path) in (("faults",), ("then",)):
            value = [value]  # a list of one, written without its dash
        elif isinstance(value, Model):
            value = writer.to_data(value, path)
        if (name := self._whole_name(value)) is not None:
            return self._inner().value(self._use(name, path), path)
        if _is_command(value, path):
            words = self._words(value, path)
            if key == "run":
                return self._located(words)
            return [words] if _within_launch(path) == ("command",) else words
        if isinstance(value, Mapping):
            return {
                name: self.value(item, (*path, name)) for name, item in self._renamed(value, path).items()
            }
        if isinstance(value, list | tuple):
            return [self.value(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, Plain) and key == "equals" and "${" not in value:
            return value.typed()
        if key == "cwd" and isinstance(value, str | Path) and str(value):
            return program.absolute(self._text(str(value), path), escape(str(self.here)))
        if path[:2] == ("sandbox", "write") and isinstance(value, str | Path):
            value = self._text(str(value), path)
            with suppress(ValueError):  # validation reports it
                return sandbox.absolute_path(value, str(self.here))
            return value
        return self._text(value, path) if isinstance(value, str) else value

    def _use(self, name: str, path: KeyPath) -> Any:
        if key_of(path) not in ("name", "description"):
            self.used.add(name)
        return self.names[name]

    def _inner(self) -> "Expansion":
        """For the matrix's own values, which cannot refer to each other."""
        return Expansion(self.here, {}, self.budget, self.flaws)

    def _whole_name(self, value: object) -> str | None:
        is_whole = isinstance(value, str) and value[:2] == "${" and value[-1] == "}"
        return name if is_whole and (name := str(value)[2:-1]) in self.names else None

    def _renamed(self, pairs: Mapping[Any, Any], path: KeyPath) -> dict[Any, Any]:
        """Keys take placeholders too, as in `expect.ranks: {'${victim}': ...}`."""
        renamed = {}
        for key, item in pairs.items():
            name = self._text(key, (*path, key), literal=True) if isinstance(key, str) else key
            if name in renamed:
                self.flaws.append(
                    Flaw((*path, key), f"duplicate key {shown(name)}; merge the two", in_key=True)
                )
            renamed[name] = item
        return renamed

    def _words(self, command: Any, path: KeyPath) -> Any:
        """Split first and fill in afterwards, so that a folder with spaces stays one word."""
        self.budget.spend(path, characters=len(command) if isinstance(command, str) else 0)
        try:
            words = fields.split(command)
        except ValueError:
            return command  # validation reports it
        expanded = []
        for word in words:
            name = self._whole_name(word)
            if name is not None and isinstance(self.names[name], list | tuple):
                expanded += [self._inner()._word(item, path) for item in self._use(name, path)]
            else:
                expanded.append(self._word(word, path))
        return expanded

    def _word(self, word: object, path: KeyPath) -> object:
        self.budget.spend(path, values=1)
        return self._text(word, path) if isinstance(word, str) else word

    def _located(self, words: Any) -> Any:
        if not (isinstance(words, list) and words and isinstance(words[0], str) and words[0]):
            return words
        return list(program.located(tuple(words), escape(str(self.here))))

    def _text(self, text: str, path: KeyPath, *, literal: bool = False) -> str:
        self.budget.spend(path, characters=len(text))
        if "${" not in text:
            return str(text)
        literal = literal or key_of(path) not in RUN_TIME_KEYS
        return PATTERN.sub(lambda match: self._replacement(match, path, literal), text)

    def _replacement(self, match: re.Match[str], path: KeyPath, literal: bool) -> str:
        name, key = match[1], key_of(path)
        self.budget.spend(path, values=1)
        if name is None:
            return "${" if literal else "$${"
        if not match[2]:
            message = f"{shown(match[0])} has no closing brace; add it ({_ESCAPE_HINT})"
        elif name == "here":
            return str(self.here) if literal else escape(str(self.here))
        elif name in self.names:
            try:
                return self._inner()._text(fields.text(self._use(name, path)), path, literal=literal)
            except ValueError:
                message = f"{match[0]} is {shown(self.names[name])}, not text; make it the whole value"
        elif not RUN_TIME_NAME.fullmatch(name):
            message = self._unknown(name)
        elif name.startswith("env.") and key not in PROGRAM_KEYS:
            message = f"{match[0]} can stand only in a command, its arguments or `env` ({_ESCAPE_HINT})"
        elif literal:
            message = (
                f"{match[0]} is known only at run time, too late for this key; remove it ({_ESCAPE_HINT})"
            )
        elif name == "rank" and key in ("command", "services"):
            message = f"${{rank}} has no value in `{key}`, which starts once; read RANK in the program"
        else:
            return match[0]
        if key != "description":  # prose may mention anything
            self.flaws.append(Flaw(path, message))
        return match[0] if literal else escape(match[0])

    def _unknown(self, name: str) -> str:
        # Every case would repeat the search for a near name, and only the first few flaws are shown.
        choices = (
            []
            if len(self.flaws) > limits.PROBLEMS_SHOWN
            else ["here", "workdir", "rank", "port", *self.names]
        )
        guess = nearest(name, choices)
        remedy = f"did you mean ${{{guess}}}?" if guess else "define it in `matrix`"
        return f"unknown placeholder ${{{name[:80]}}}; {remedy} ({_ESCAPE_HINT})"


def _within_launch(path: KeyPath) -> KeyPath:
    return path[2:] if path[:1] == ("then",) and len(path) > 1 else path


def _is_command(value: object, path: KeyPath) -> bool:
    """Whether `value` is one command, as a line or as words."""
    own = _within_launch(path)
    if own == ("command",):
        return isinstance(value, str | Path)
    is_place = own in (("run",), ("expect", "resumes", "args")) or (
        len(own) == 2 and own[0] in ("command", "services")
    )
    return is_place and isinstance(value, str | Path | list | tuple)
