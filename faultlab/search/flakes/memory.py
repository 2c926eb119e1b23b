"""Remembers how far the search of each test has come, so that the next one goes on from there.

What was tried counts only for as long as the functions that the test ran, and the release of torch, stay the
same. Each test has one JSON file. The user's own pytest writes them, which under xdist is the controller.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from faultlab.history.folders import out_folder, replace_file
from faultlab.search.experiments import Priority
from faultlab.search.flakes.leads import Clues
from faultlab.search.flakes.ports import PortFinding
from faultlab.search.flakes.source import Digests, have_changed

T = TypeVar("T")

FOLDER = "flakes"  # This lies below the folder of runs.

FIRST_PAUSES, LIKELIEST_PAUSES = 3, 8  # Each test gets this many pauses before any test gets more.


class Keys(NamedTuple):
    """The names of a test in what is stored of it. Neither depends on the working folder."""

    exact: str = ""
    # This is used only once the test's id has been seen to vary, since `test[1]` and `test[2]` share it.
    varying: str = ""

    def find_in(self, stored: Mapping[str, T]) -> T | None:
        return stored.get(self.varying) or stored.get(self.exact)


class Progress(BaseModel):
    """What all searches of one test have tried since its code last changed."""

    version: Literal[1] = 1
    test: str  # This is one of its `Keys`.
    code: Digests = {}
    torch: str = ""
    time: float = 0.0  # when the test last had a run
    # These three hold single pauses, as `pauses.key_of` names them. The plan is that of the latest search.
    planned: set[str] = set()
    tried: set[str] = set()
    missed: set[str] = set()  # These never fired.
    further: int = 0  # This many other schedules have fired.
    ranks: set[int] = set()  # This has all members of the test's groups, even those that were not seen.
    unseen_ranks: set[int] = set()
    paused_ranks: set[int] = set()
    seeds_planned: int = 0
    seeds_tried: set[tuple[int, ...]] = set()
    ports_planned: set[int] = set()  # These two hold the numbers that `--fault-take-port` takes.
    ports_tried: set[int] = set()
    ports: set[PortFinding] = set()
    records: set[str] = set()  # These are digests of the `Clues` that have been followed.
    flaky: str = ""  # A search has found the test flaky, with this exception.
    failing_seeds: tuple[int, ...] = ()  # The next search tries these first, even if the code has changed.
    has_failed: bool = False  # The latest search has seen it fail, and not in every run.

    @property
    def pauses_left(self) -> int:
        return len(self.planned - self.tried - self.missed)

    @property
    def is_through(self) -> bool:
        """Whether all that was planned has been tried, even if some of it never fired."""
        has_had_seeds = len(self.seeds_tried) >= self.seeds_planned
        return not self.pauses_left and has_had_seeds and self.ports_planned <= self.ports_tried

    @property
    def is_whole(self) -> bool:
        """Whether the search has left nothing out."""
        has_all_fired = bool(self.planned) and self.planned <= self.tried
        return self.is_through and has_all_fired and self.ranks <= self.paused_ranks

    @property
    def priority(self) -> Priority:
        """How urgent the test's next pause is. One that had no ranks may have some by now."""
        done = len(self.tried) + len(self.missed)
        if self.time and not self.planned:
            return Priority.EVERY_POINT
        if self.planned and self.is_through:
            return Priority.DEPTH
        if done < FIRST_PAUSES:
            return Priority.KNOWN
        return Priority.LIKELIEST if done < LIKELIEST_PAUSES else Priority.EVERY_POINT

    def has_followed(self, clues: Clues) -> bool:
        return clues.digest in self.records

    def is_current(self, root: str) -> bool:
        return self.torch == torch_release() and not have_changed(self.code, root)

    def joined_with(self, other: Progress, before: Progress | None) -> Progress:
        """Add what another worker has tried in the same session. Both have gone on from `before`."""
        fields = {name: value | getattr(other, name) for name, value in self if isinstance(value, set | dict)}
        further = (
            self.further + other.further - min(before.further if before else 0, self.further, other.further)
        )
        latest, earlier = sorted([self, other], key=lambda each: -each.time)
        if before and earlier.time <= before.time:  # That worker made no run.
            return latest
        failures = ("flaky", "failing_seeds", "has_failed")
        fields |= {name: getattr(self, name) or getattr(other, name) for name in failures}
        return latest.model_copy(update=fields | {"further": further})


@functools.cache
def torch_release() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:  # It is only on `sys.path`.
        return ""


@dataclasses.dataclass
class Memory:
    """The stored progress of all tests. If a file cannot be read or written, the search warns and goes on."""

    out: Path
    warnings: list[str] = dataclasses.field(default_factory=list)

    def load(self) -> dict[str, Progress]:
        found, skipped = {}, 0
        for path in sorted((self.out / FOLDER).glob("*.json")):
            try:
                progress = Progress.model_validate_json(path.read_bytes())
                found[progress.test] = progress
            except (OSError, ValidationError):
                skipped += 1
        if skipped:
            problem = f"{skipped:,} of the files in {self.out / FOLDER} are damaged, or of a newer faultlab"
            self.warnings.append(f"{problem}, so the searches of their tests start over")
        return found

    def save(self, progress: Progress) -> None:
        path = self.out / FOLDER / f"{hashlib.sha256(progress.test.encode()).hexdigest()[:32]}.json"
        with contextlib.suppress(OSError):
            out_folder(self.out).joinpath(FOLDER).mkdir(0o700, exist_ok=True)
            replace_file(path, [progress.model_dump_json().encode()])
            return
        if (
            warning := f"{path.parent} cannot be written, so the next search starts over"
        ) not in self.warnings:
            self.warnings.append(warning)
