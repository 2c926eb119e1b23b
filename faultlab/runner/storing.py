"""Writes the scenario and the result of a run into its folder."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from faultlab.history import folders
from faultlab.runner.result import Run
from faultlab.scenario import Scenario, dump


@contextlib.contextmanager
def recording(scenario: Scenario, folder: Path, seed: int) -> Iterator[None]:
    """Surround the launches of one run. When the block ends, all processes of the run are gone."""
    store_scenario(scenario, folder, seed)
    yield


def store_scenario(scenario: Scenario, folder: Path, seed: int) -> None:
    (folder / folders.SCENARIO_FILE).write_text(dump(scenario.replace(seed=seed, repeat=1)), "utf-8")


def store_result(run: Run) -> Run:
    if run.dir:
        (run.dir / folders.RESULT_FILE).write_text(json.dumps(run.to_json()) + "\n")
    return run
