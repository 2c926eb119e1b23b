"""The regular expressions by which a run is judged on its text. Masking and trimming keep their matches."""

from __future__ import annotations

from faultlab.c10d.errors import WATCHDOG_LOG
from faultlab.checks.analysis.endings import pattern_for
from faultlab.history.model import Process
from faultlab.scenario import Scenario


def value_patterns(scenario: Scenario) -> list[str]:
    """Return the patterns whose first group, in a rank's output, becomes a value."""
    return list(dict.fromkeys(regex for launch in scenario.launches() for regex in launch.values.values()))


def output_patterns(scenario: Scenario, process: Process) -> list[str]:
    """Return every pattern in the output of a process on which the verdict may depend."""
    asked = (its.output for launch in scenario.launches() for its in launch.expect.ranks.values())
    expected = [pattern_for(regex, process) for regex in asked if regex]
    if process.exit and process.exit.signal == "SIGABRT":  # its output tells whether the watchdog sent that
        expected.append(WATCHDOG_LOG)
    return list(dict.fromkeys([*value_patterns(scenario), *expected]))


def error_patterns(scenario: Scenario, process: Process) -> list[str]:
    """Return every pattern that the checks may look for in the error message of a process."""
    asked = (its.match for launch in scenario.launches() for its in launch.expect.ranks.values())
    known = [its.known_bug.match for its in scenario.launches() if its.known_bug and its.known_bug.match]
    return [*(pattern_for(regex, process) for regex in asked if regex), *known]
