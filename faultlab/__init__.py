"""Fault-injection tests for programs built on torch.distributed.

Names are loaded on first use, so that importing faultlab costs a program, or pytest, next to nothing.

Below a `command`, this package is imported before pytest starts, and pytest would warn that it cannot rewrite
its asserts. This word tells it not to try: PYTEST_DONT_REWRITE
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from faultlab import recovery, strategies
    from faultlab.api import Lab, RunFailed, run
    from faultlab.rank.program_api import point, record
    from faultlab.runner.result import Run
    from faultlab.scenario import Expect, Fault, KnownBug, RankExpect, Scenario, ScenarioError, load

__all__ = [
    "Expect",
    "Fault",
    "KnownBug",
    "Lab",
    "RankExpect",
    "Run",
    "RunFailed",
    "Scenario",
    "ScenarioError",
    "load",
    "point",
    "record",
    "recovery",
    "run",
    "strategies",
]

_HOMES = {
    "faultlab.api": ("Lab", "RunFailed", "run"),
    "faultlab.rank.program_api": ("point", "record"),
    "faultlab.runner.result": ("Run",),
    "faultlab.scenario": ("Expect", "Fault", "KnownBug", "RankExpect", "Scenario", "ScenarioError", "load"),
}


def __getattr__(name: str) -> object:
    import importlib

    if name not in __all__:
        raise AttributeError(f"module 'faultlab' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), None)
    try:
        module = importlib.import_module(home or f"faultlab.{name}")
    except Exception as error:
        from faultlab.platforms import unsupported_platform

        if problem := unsupported_platform():
            raise ImportError(problem) from error
        raise
    found = globals()[name] = getattr(module, name) if home else module
    return found


def __dir__() -> list[str]:
    return __all__
