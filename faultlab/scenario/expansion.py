"""Makes a case for each combination of a matrix, and fills in the placeholders that are known at load time.

`${here}` and the matrix's names are filled in here, before validation, on plain data. Placeholders such as
`${port}` are known only at run time, and `placeholders.fill` replaces them then. So the text of a key in
`RUN_TIME_KEYS` is read twice. It keeps its `$${` escapes, and whatever is put into it is escaped. The text of
any other key is final once it has been expanded.

Paths are made absolute here too, because only the loader knows the scenario's folder.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from faultlab.scenario import fields, launch, limits, sandbox, writer
from faultlab.scenario.base import Model
from faultlab.scenario.placeholders import (
    CHECKPOINT_NAMES,
    MATRIX_MAY_USE,
    PATTERN,
    PROGRAM_KEYS,
    RUN_TIME_KEYS,
    RUN_TIME_NAME,
    escape,
    key_of,
    too_early,
)
from faultlab.scenario.problems import Flaw, KeyPath, nearest, shown
from faultlab.scenario.reader import Plain

_LONGEST_LABEL = 60  # A label is part of a case's name, which must fit on a line of a report.
_ESCAPE_HINT = "for a literal ${, such as a shell's, write $${"


def matrix_flaws(matrix: object) -> Iterator[Flaw]:
    """Yield what is wrong with the value of the key `matrix`."""
    if not isinstance(matrix, Mapping):
        yield Flaw(("matrix",), f"expected `name: [values]` pairs, not {shown(matrix)}")
        return
    for name, values in matrix.items():
        path = ("matrix", str(name))
        if name == "here" or (RUN_TIME_NAME.fullmatch(str(name)) and name not in MATRIX_MAY_USE):
            yield Flaw(path, f"${{{name}}} is built in; choose another name", in_key=True)
        elif not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            yield Flaw(path, "is not a name; use letters, digits, _ . and -", in_key=True)
        if not _as_list(values):
            yield Flaw(path, "has no values, so there would be no case; list at least one")
    if math.prod(len(_as_list(values)) for values in matrix.values()) > limits.CASES:
        yield Flaw(("matrix",), f"has too many combinations; the limit is {limits.CASES}", in_key=True)


def combinations(matrix: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each case's suffix, such as `[a=1,b=x]`, and its values by name. The last name varies fastest."""
    axes = [list(zip(_labels(values), values, strict=True)) for values in map(_as_list, matrix.values())]
    for choice in itertools.product(*axes):
        chosen = dict(zip(matrix, choice, strict=True))
        labels = ",".join(f"{name}={label}" for name, (label, _) in chosen.items())
        yield f"[{labels}]" if labels else "", {name: value for name, (_, value) in chosen.items()}


def _as_list(values: Any) -> Any:
    if values is None:
        return []
    return values if isinstance(values, list | tuple | range) else [values]


def _labels(values: Any) -> list[str]:
    """Return the values as text for the names of cases. Number them if the text is long or ambiguous."""
    labels = list(map(_label, values))
    are_readable = all(len(label) <= _LONGEST_LABEL and label.isprintable() for label in labels)
    if are_readable and len(set(labels)) == len(labels):
        return labels
    return [f"#{number}" for number in range(1, len(labels) + 1)]


def _label(value: object) -> str:
    """Return the value as compact text. Only enough of a large value is read to show that it is too long."""
    if isinstance(value, Model):
        value = writer.to_data(value)
    if isinstance(value, Mapping):
        pairs = itertools.islice(value.items(), _LONGEST_LABEL)
        return "{" + ",".join(f"{key}:{_label(item)}" for key, item in pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_label, value[:_LONGEST_LABEL])) + "]"
    return "null" if value is None else str(value)[: _LONGEST_LABEL + 1]


class TooLargeError(Exception):
    """Raised when the cases of a file go past a limit, so that expanding stops at once."""

    def __init__(self, flaw: Flaw) -> None:
        self.flaw = flaw


