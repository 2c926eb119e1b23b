"""Chooses what to draw of a launch that is too large for a page or a trace."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TypeVar

from faultlab.checks import Finding
from faultlab.history.model import Call, Launch, Process

T = TypeVar("T")

MOST_CALLS = 50_000  # of one launch
_MOST_OF_A_KIND = 20  # faults, aborts, findings or failed calls whose surroundings are kept


def first_and_last(
    items: Iterable[T], most: int, kind: Callable[[T], Hashable] = lambda _: None
) -> tuple[list[T], int]:
    """The first and the last of each kind, at most `most` of it, and how many items were left out."""
    firsts: dict[Hashable, list[T]] = defaultdict(list)
    lasts: dict[Hashable, deque[T]] = defaultdict(lambda: deque(maxlen=most // 2))
    count = 0
    for item in items:
        count += 1
        key = kind(item)
        (firsts if len(firsts[key]) < most - most // 2 else lasts)[key].append(item)
    kept = [item for key in firsts for item in (*firsts[key], *lasts[key])]
    return kept, count - len(kept)


def chosen_calls(launch: Launch, findings: Sequence[Finding]) -> dict[Process, list[range]]:
    """Each process's calls to draw, as runs of indices in order. A process with few calls keeps them all."""
    moments = _moments(launch, findings)
    evidence = {call for finding in findings for call in finding.calls}
    chosen, room = {}, MOST_CALLS
    for done, process in enumerate(sorted(launch.processes, key=lambda process: len(process.calls))):
        share = max(room, 0) // (len(launch.processes) - done)
        if len(process.calls) <= share:
            chosen[process] = [range(len(process.calls))]
        else:
            chosen[process] = _around(process.calls, moments, evidence, share)
        room -= sum(map(len, chosen[process]))
    return chosen


def _moments(launch: Launch, findings: Sequence[Finding]) -> list[float]:
    by_fault, _ = first_and_last(launch.firings, _MOST_OF_A_KIND, attrgetter("index"))
    others = (
        [finding.t for finding in findings],
        [abort.t for abort in launch.aborts],
        sorted(process.exit.t for process in launch.processes if process.exit),
    )
    return [
        *(t for firing in by_fault for t in (firing.t, firing.until) if t is not None),
        *(t for times in others for t in first_and_last(times, _MOST_OF_A_KIND)[0]),
    ]


def _around(calls: list[Call], moments: list[float], evidence: set[Call], share: int) -> list[range]:
    """The evidence, and as many calls as fit around the start, the end, the moments and the failed calls."""
    failed = (i for i, call in enumerate(calls) if any(wait.ended != "completed" for wait in call.waits))
    centers = {0, len(calls), *first_and_last(failed, _MOST_OF_A_KIND)[0]}
    centers |= {bisect_left(calls, t, key=attrgetter("t")) for t in moments}
    cited = [range(index, index + 1) for index, call in enumerate(calls) if call in evidence]

    def within(reach: int) -> list[range]:
        windows = [range(max(0, center - reach), min(len(calls), center + reach)) for center in centers]
        return list(_joined([*windows, *cited]))

    too_far = bisect_left(range(share), True, key=lambda reach: sum(map(len, within(reach))) > share)
    return within(max(1, too_far - 1))


def _joined(runs: list[range]) -> Iterator[range]:
    current, *rest = sorted(runs, key=attrgetter("start"))
    for run in rest:
        if run.start > current.stop:
            yield current
            current = run
        else:
            current = range(current.start, max(current.stop, run.stop))
    yield current
