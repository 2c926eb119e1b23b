"""Gives the sources of entropy in a process fixed values, which differ between ranks and launches."""

from __future__ import annotations

from faultlab.protocol.plan import Plan


def fix(plan: Plan) -> None:
    """This runs in every observed process of a run with `fixed_entropy`, before the program."""
