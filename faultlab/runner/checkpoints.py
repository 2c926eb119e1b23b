"""Fills in `${checkpoint}` and `${step}`: the newest checkpoint that the earlier launches saved whole."""

from __future__ import annotations

from pathlib import Path

from faultlab.scenario import Scenario


def with_newest_checkpoint(launch: Scenario, folder: Path, workdir: Path) -> Scenario:
    """Return a later launch as it is to be started. `folder` has the history so far, and the baselines."""
    return launch
