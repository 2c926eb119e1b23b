"""Pure functions from a scenario and its history to findings."""

from faultlab.checks.finding import Finding, Judgement
from faultlab.checks.words import describe_ranks

__all__ = ["Finding", "Judgement", "describe_ranks"]
