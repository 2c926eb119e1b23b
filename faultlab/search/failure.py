"""A distinct failure that a search found, and the file that reproduces it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faultlab.runner.result import finding_json
from faultlab.scenario.masking import dump_masked
from faultlab.search.candidate_runner import CandidateRun
from faultlab.search.outcomes import describe_rate

_MOST_REPEATS = 50


@dataclass
class Failure:
    number: int  # from 1
    result: CandidateRun  # the smallest that showed it
    reproducer: Path
    first_run: int  # the run of the search that found it; 0 for the fault-free run
    seen: int = 1  # in so many runs of the search
    reproduced: tuple[int, int] | None = None  # failures and runs of the reproducer, once it is confirmed
    cold: bool | None = None  # whether it showed in new interpreters, if that was tried and could be judged

    def to_json(self) -> dict[str, Any]:
        return {
            "scenario": self.result.run.scenario.name,
            "findings": [finding_json(finding) for finding in self.result.findings],
            "reproducer": str(self.reproducer),
            "reproduced": list(self.reproduced or (1, 1)),
            "cold": self.cold,
            "seen": self.seen,
            "dir": str(self.result.run.dir),
        }

    def confirmation(self) -> str:
        if self.reproduced is None:
            return "not repeated"
        cold = {None: "", True: "; it also failed from a cold start", False: "; one cold start did not fail"}
        return describe_rate(*self.reproduced) + cold[self.cold]

    def write_reproducer(self) -> None:
        """It repeats as often as it takes to fail 19 times in 20."""
        run, (hits, runs) = self.result.run, self.reproduced or (1, 1)
        rate = (hits + 0.5) / (runs + 1)
        repeat = None if hits == runs else min(_MOST_REPEATS, math.ceil(math.log(0.05) / math.log(1 - rate)))
        keys: dict[str, Any] = {"repeat": repeat, "seed": run.seed, "description": None, "tags": None}
        if run.scenario.run or run.scenario.command:  # or else it has to override those of a marker
            keys |= {key: None for key in ("faults", "expect") if not _says_something(run.scenario, key)}
        if self.cold is False:  # a single run of a command would be cold
            keys["start_method"] = "warm"
        remarks = (self.result.findings[0].message, f"Reproducer: {self.confirmation()}")
        self.reproducer.write_text(dump_masked(run.scenario.replace(**keys), remarks), "utf-8")


def _says_something(scenario: object, key: str) -> bool:
    value = getattr(scenario, key)
    return bool(getattr(value, "model_fields_set", value))
