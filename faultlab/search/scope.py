"""What the user wants a sweep or a hunt to try: which actions, at which points, and for how long."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from faultlab.history.model import Call
from faultlab.protocol.actions import ACTIONS, default_actions
from faultlab.protocol.points import counts_bytes, covers, path_of
from faultlab.scenario import Problem, ScenarioError, parse_duration, vocabulary

SWEEP_ACTIONS = default_actions("sweep")
HUNT_ACTIONS = default_actions("hunt")
HARMLESS_ACTIONS = tuple(name for name, action in ACTIONS.items() if action.is_harmless)

_LEAST_BUDGET_S = 1.0


@dataclass(frozen=True)
class Scope:
    actions: tuple[str, ...]
    points: tuple[str, ...] = ()  # If there are none, all points of the program itself are tried.
    full: bool = False  # Similar ranks and iterations are not merged.
    any_file: bool = False  # Every file operation in any folder is a point, named by the file's base name.

    @property
    def is_harmless(self) -> bool:
        return all(action in HARMLESS_ACTIONS for action in self.actions)

    def names(self, op: str) -> bool:
        return any(covers(point, op) for point in self.points)

    def admits(self, call: Call) -> bool:
        """Return whether a call may get a fault. Of file operations, by default only writes may."""
        if self.points:
            return any(covers(point, call.op, call.detail.get("to")) for point in self.points)
        if path_of(call.op) is None or counts_bytes(call.op) or self.any_file:
            return True
        return any("file" in ACTIONS[action].points for action in self.actions)


def scope_of(do: Iterable[str], at: Iterable[str], default: tuple[str, ...], *, full: bool = False) -> Scope:
    """Parse `--do` and `--at`, whose words may be lists with commas. Raise ScenarioError for wrong names."""
    problems: list[Problem] = []
    actions = _names(do, lambda name: vocabulary.choose("action", name, tuple(ACTIONS)), problems)
    points = _names(at, vocabulary.point_name, problems)
    if problems:
        raise ScenarioError(problems)
    return Scope(actions or default, points, full)


def _names(words: Iterable[str], spelled: Callable[[str], str], problems: list[Problem]) -> tuple[str, ...]:
    names = []
    for word in [words] if isinstance(words, str) else words:
        for name in re.split(r"\s*,\s*", word.strip(", ")):
            try:
                names.append(spelled(name))
            except ValueError as error:
                problems.append(Problem(str(error)))
    return tuple(dict.fromkeys(names))


def parse_budget(text: str) -> float:
    """Parse the time that a search may take into seconds, or raise ScenarioError."""
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise ScenarioError([Problem(f"the hunt's time: {error}")]) from None
    if seconds < _LEAST_BUDGET_S:
        raise ScenarioError(
            [Problem(f"{text} is too short for a hunt; give it {_LEAST_BUDGET_S:g}s or more")]
        )
    return seconds
