"""The fault-free runs that a case's runs are compared with. They are made once, and then linked."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

from faultlab.history import reader
from faultlab.runner.redaction import PAGE_BYTES, trim_output
from faultlab.runner.specs import WORK_FOLDER, needs_state
from faultlab.scenario import Scenario

_COUNT = 2  # One is compared with, and the other shows whether fault-free runs agree.


class Baselines:
    """The baselines of one case. Any thread may use them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._latest: dict[Hashable, list[Path]] = {}

    def holders(self) -> set[Path]:
        """Return the run folders from which later baselines are linked."""
        return {path.parent for paths in self._latest.values() for path in paths}

    def add(self, scenario: Scenario, folder: Path, record: Callable[[Scenario, Path], None]) -> None:
        """Put the baselines into a run's folder, if the scenario needs them and they are not there yet."""
        stores = [folder / reader.BASELINE_FOLDER.format(number + 1) for number in range(_COUNT)]
        expects = [launch.expect for launch in scenario.launches()]
        if stores[0].exists() or not any(
            expect.same_as_baseline or expect.compares_final_state for expect in expects
        ):
            return
        fault_free = _reference_for(scenario)
        key = needs_state(fault_free), *(launch.program_keys for launch in fault_free.launches())
        with self.lock:
            if (latest := self._latest.get(key)) and all(path.is_dir() for path in latest):
                for earlier, path in zip(latest, stores, strict=True):
                    shutil.copytree(
                        earlier, path, ignore=shutil.ignore_patterns(WORK_FOLDER), copy_function=_link
                    )
            else:
                for path in stores:
                    path.mkdir()
                    record(fault_free, path)
                    shutil.rmtree(path / WORK_FOLDER, ignore_errors=True)
                    if any(file.stat().st_size > PAGE_BYTES for file in path.glob("*.std*")):
                        trim_output(scenario, reader.read(path))
            self._latest[key] = stores


def _link(source: str, target: str) -> None:
    """Make a hard link, or a copy on a file system that has none."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def without_faults(scenario: Scenario) -> Scenario:
    """Return the scenario without its faults, and without the expectations that were written for them."""

    def fault_free(launch: Scenario) -> dict[str, object]:
        names = launch.expect.same_as_baseline
        return {"faults": (), "expect": {"same_as_baseline": names, "ignore": launch.expect.ignore}}

    launches = scenario.written_launches()
    then = [
        {key: getattr(entry, key) for key in entry.model_fields_set} | fault_free(launch)
        for entry, launch in zip(scenario.then, launches[1:], strict=True)
    ]
    return scenario.replace(**fault_free(launches[0]), then=then, known_bug=None)  # type: ignore[arg-type]


def _reference_for(scenario: Scenario) -> Scenario:
    """Return the scenario that is run for each baseline."""
    fault_free, launches = without_faults(scenario), list(scenario.written_launches())
    if not any(launch.expect.compares_final_state for launch in launches):
        return fault_free
    # A final state is compared with that of the first of several equal launches.
    if not any(launch.expect.same_as_baseline for launch in launches):
        while len(launches) > 1 and launches[-1].continues(launches[-2]):
            launches.pop()
    expect = fault_free.expect.given_keys() | {"complete_on_success": True}  # This makes it record its state.
    return fault_free.replace(expect=expect, then=fault_free.then[: len(launches) - 1])
