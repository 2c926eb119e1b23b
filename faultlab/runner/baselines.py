"""The fault-free runs that a case's runs are compared with. They are made once, and then linked.

A scenario may ask for them. `completion` also needs them by default, but only for a program that trains or
saves. A fault may have kept the run from doing either, so the first fault-free run has to show it.
"""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

from faultlab.checks import trains_or_saves
from faultlab.history import reader
from faultlab.history.folders import RESULT_FILE
from faultlab.history.model import History
from faultlab.runner.redaction import PAGE_BYTES, trim_output
from faultlab.runner.specs import WORK_FOLDER, needs_state
from faultlab.scenario import Scenario
from faultlab.scenario.expect import DEFAULT_CHECKS
from faultlab.training.model import has_succeeded
from faultlab.training.reference import Reference, reference_from

Record = Callable[[Scenario, Path], None]

_COUNT = 2  # One is compared with, and the other shows whether fault-free runs agree.


class Baselines:
    """The baselines of one case. Any thread may use them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._latest: dict[Hashable, list[Path]] = {}
        self._offered: dict[Hashable, Path] = {}
        self._stand_ins: dict[Hashable, Scenario] = {}
        # For each program that the case itself has run without faults, whether it trains or saves.
        self.has_work: dict[Hashable, bool] = {}

    def holders(self) -> set[Path]:
        """Return the run folders from which later baselines are linked."""
        return {path.parent for paths in self._latest.values() for path in paths}

    def offer(self, scenario: Scenario, folder: Path) -> None:
        """Take note of a fault-free run that may save the second baseline.

        A program's first run may differ from its later ones, as it finds nothing preloaded or cached. So it
        is taken only if it ends just as the first baseline does.
        """
        self._offered[needs_state(scenario), program_of(scenario)] = folder

    def share(self, variant: Scenario, scenario: Scenario) -> None:
        self._stand_ins[program_of(variant)] = scenario

    def learn_from(self, scenario: Scenario, history: History) -> None:
        """Note whether the program trains or saves, if this run had no fault and recorded that."""
        launches, program = history.launches, program_of(scenario)
        is_fault_free = not any(launch.faults for launch in scenario.launches())
        is_whole = launches and all(each.records_state and has_succeeded(each) for each in launches)
        if program not in self.has_work and is_fault_free and is_whole:
            self.has_work[program] = trains_or_saves(launches)

    def add_asked(self, scenario: Scenario, folder: Path, record: Record) -> None:
        """Put the baselines into a run's folder, if the scenario asks for them and they are not there yet."""
        launches = scenario.launches()
        compares_state = any(launch.expect.compares_final_state for launch in launches)
        if compares_state or any(launch.expect.same_as_baseline for launch in launches):
            with_state = compares_state or any(map(_may_need_completion, launches))
            scenario = self._stand_ins.get(program_of(scenario), scenario)
            self._add(_reference_for(scenario, with_state=with_state), folder, record, lambda _: True)

    def add_unasked(self, scenario: Scenario, folder: Path, record: Record) -> None:
        """Put the baselines for `completion` there. Stop after the first if it has no work to compare."""

        def has_work(first: Path) -> bool:
            launches = reader.read(first).launches
            return bool(launches) and all(map(has_succeeded, launches)) and trains_or_saves(launches)

        self._add(_reference_for(scenario, with_state=True), folder, record, has_work)

    def _add(
        self, fault_free: Scenario, folder: Path, record: Record, is_of_use: Callable[[Path], bool]
    ) -> None:
        stores = [folder / reader.BASELINE_FOLDER.format(number + 1) for number in range(_COUNT)]
        if stores[0].exists():
            return
        key = needs_state(fault_free), program_of(fault_free)
        with self.lock:
            if (latest := self._latest.get(key)) and all(path.is_dir() for path in latest):
                stores = stores[: len(latest)]
                for earlier, path in zip(latest, stores, strict=True):
                    _copy(earlier, path)
            else:
                _make(fault_free, stores[0], record)
                stores = stores if is_of_use(stores[0]) else stores[:1]
                offered = self._offered.pop(key, None)
                for path in stores[1:]:
                    if offered and end_alike(stores[0], offered):
                        _copy(offered, path)
                        _trim(fault_free, path)
                    else:
                        _make(fault_free, path, record)
            self._latest[key] = stores


def program_of(scenario: Scenario) -> Hashable:
    """Return a value that is equal for two scenarios if their launches do the same work."""
    return tuple(launch.program_keys for launch in scenario.written_launches())


def _may_need_completion(launch: Scenario) -> bool:
    return launch.expect.is_on("complete_on_success") and not all(f.is_harmless for f in launch.faults)


def _make(fault_free: Scenario, path: Path, record: Record) -> None:
    path.mkdir()
    record(fault_free, path)
    shutil.rmtree(path / WORK_FOLDER, ignore_errors=True)
    _trim(fault_free, path)


def _trim(fault_free: Scenario, path: Path) -> None:
    if any(file.stat().st_size > PAGE_BYTES for file in path.glob("*.std*")):
        trim_output(fault_free, reader.read(path))


def end_alike(first: Path, second: Path) -> bool:
    """Return whether two stored runs with no fault end with the same weights and checkpoints."""
    reference = reference_from([reader.read(first), reader.read(second)], 1) if second.is_dir() else None
    return isinstance(reference, Reference) and not reference.left_out


def _copy(earlier: Path, path: Path) -> None:
    """Link what a run has recorded. Its reports are left out, as they may be being written."""
    ignored = shutil.ignore_patterns(WORK_FOLDER, RESULT_FILE, "*.html", "trace.json", ".*")
    shutil.copytree(earlier, path, ignore=ignored, copy_function=_link)


def _link(source: str, target: str) -> None:
    """Make a hard link, or a copy on a file system that has none."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def without_faults(scenario: Scenario, **expect: bool) -> Scenario:
    """Return the scenario without its faults, and without the expectations that were written for them.

    Each launch also gets the keys in `expect`.
    """

    def fault_free(launch: Scenario) -> dict[str, object]:
        kept = {"same_as_baseline": launch.expect.same_as_baseline, "ignore": launch.expect.ignore}
        turned_off = {key: False for key in DEFAULT_CHECKS if not getattr(launch.expect, key)}
        return {"faults": (), "expect": kept | turned_off | expect}

    launches = scenario.written_launches()
    then = [
        {key: getattr(entry, key) for key in entry.model_fields_set} | fault_free(launch)
        for entry, launch in zip(scenario.then, launches[1:], strict=True)
    ]
    return scenario.replace(**fault_free(launches[0]), then=then, known_bug=None)  # type: ignore[arg-type]


def _reference_for(scenario: Scenario, *, with_state: bool) -> Scenario:
    """Return the scenario that is run for each baseline."""
    if not with_state:
        return without_faults(scenario, **dict.fromkeys(DEFAULT_CHECKS, False))
    fault_free = without_faults(scenario, complete_on_success=True)  # This makes it record its state.
    launches = list(scenario.written_launches())
    # A final state is compared with that of the first of several equal launches.
    if not any(launch.expect.same_as_baseline for launch in launches):
        while len(launches) > 1 and launches[-1].continues(launches[-2]):
            launches.pop()
    return fault_free.replace(then=fault_free.then[: len(launches) - 1])
