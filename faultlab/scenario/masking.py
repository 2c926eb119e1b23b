"""Keeps a scenario's secrets out of what is stored and shown.

The scenario in memory keeps the real values in its commands and variables, because the job needs them. A
stored one has `${env.NAME}` in their place. Its expectations are masked as the job's output is, in memory
too, so that the two still agree when the run is judged.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from faultlab.scenario import placeholders
from faultlab.scenario.base import rewritten
from faultlab.scenario.model import Scenario, dump
from faultlab.scenario.portable import movable
from faultlab.scenario.secrets import Found, Secrets, in_arguments, in_text, is_secret_name, on_words

# These keys hold free text, or text that is compared with what the job prints.
_TEXT_KEYS = ("description", "output", "match", "equals", "link")
_FOUND_BY_MARKER = (
    "Paths start at the nearest folder with `root_marker`, so this file may move in the project."
)
_FOUND_FROM_HERE = "Paths start at this file's folder, so adjust them if you move it."


def secrets_of(scenario: Scenario) -> Secrets:
    """Collect the secrets of the scenario, of the environment, and of this process's own arguments."""
    launches = scenario.launches()
    filled = [[placeholders.with_environment(word) for word in words] for words in _commands_of(scenario)]
    given = [found for words in filled for found in in_arguments(words)]
    inherited = [Found(name, value) for name, value in os.environ.items() if is_secret_name(name)]
    # A value keeps the first name under which it is added. A replay must keep the name in its placeholder.
    values = {value for _, value in given + inherited}
    named = [
        Found(name, os.environ[name]) for name in variables_of(scenario) if os.environ.get(name) in values
    ]
    programs = [words[0] for launch in launches for words in (launch.run, *launch.command) if words]
    secrets = Secrets(named + inherited, paths="\0".join([scenario.cwd or "", *programs]))
    secrets.add(part for found in given for part in _literal_parts(found))
    secrets.add(found for value in os.environ.values() for found in in_text(value))
    secrets.add(in_arguments(sys.argv[1:]))
    return secrets


def _literal_parts(found: Found) -> Iterator[Found]:
    """Yield the value, or those parts of it around placeholders that are long enough to be secret."""
    if (value := placeholders.literal(found.value)) is not None:
        yield found._replace(value=value)
    else:
        parts = placeholders.PATTERN.sub("\0", found.value).split("\0")
        yield from (found._replace(value=part) for part in parts if len(part) >= 8 and "/" not in part)


def variables_of(scenario: Scenario) -> list[str]:
    """Return the environment variables that the scenario's placeholders name."""
    return placeholders.variable_names(word for words in _commands_of(scenario) for word in words)


def _commands_of(scenario: Scenario) -> list[tuple[str, ...]]:
    launched = (words for launch in scenario.launches() for words in launch.program_words())
    return [*launched, *filter(None, [scenario.audit.resume])]


def masked(scenario: Scenario) -> Scenario:
    """Return the scenario with secrets masked in its name, its description and its expectations."""
    if not (secrets := secrets_of(scenario)):
        return scenario

    def change(key: str, value: Any) -> Any:
        if key == "name":
            return secrets.mask(value, words=False)
        if key == "values" and all(isinstance(regex, str) for regex in value.values()):
            return _in_strings(secrets.mask, value)
        return _in_strings(secrets.mask, value) if key in _TEXT_KEYS else None

    return rewritten(scenario, change)


def without_secrets(scenario: Scenario) -> Scenario:
    """Return the scenario as it is stored, with `${env.NAME}` in place of each secret of its commands."""
    secrets = secrets_of(scenario)

    def hide(text: str) -> str:
        """Replace each secret by the placeholder of its variable."""
        for secret in secrets:
            written = re.escape(placeholders.escape(secret.value))
            text = secret.replace(text, written, f"${{env.{secret.variable}}}", words=False)
        return text

    def change(key: str, value: Any) -> Any:
        if key == "env":
            return {name: on_words(hide, [name, text])[1] for name, text in value.items()}
        if key == "services":
            return {name: tuple(on_words(hide, words)) for name, words in value.items()}
        if key == "command":
            return tuple(tuple(on_words(hide, words)) for words in value)
        is_words = key in (*placeholders.PROGRAM_KEYS, "resume")
        return tuple(on_words(hide, value)) if is_words and value else None

    return rewritten(masked(scenario), change) if secrets else scenario


def dump_masked(scenario: Scenario, remarks: Sequence[str] = (), *, movable_from: Path | None = None) -> str:
    """Return the scenario as a file that holds no secret, below a comment with `remarks`.

    With `movable_from`, which is the file's folder, the file also works in another checkout.
    """
    stored = without_secrets(scenario)
    lines = list(map(secrets_of(scenario).mask, remarks)) if remarks else []
    if movable_from:
        absolute, stored = stored, movable(stored, movable_from)
        if stored != absolute:
            lines.append(_FOUND_BY_MARKER if stored.root_marker else _FOUND_FROM_HERE)
    if variables := variables_of(stored):
        lines.append(f"To run this, set these environment variables: {', '.join(variables)}")
    comment = "".join(f"# {''.join(c if c.isprintable() else ' ' for c in line)}\n" for line in lines)
    return comment + dump(stored)


def _in_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _in_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
