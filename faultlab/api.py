"""Runs scenarios from Python: `faultlab.run`, and the `Lab` that the `lab` fixture gives a test."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from faultlab.history.folders import DEFAULT_OUT
from faultlab.report.terminal.run_report import annotate_case, describe_case, publish_unless_repeated
from faultlab.report.text import printable, warning_text
from faultlab.runner.case import Case
from faultlab.runner.programs import Function
from faultlab.runner.result import Run
from faultlab.scenario import Problem, Scenario, ScenarioError, ScenarioKeys, build, load, warnings_of
from faultlab.scenario.masking import masked
from faultlab.search.experiments import worst
from faultlab.search.repeat import Tally

if TYPE_CHECKING:
    from typing_extensions import Unpack

Program = Scenario | str | os.PathLike[str] | Callable[..., object] | None


class RunFailed(AssertionError):
    """A run did not pass. The message is its report."""

    def __init__(self, report: str, run: Run) -> None:
        super().__init__(report)
        self.run = run


class Lab:
    """Runs scenarios for a test, which gets an instance from the `lab` fixture.

    Only `run` is public. The pytest plugin overrides the other methods in order to follow pytest's options.
    """

    def __init__(self, *, _here: Path, _out: Path) -> None:
        self._here, self._out = _here, _out
        self._warned: set[Problem] = set()

    def run(self, program: Program = None, /, *, check: bool = True, **keys: Unpack[ScenarioKeys]) -> Run:
        """Run a scenario, a scenario file, a script, a function or a closure. `keys` are the YAML keys.

        This raises `RunFailed` unless the run passes or shows its known bug. With `check=False`, it returns
        the run whatever the verdict. If there are several runs, as with `repeat` or `matrix`, it returns the
        worst.
        """
        __tracebackhide__ = True
        tallies = [self._run_case(case) for case in self._cases(program, dict(keys))]
        outcome = worst([tally.outcome for tally in tallies])
        tally = next(tally for tally in tallies if tally.outcome == outcome)
        if check and outcome not in ("pass", "known"):
            self._raise_for(tally)
        return tally.deciding

    def _cases(self, program: Program, keys: dict[str, Any]) -> list[Case]:
        function = None
        if isinstance(program, Scenario):
            scenarios = [program.replace(**keys)]
        elif callable(program):
            if keys.get("run") or keys.get("command"):
                raise ScenarioError(
                    [Problem("`run` and `command` would replace the function; give only one")]
                )
            function = self._function(program)
            scenarios = build({"name": self._name(function.name), "ranks": 2} | keys, here=self._here)
        elif program is not None and os.fspath(program).lower().endswith((".yaml", ".yml")):
            scenarios = [scenario.replace(**keys) for scenario in load(self._here / program)]
        else:
            run = {} if program is None else {"run": program if isinstance(program, str) else [program]}
            name = self._name(Path(os.fspath(program or "command").partition(" ")[0]).stem)
            scenarios = build({"name": name} | run | keys, here=self._here)
        return [self._case(scenario, function) for scenario in scenarios]

    def _case(self, scenario: Scenario, function: Function | None) -> Case:
        self._warn_once(warnings_of(scenario))
        return Case(masked(scenario), out=self._out, function=function, scratch=self._scratch())

    def _scratch(self) -> list[Path]:
        """Return the further folders that count as a run's own in the sandbox."""
        return []

    def _is_verbose(self) -> bool:
        return False

    def _warn_once(self, warnings: Iterable[Problem]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._warn(warning)

    def _warn(self, warning: Problem) -> None:
        """Print a warning directly, because a filter of `warnings` could turn it into an error."""
        print(printable(f"warning: {warning}"), file=sys.stderr)

    def _name(self, program_name: str) -> str:
        """Return the name of a scenario that was given none."""
        return program_name

    def _function(self, function: Callable[..., object]) -> Function:
        return Function(function, replay="call faultlab.run again")

    def _tally(self, case: Case) -> Tally:
        return Tally(case)

    def _run_case(self, case: Case) -> Tally:
        tally = self._tally(case)
        tally.on_trial = functools.partial(publish_unless_repeated, tally)
        tally.run()
        self._warn_once(map(Problem, [*case.warnings(), *map(warning_text, tally.deciding.warnings)]))
        return tally

    def _raise_for(self, tally: Tally) -> None:
        __tracebackhide__ = True
        annotate_case(tally)
        raise RunFailed(describe_case(tally, verbose=self._is_verbose()).plain, tally.deciding)


def run(
    program: Program = None,
    /,
    *,
    check: bool = True,
    out: str | os.PathLike[str] = DEFAULT_OUT,
    **keys: Unpack[ScenarioKeys],
) -> Run:
    """Run a program as `Lab.run` does, but without pytest.

    Paths are relative to the current folder, and the runs are stored in `out`.
    """
    __tracebackhide__ = True
    return Lab(_here=Path.cwd(), _out=Path(out)).run(program, check=check, **keys)
