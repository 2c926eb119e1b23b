"""Finds the ports on which a test can clash with another process, and the lines that choose them.

Such a test is sound on a quiet machine, so this is a finding of its own kind, and the test does not fail.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from faultlab.protocol.events import Site
from faultlab.protocol.existing_tests import UsedPort
from faultlab.search.flakes.runs import PytestRun


class PortFinding(NamedTuple):
    """A port whose loss fails a test. It is plain data, so that it can be stored."""

    code: Literal["port-clash", "fixed-port"]
    line: str  # This line chooses the port. The path of its file is from pytest's root folder.
    port: int  # This is 0 unless it is fixed.
    nth: int  # `--fault-take-port` takes this number.


def to_take(survey: PytestRun) -> list[int]:
    """Return the number of one use of a port for each line that chooses ports."""
    by_line = {
        _chooser(survey, use) or tuple(map(tuple, use["lines"][:1])): use for use in survey.used_ports[::-1]
    }
    return sorted(use["nth"] for use in by_line.values())


def may_be_fixed(run: PytestRun) -> bool:
    """Return whether a run has used a port that the system did not choose, which another run may use too."""
    return any(use["used"] not in run.chosen_ports for use in run.used_ports)


def clash_in(run: PytestRun, survey: PytestRun, test_line: Site) -> tuple[Site, int] | None:
    """If a run has failed with its port taken, return the line that chose it, and the port if it is fixed."""
    use = next((use for use in run.used_ports if use["is_taken"]), None)
    if not use or run.outcome not in ("failed", "unfinished"):
        return None
    port, lines = use["used"], [*(Site(*line) for line in use["lines"]), test_line]
    if port not in run.chosen_ports and any(port == earlier["used"] for earlier in survey.used_ports):
        return next(_spelling_out(port, lines), lines[0]), port
    return _chooser(run, use) or lines[0], 0


def _chooser(run: PytestRun, use: UsedPort) -> Site | None:
    lines = run.chosen_ports.get(use["used"])
    return Site(*lines[0]) if lines else None


def _spelling_out(port: int, stack: list[Site]) -> Iterator[Site]:
    """Yield the lines that have the port's number, in the files of a stack, nearest to its lines first."""
    number = re.compile(rb"(?<!\d)%d(?!\d)" % port)
    found = []
    for site in stack:
        try:
            texts = Path(site.file).read_bytes().splitlines()
        except OSError:
            continue
        lines = (line for line, text in enumerate(texts, 1) if number.search(text.partition(b"#")[0]))
        found += [(abs(line - site.line), Site(site.file, line)) for line in lines]
    yield from (site for _, site in sorted(found))
