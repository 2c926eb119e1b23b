"""Reads the flags of an audit, from the command or pytest, and puts them into a scenario's `audit` key."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faultlab.scenario.audit import AuditSettings
from faultlab.scenario.base import examine
from faultlab.scenario.expansion import Budget, Expansion
from faultlab.scenario.model import Scenario
from faultlab.scenario.placeholders import unset_variable, variable_names
from faultlab.scenario.problems import Flaw, Problem, ScenarioError, shown

# A value that is missing leaves a space or `=` at the end, two spaces, or a name such as `ckpt-.pt`.
_GAP = re.compile(r"^\s|[\s=]$|^$|\S  +\S|= |\w[-_](\.\w+)?(\s|$|/)")
_IN_ROOT = re.compile(r"(?:^|[\s=])(/[^/\s]+)(?:\s|$)")  # This is what remains of `${checkpoint}/model.pt`.


@dataclass(frozen=True)
class AuditFlags:
    """The options that were given as flags. They replace those of a scenario."""

    settings: AuditSettings

    @classmethod
    def parse(cls, values: Mapping[str, object], *, prefix: str = "--") -> AuditFlags:
        """Check the values of the flags, of which None means that one was not given. Raises ScenarioError."""
        given = {key: value for key, value in values.items() if value is not None}
        expansion = Expansion(Path.cwd(), {}, Budget())
        settings, flaws = examine(AuditSettings, expansion.expand(given, ("audit",)))
        flaws += [flaw._replace(path=flaw.path[1:]) for flaw in expansion.flaws]
        if isinstance(resume := given.get("resume"), str):
            flaws = [*_flaws_in_resume(resume, f"{prefix}resume")] or flaws
        if flaws:
            raise ScenarioError(Problem(f"{prefix}{flaw.path[0]}: {flaw.message}") for flaw in flaws)
        return cls(settings)

    def apply(self, scenario: Scenario) -> Scenario:
        keys: dict[str, Any] = self.settings.given_keys()
        return scenario.replace(audit=scenario.audit.given_keys() | keys) if keys else scenario


def _flaws_in_resume(text: str, flag: str) -> Iterator[Flaw]:
    """Find the traces of a shell that has replaced a placeholder by nothing."""
    example = f"{flag}='--resume ${{checkpoint}}'"
    if _GAP.search(text) or any(not os.path.lexists(path) for path in _IN_ROOT.findall(text)):
        cause = "as if the shell had replaced ${checkpoint} or ${step} by nothing"
        yield Flaw(("resume",), f"{shown(text)} lacks a value, {cause}; use single quotes, as in {example}")
    elif bare := re.search(r"\$(checkpoint|step)\b", text):
        yield Flaw(("resume",), f"{bare[0]} needs braces; write ${{{bare[1]}}}, as in {example}")
    for name in variable_names([text]):
        if name not in os.environ:
            yield Flaw(("resume",), unset_variable(name))
