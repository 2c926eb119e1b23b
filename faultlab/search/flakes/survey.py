"""Finds a test's own outcome, and the quickest mode in which it behaves as under plain pytest."""

from __future__ import annotations

from dataclasses import replace

from faultlab.search.flakes.runs import PLAIN, Mode, Result
from faultlab.search.flakes.trials import Trials

_TRIES_TO_PASS = 3


def survey(trials: Trials) -> tuple[Result, str]:
    """The run whose outcome is the test's own; and why it cannot be searched, if that is faultlab's doing."""
    result = trials.run()
    if result.was_refused:
        trials.begin(replace(trials.mode, private="cwd and code"))
        result = trials.run()
    while result.outcome == "failed" and result.launch.ranks and trials.fault_free.runs < _TRIES_TO_PASS:
        result = trials.run()
    if result.outcome not in ("failed", "not run") or result.run.verdict == "error":
        return result, ""
    # It may object to a fork, to the virtual clock, to the private copy or to being observed.
    plain = trials.run_in(replace(PLAIN, virtual_clock=result.has_waited_long))
    if plain.outcome == "failed":
        trials.count_as_fault_free(plain)
        return (result, "") if result.outcome == "failed" else (plain, result.exception)
    if plain.outcome != "passed":
        return plain, ""
    for mode in _ever_slower(trials.mode) if result.outcome == "failed" else ():
        if mode != trials.mode:
            trials.begin(mode)
        if (again := trials.run()).outcome == "passed":
            return again, ""
    return plain, f"it passes under plain pytest, but not observed and in a private copy: {result.exception}"


def _ever_slower(mode: Mode) -> list[Mode]:
    """The first is the same again, as the test may only have been unlucky so far."""
    real = replace(mode, virtual_clock=False)
    whole = replace(mode, private="cwd and code")
    return list(dict.fromkeys([mode, real, whole, replace(real, warm=False)]))
