"""Reads the job's options from a run, and spells other values for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from faultlab.protocol.options import Option
from faultlab.runner.result import Run
from faultlab.scenario import Scenario


def options_of(run: Run) -> list[Option]:
    """Return the options of the training program. Those of its launcher are left out."""
    raise NotImplementedError


def words_for(option: Option, value: object) -> tuple[str, ...]:
    """Return the words that give the option this value when they are added to the job's command."""
    raise NotImplementedError


def with_values(scenario: Scenario, values: Sequence[tuple[Option, object]]) -> dict[str, Any]:
    """Return the scenario keys, `command` or `run`, that give the options these values."""
    raise NotImplementedError
