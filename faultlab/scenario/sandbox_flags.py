"""Decides a scenario's sandbox from the flags that were given, and from the way in which it is run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from faultlab.scenario.model import Scenario
from faultlab.scenario.placeholders import literal
from faultlab.scenario.problems import Problem, ScenarioError
from faultlab.scenario.sandbox import Sandbox, absolute_path, address


@dataclass(frozen=True)
class SandboxFlags:
    """The values of `--allow-write`, `--allow-network` and `--no-sandbox`, from the command or pytest."""

    write: tuple[str, ...] = ()
    network: tuple[str, ...] = ()
    off: bool = False

    @classmethod
    def parse(
        cls, write: Iterable[str], network: Iterable[str], *, off: bool, prefix: str = "--", here: str = ""
    ) -> SandboxFlags:
        """Check the values, and resolve paths from the folder `here`. Raises ScenarioError."""
        paths = _checked(f"{prefix}allow-write", write, lambda path: absolute_path(path, here))
        return cls(paths, _checked(f"{prefix}allow-network", network, address), off)

    def apply(self, scenario: Scenario) -> Scenario:
        """Turn the sandbox off, or turn it on with these exceptions beside the scenario's own.

        A scenario that has a private copy keeps it without the sandbox.
        """
        if self.off and scenario.has_private_copy:
            return scenario.replace(sandbox=False, copy_cwd=True)
        if self.off:
            return scenario.replace(sandbox=False)
        if not (self.write or self.network):
            return scenario
        existing = scenario.confinement or Sandbox()
        exceptions = {"write": existing.write + self.write, "network": existing.network + self.network}
        return scenario.replace(
            sandbox={key: list(dict.fromkeys(values)) for key, values in exceptions.items() if values}
        )

    def pytest_args(self) -> list[str]:
        """Return the options that give another pytest the same sandbox.

        Each is one word, because pytest would take a path in a word of its own for the path of a test.
        """
        if self.off:
            return ["--fault-no-sandbox"]
        return [
            *(f"--fault-allow-write={path}" for path in self.write),
            *(f"--fault-allow-network={host}" for host in self.network),
        ]


def protected(scenario: Scenario) -> Scenario:
    """Return the scenario as a search runs it: in a private copy, and in the sandbox unless that is off."""
    if scenario.sandbox is None:
        scenario = scenario.replace(sandbox=True)
    if scenario.cwd and literal(scenario.cwd) and not scenario.copy_cwd:
        scenario = scenario.replace(copy_cwd=True)
    return scenario


def _checked(flag: str, values: Iterable[str], read: Callable[[str], str]) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(map(read, values)))
    except ValueError as error:
        raise ScenarioError([Problem(f"{flag}: {error}")]) from None
