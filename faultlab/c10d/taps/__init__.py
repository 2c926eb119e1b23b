"""Taps that tell the observer what a program does with torch. None keeps a group or store alive."""

from __future__ import annotations

import functools

from faultlab.c10d.taps import aborts, groups, operators, steps, stores, waits


@functools.cache
def install() -> None:
    """Once in a process. A warm parent does it for all the ranks that it forks."""
    for module in (stores, groups, waits, operators, steps, aborts):
        module.install()
