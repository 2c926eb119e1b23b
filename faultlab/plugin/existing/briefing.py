"""What the searches of a session know at its start, and how they share their work under xdist.

The user's own pytest reads the deadline, the progress of earlier searches and the records of failures. Under
xdist that is the controller, which sends all of it to each worker. The workers must agree on the order of the
tests, so that order depends on nothing else.
"""

from __future__ import annotations

import math
import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import pytest

from faultlab.history import records
from faultlab.report.text import printable
from faultlab.search.flakes.leads import Clues
from faultlab.search.flakes.memory import Keys, Memory, Progress
from faultlab.search.flakes.turns import Standing
from faultlab.system import linux
from faultlab.wording import counted, limit

# The last run ends this long before the session's time does, which leaves time for the reports.
_SHARE_FOR_REPORTS, _LEAST_FOR_REPORTS_S, _MOST_FOR_REPORTS_S = 0.05, 1.5, 10.0
_SHORTEST_TICK_S, _MOST_TICKS = 10.0, 60


@dataclass(frozen=True)
class Briefing:
    deadline_s: float  # This is a time of the monotonic clock.
    progress: dict[str, Progress]  # This and `standings` are by one of a test's `Keys`.
    standings: dict[str, Standing]
    clues: dict[str, Clues]  # This is by a test's exact key.

    @classmethod
    def for_session(cls, config: pytest.Config, budget_s: float, memory: Memory) -> Briefing:
        # A program that calls `pytest.main` may have run for any time before it.
        is_own_process = sys.argv[1:] == list(config.invocation_params.args)
        started_s = time.monotonic() - (linux.age_s(os.getpid()) if is_own_process else 0)
        for_reports_s = min(max(_SHARE_FOR_REPORTS * budget_s, _LEAST_FOR_REPORTS_S), _MOST_FOR_REPORTS_S)
        deadline_s = started_s + budget_s - for_reports_s
        progress, root = memory.load(), str(config.rootpath)
        standings = {key: Standing.of(each, root) for key, each in progress.items()}
        clues = {test: Clues.of(launch) for test, launch in records.recorded_failures(memory.out).items()}
        return cls(deadline_s, progress, standings, clues)

    def standing_of(self, keys: Keys, has_earlier_finds: bool = False) -> Standing:
        standing = keys.find_in(self.standings) or Standing()
        clues, progress = self.clues.get(keys.exact), keys.find_in(self.progress)
        has_new_record = clues and not (progress and progress.has_followed(clues))
        return Standing.after_failure() if has_earlier_finds or has_new_record else standing

    def to_send(self) -> dict[str, Any]:
        """Return this as plain data. Another host's clock may differ, so the deadline becomes a duration."""
        return {
            "left_s": self.deadline_s - time.monotonic(),
            "progress": [each.model_dump_json() for each in self.progress.values()],
            "standings": {key: (int(each[0]), *each[1:]) for key, each in self.standings.items()},
            "clues": {key: tuple(each) for key, each in self.clues.items()},
        }

    @classmethod
    def received(cls, data: dict[str, Any]) -> Briefing:
        """The controller sent the data as this worker started, before it had loaded any conftest."""
        progress = list(map(Progress.model_validate_json, data["progress"]))
        return cls(
            time.monotonic() - linux.age_s(os.getpid()) + data["left_s"],
            {each.test: each for each in progress},
            {key: Standing(*each) for key, each in data["standings"].items()},
            {key: Clues(*each) for key, each in data["clues"].items()},
        )


class Share(pytest.Item):
    """A further worker's part in the search of a test. The test itself stands for the first part."""

    test: pytest.Item
    number: int  # from 0

    @classmethod
    def of(cls, test: pytest.Item, number: int, shares: int) -> Share:
        assert test.parent
        share = cls.from_parent(test.parent, name=f"{test.name}[flakes-{number + 1}of{shares}]")
        share.test, share.number = test, number
        return share

    def runtest(self) -> None:
        pytest.skip("faultlab: this test could not be searched, so it has run once, under its own id")

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        return (*self.test.reportinfo()[:2], self.name)


class Ticker:
    """Prints the session's progress now and then. It is called with a test's name before each run."""

    def __init__(self, config: pytest.Config, budget_s: float, deadline_s: float) -> None:
        self._config, self._budget_s, self._deadline_s = config, budget_s, deadline_s
        self._interval_s = max(_SHORTEST_TICK_S, budget_s / _MOST_TICKS)
        self._due_s = time.monotonic() + _SHORTEST_TICK_S
        self._runs, self._tests = 0, set[str]()

    def __call__(self, test: str) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        self._tests.add(test)
        if terminal and (now_s := time.monotonic()) >= self._due_s:
            self._due_s = now_s + self._interval_s
            left, whole = limit(max(0, math.ceil(self._deadline_s - now_s))), limit(self._budget_s)
            done = f"{counted(self._runs, 'run')} of {counted(len(self._tests), 'test')} so far"
            if terminal._tw.width_of_current_line:
                terminal.write("\n")
            terminal.write(
                printable(f"faultlab: {left} of {whole} left; {done}; now {test}") + "\n", flush=True
            )
        self._runs += 1
