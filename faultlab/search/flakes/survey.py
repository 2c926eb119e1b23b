"""Finds a test's own outcome, and the quickest mode in which it behaves as under plain pytest."""

from __future__ import annotations

from dataclasses import replace

from faultlab.search.flakes.runs import PLAIN, Mode, Result
from faultlab.search.flakes.trials import Trials

_TRIES_TO_PASS = 3


def survey(trials: Trials) -> tuple[Result, str]:
    """The run whose outcome is the test's own; and why it cannot be searched, if that is faultlab's doing."""
    result = trials.run()
    if result.outcome == "refused":  # it may write beside its own file
        trials.begin(replace(trials.mode, code_from_copy=True))
        refused, result = result, trials.run()
        if result.outcome == "not run" and result.run.verdict != "error":
            return refused, ""
    while result.outcome == "failed" and result.launch.ranks and trials.fault_free.runs < _TRIES_TO_PASS:
        result = trials.run()
    if result.outcome not in ("failed", "not run") or result.run.verdict == "error":
        return result, ""
    # It may object to a fork, to the virtual clock, to being observed, or to working apart from its code.
    plain_mode = replace(PLAIN, virtual_clock=result.has_waited_long)
    plain = trials.run_in(plain_mode)
    if plain.outcome == "not run" and result.outcome == "failed":  # it cannot be collected from the copy
        plain = trials.run_in(replace(plain_mode, code_from_copy=False))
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
    return plain, f"it passes under plain pytest, but not while it is observed: {result.exception}"


def _ever_slower(mode: Mode) -> list[Mode]:
    """The first is the same again, as the test may only have been unlucky so far."""
    real = replace(mode, virtual_clock=False)
    whole = replace(mode, code_from_copy=True)
    return list(dict.fromkeys([mode, real, whole, replace(real, warm=False)]))
