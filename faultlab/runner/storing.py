"""Writes the scenario and the result of a run into its folder, and keeps secrets out of that folder."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

from faultlab.harness.errors import HarnessError
from faultlab.history import folders
from faultlab.runner.redaction import RESULT_BYTES, mask_run, trim_output
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.masking import dump_masked, secrets_of, variables_of
from faultlab.scenario.placeholders import unset_variable


@contextlib.contextmanager
def recording(scenario: Scenario, folder: Path, seed: int) -> Iterator[None]:
    """Surround the launches of one run. When the block ends, all processes of the run are gone.

    However it ends, the secrets in the run's files are masked.
    """
    store_scenario(scenario, folder, seed)
    if unset := [name for name in variables_of(scenario) if name not in os.environ]:
        raise HarnessError(unset_variable(unset[0]))
    try:
        yield
    finally:
        mask_run(scenario, folder)


def store_scenario(scenario: Scenario, folder: Path, seed: int) -> None:
    (folder / folders.SCENARIO_FILE).write_text(dump_masked(scenario.replace(seed=seed, repeat=1)), "utf-8")


def stored_refusal(folder: Path) -> str | None:
    """Return the `refusal` of a stored run. It depended on other runs, so the history cannot tell it."""
    try:
        refusal = json.loads((folder / folders.RESULT_FILE).read_bytes())["refusal"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return refusal if isinstance(refusal, str) else None


def store_result(run: Run) -> Run:
    """Write the result, and trim the output of a run that passed. Return the run as it may be shown."""
    if run.reasons and (secrets := secrets_of(run.scenario)):  # An error of faultlab's may quote a command.
        run = dataclasses.replace(run, reasons=tuple(secrets.mask(why, words=False) for why in run.reasons))
    if run.verdict == "pass":
        trim_output(run.scenario, run.history, RESULT_BYTES)
    if run.dir:
        (run.dir / folders.RESULT_FILE).write_text(json.dumps(run.to_json()) + "\n")
    return run
