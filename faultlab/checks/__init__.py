"""Pure functions from a scenario and its history to findings."""

from faultlab.checks.analysis.facts import fired
from faultlab.checks.validity import took_place
from faultlab.checks.values import values_of
from faultlab.checks.verdict import judge, needs_relaunch, reproduces, unexpected
from faultlab.findings import Finding, Judgement
from faultlab.wording import describe_ranks

__all__ = [
    "Finding",
    "Judgement",
    "describe_ranks",
    "fired",
    "judge",
    "needs_relaunch",
    "reproduces",
    "took_place",
    "unexpected",
    "values_of",
]
