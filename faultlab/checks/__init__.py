"""The checks: pure functions from a scenario and its recorded history to a verdict.

`verdict.judge` is the entry point. It runs each check in the scenario package's table on each launch.
`validity` asks whether the scenario took place as written, `hints` names known causes, and `analysis` holds
the reasoning that several checks share.
"""

from faultlab.checks.analysis.facts import fired
from faultlab.checks.completion import trains_or_saves
from faultlab.checks.validity import took_place
from faultlab.checks.values import values_of
from faultlab.checks.verdict import judge, needs_fault_free_runs, needs_relaunch, reproduces, unexpected

__all__ = [
    "fired",
    "judge",
    "needs_fault_free_runs",
    "needs_relaunch",
    "reproduces",
    "took_place",
    "trains_or_saves",
    "unexpected",
    "values_of",
]