@dataclass
class Budget:
    """How much more the cases of one file may expand to, all together."""

    values: int = limits.EXPANDED_VALUES
    characters: int = limits.EXPANDED_CHARACTERS

    def spend(self, path: KeyPath, *, values: int = 0, characters: int = 0) -> None:
        self.values -= values
        self.characters -= characters
        # A matrix value of the greatest depth may be put in at the greatest depth.
        if len(path) > 2 * limits.NESTING:
            raise TooLargeError(Flaw(path[:1], f"nested too deeply; the limit is {limits.NESTING} levels"))
        if self.values < 0 or self.characters < 0:
            limit = f"{limits.EXPANDED_VALUES} values and {limits.EXPANDED_CHARACTERS} characters"
            message = f"the cases are too large; the limit is {limit} in all, so split the file"
            raise TooLargeError(Flaw((), message))


@dataclass
class Expansion:
    """Expands one case. A placeholder that cannot be filled goes to `flaws`, and stays as literal text."""

    here: Path
    names: Mapping[str, Any]  # This case's value for each name of the matrix.
    budget: Budget
    flaws: list[Flaw] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # The names that were put into a key that affects the run.

    def expand(self, value: Any, path: KeyPath) -> Any:
        """Return the part of a scenario that stands at `path`, as plain data with its placeholders filled."""
        self.budget.spend(path, values=1)
        key = key_of(path)
        if isinstance(value, Model | Mapping) and _within_launch(path) in (("faults",), ("then",)):
            value = [value]  # This is a list of one, written without its dash.
        elif isinstance(value, Model):
            value = writer.to_data(value, path)
        if (name := self._sole_name(value)) is not None:
            return self._without_names().expand(self._use(name, path), path)
        if _is_command(value, path):
            return self._expand_command(value, path)
        if isinstance(value, Mapping):
            pairs = self._expand_keys(value, path)
            return {name: self.expand(item, (*path, name)) for name, item in pairs.items()}
        if isinstance(value, list | tuple):
            return [self.expand(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, Plain) and key == "equals" and "${" not in value:
            return value.typed()
        if key == "cwd" and isinstance(value, str | Path) and str(value):
            return launch.absolute(self._expand_text(str(value), path), escape(str(self.here)))
        if path[:2] == ("sandbox", "write") and isinstance(value, str | Path):
            value = self._expand_text(str(value), path)
            with suppress(ValueError):  # Validation reports it.
                return sandbox.absolute_path(value, str(self.here))
            return value
        return self._expand_text(value, path) if isinstance(value, str) else value

    def _use(self, name: str, path: KeyPath) -> Any:
        if key_of(path) not in ("name", "description"):
            self.used.add(name)
        return self.names[name]

    def _without_names(self) -> "Expansion":
        """Return the expansion for the matrix's own values, which cannot refer to each other."""
        return Expansion(self.here, {}, self.budget, self.flaws)

    def _sole_name(self, value: object) -> str | None:
        """Return NAME if the value is just `${NAME}`. A matrix value of any type can then replace it."""
        if isinstance(value, str) and value[:2] == "${" and value[-1] == "}" and value[2:-1] in self.names:
            return value[2:-1]
        return None

    def _expand_keys(self, pairs: Mapping[Any, Any], path: KeyPath) -> dict[Any, Any]:
        """Fill the placeholders in the keys of a mapping, as in `expect.ranks: {'${victim}': ...}`."""
        expanded = {}
        for key, item in pairs.items():
            name = self._expand_text(key, (*path, key), is_final=True) if isinstance(key, str) else key
            if name in expanded:
                message = f"duplicate key {shown(name)}; merge the two"
                self.flaws.append(Flaw((*path, key), message, in_key=True))
            expanded[name] = item
        return expanded

    def _expand_command(self, command: Any, path: KeyPath) -> Any:
        """Split a command and only then fill it in, so that a folder with spaces stays one word."""
        self.budget.spend(path, characters=len(command) if isinstance(command, str) else 0)
        try:
            words = [new for word in fields.split(command) for new in self._expand_word(word, path)]
        except ValueError:
            words = command  # Validation reports it.
        is_split = isinstance(words, list) and words and isinstance(words[0], str) and words[0]
        if key_of(path) == "run" and is_split:
            return list(launch.with_absolute_file(tuple(words), escape(str(self.here))))
        return [words] if _within_launch(path) == ("command",) else words

    def _expand_word(self, word: str, path: KeyPath) -> list[Any]:
        """Return the words for one word of a command. A list in the matrix becomes several."""
        name = self._sole_name(word)
        expansion, words = self, [word]
        if name is not None and isinstance(self.names[name], list | tuple):
            expansion, words = self._without_names(), self._use(name, path)
        self.budget.spend(path, values=len(words))
        return [expansion._expand_text(item, path) if isinstance(item, str) else item for item in words]

    def _expand_text(self, text: str, path: KeyPath, *, is_final: bool = False) -> str:
        """Fill the placeholders in `text`. Final text is not read again at run time, so it has no escapes."""
        self.budget.spend(path, characters=len(text))
        if "${" not in text:
            return str(text)
        is_final = is_final or key_of(path) not in RUN_TIME_KEYS
        return PATTERN.sub(lambda match: self._replacement(match, path, is_final), text)

    def _replacement(self, match: re.Match[str], path: KeyPath, is_final: bool) -> str:
        """Return the text for one placeholder or escape."""
        placeholder, name, key = match[0], match[1], key_of(path)
        self.budget.spend(path, values=1)
        if name is None:
            return "${" if is_final else "$${"
        if not match[2]:
            message = f"{shown(placeholder)} has no closing brace; add it ({_ESCAPE_HINT})"
        elif name == "here":
            return str(self.here) if is_final else escape(str(self.here))
        elif name in self.names:
            try:
                text = fields.text(self._use(name, path))
                return self._without_names()._expand_text(text, path, is_final=is_final)
            except ValueError:
                message = f"{placeholder} is {shown(self.names[name])}, not text; make it the whole value"
        elif not RUN_TIME_NAME.fullmatch(name):
            hint = self._hint_for_unknown(name, path)
            message = f"unknown placeholder ${{{name[:80]}}}; {hint} ({_ESCAPE_HINT})"
        elif name in CHECKPOINT_NAMES and not _follows_a_launch(path):
            message = f"{too_early(placeholder)}; move it, or define it in `matrix` ({_ESCAPE_HINT})"
        elif name.startswith("env.") and key not in PROGRAM_KEYS:
            message = f"{placeholder} can stand only in a command, its arguments or `env` ({_ESCAPE_HINT})"
        elif is_final:
            too_late = f"{placeholder} is known only at run time, too late for this key"
            message = f"{too_late}; remove it ({_ESCAPE_HINT})"
        elif name == "rank" and key in ("command", "services"):
            message = f"${{rank}} has no value in `{key}`, which starts once; read RANK in the program"
        else:
            return placeholder
        if key != "description":  # Prose may mention anything.
            self.flaws.append(Flaw(path, message))
        return placeholder if is_final else escape(placeholder)

    def _hint_for_unknown(self, name: str, path: KeyPath) -> str:
        # The search for a similar name is slow, so it is skipped for the flaws that will not be shown.
        is_shown = len(self.flaws) <= limits.PROBLEMS_SHOWN
        known = ["here", "workdir", "rank", "port", *MATRIX_MAY_USE, *self.names]
        guess = nearest(name, known) if is_shown else None
        if guess:
            return f"did you mean ${{{guess}}}?"
        return (
            "write ${checkpoint} or ${step}" if path[:2] == ("audit", "resume") else "define it in `matrix`"
        )


def _within_launch(path: KeyPath) -> KeyPath:
    """Return `path` without the `then[N]` that it may start with."""
    return path[2:] if path[:1] == ("then",) and len(path) > 1 else path


def _follows_a_launch(path: KeyPath) -> bool:
    """Return whether the value at `path` says how a launch after the first is started."""
    is_later = path[:1] == ("then",) or path[:2] in (("expect", "resumes"), ("audit", "resume"))
    return is_later and key_of(path) in ("run", "command", "args", "env")


def _is_command(value: object, path: KeyPath) -> bool:
    """Return whether `value` is one command, as a line or as words. A list under `command` is several."""
    path = _within_launch(path)
    if path == ("command",):
        return isinstance(value, str | Path)
    is_entry = len(path) == 2 and path[0] in ("command", "services")
    takes_command = is_entry or path in (("run",), ("expect", "resumes", "args"), ("audit", "resume"))
    return takes_command and isinstance(value, str | Path | list | tuple)
