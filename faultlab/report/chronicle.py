"""Condenses a launch into the rows of a timeline, for the terminal and the page.

Equal moments of several ranks share one row. If there are still too many rows, the faults and the evidence of
findings are kept first.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from faultlab.findings import Finding
from faultlab.grouping import by_key, first_and_last
from faultlab.history.model import Call, Launch
from faultlab.report.moments import Moment, call_moments, instants, origin_s
from faultlab.report.text import one_line
from faultlab.scenario import Scenario
from faultlab.wording import describe_ranks

_NOTABLE_SPREAD_S = 0.25  # If the moments of a row lie further apart, the row also gives the last time.
_MOST_OF_A_KIND = 10_000  # No more moments are considered, as a retry loop can fail millions of times.
# When there are too many rows, those with the lowest numbers are kept. Any other kind has 4.
_PRIORITIES = {
    "fault": 0,
    "evidence": 1,
    "stuck": 2,
    "abort": 2,
    "restart": 2,
    "leak": 2,
    "crash": 3,
    "file": 5,
}


@dataclass(frozen=True)
class Row:
    """One line of a timeline. Each of its texts is printable and has no newline."""

    time: str
    who: str
    what: str
    site: str
    kind: str  # the kind of its moments, or "evidence" if a finding points at them
    moments: list[Moment]


def chronicle(
    plan: Scenario, launch: Launch, findings: Sequence[Finding], most: int
) -> tuple[list[Row], int]:
    """Return at most `most` rows in order of time, and the number of rows that were left out."""
    evidence = {call for finding in findings for call in finding.calls}
    moments, dropped = first_and_last(
        chain(instants(plan, launch), call_moments(launch, findings)),
        _MOST_OF_A_KIND,
        lambda moment: (moment.kind, moment.fault, moment.call in evidence),
    )
    moments.sort(key=lambda moment: moment.t)
    groups = _merged(_without_expected_ends(plan, launch, moments), evidence)
    kept = _most_important([kind for kind, _ in groups], most)
    return [_row(*groups[index], origin_s(launch)) for index in kept], len(groups) - len(kept) + dropped


def _without_expected_ends(plan: Scenario, launch: Launch, moments: list[Moment]) -> Iterator[Moment]:
    """Leave out the ends that faultlab itself caused, as the row of the fault or limit implies them."""
    kills = [firing for firing in launch.firings if plan.faults[firing.index].effect.signal == "SIGKILL"]
    killed = {target for firing in kills for target in firing.targets}
    for moment in moments:
        if moment.kind != "ended" and not (moment.kind == "crash" and moment.process in killed):
            yield moment


def _merged(moments: Iterator[Moment], evidence: set[Call]) -> list[tuple[str, list[Moment]]]:
    """Group the moments that share a row, and return each group with the kind of its row."""

    def key(moment: Moment) -> tuple[str, str, str, Hashable]:
        kind = "evidence" if moment.call in evidence and moment.kind != "fault" else moment.kind
        process = moment.process
        return kind, moment.text, moment.source, process and (process.role, process.attempt)

    return [(kind, alike) for (kind, *_), alike in by_key(moments, key).items()]


def _most_important(kinds: list[str], most: int) -> list[int]:
    """Return the indices of the rows to keep. A fault that fires often must not crowd out its effects."""
    faults = [index for index, kind in enumerate(kinds) if kind == "fault"]
    repeats = set(faults[most // 4 : -1])
    ranked = sorted(range(len(kinds)), key=lambda index: (index in repeats, _PRIORITIES.get(kinds[index], 4)))
    return sorted(ranked[:most])


def _row(kind: str, moments: list[Moment], origin: float) -> Row:
    first, last = moments[0], moments[-1]
    who = describe_ranks(moment.process for moment in moments if moment.process) or "faultlab"
    spread = f" (last at {last.t - origin:+.3f})" if last.t - first.t > _NOTABLE_SPREAD_S else ""
    what = one_line(first.text, 120) + spread
    return Row(f"{first.t - origin:+.3f}", one_line(who, 64), what, one_line(first.source), kind, moments)
