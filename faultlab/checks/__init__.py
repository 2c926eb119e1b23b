"""Pure functions from a scenario and its history to findings."""

from faultlab.checks.analysis.facts import fired
from faultlab.checks.validity import took_place
from faultlab.checks.values import values_of
from faultlab.checks.verdict import judge, needs_relaunch, reproduces, unexpected

__all__ = [
    "fired",
    "judge",
    "needs_relaunch",
    "reproduces",
    "took_place",
    "unexpected",
    "values_of",
]
