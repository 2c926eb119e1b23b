"""Describes the points that a run reached, by rank, with counts and source lines."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from faultlab.history.model import Launch, Process, calls_as_rank
from faultlab.report.text import one_line
from faultlab.runner.result import Run
from faultlab.wording import describe_ranks, source_text

_MOST_SITES = 3


def _reached(process: Process) -> dict[str, Counter[str]]:
    """Count the arrivals at each point and source line. Points are in the order of their first arrival."""
    points: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for call in calls_as_rank(process):
        if call.op != "connect":  # Connecting is a wait, but not a point.
            points[call.op][source_text(call.site, call.library)] += 1
    return points


def points_json(run: Run) -> Iterator[dict[str, Any]]:
    for launch in run.history.launches:
        for process in launch.processes:
            for point, sites in _reached(process).items():
                where = {"launch": launch.number, "launcher": process.launcher, "rank": process.rank}
                lines = {site: count for site, count in sites.items() if site}
                yield {
                    "scenario": run.scenario.name,
                    **where,
                    "point": point,
                    "count": sites.total(),
                    "lines": lines,
                }
        for path in launch.unobserved_files:
            yield {"scenario": run.scenario.name, "launch": launch.number, "unobserved": path}


def describe_points(run: Run) -> Text:
    lines = [Text(one_line(run.scenario.name), "bold")]
    for launch in run.history.launches:
        if len(run.history.launches) > 1:
            lines.append(Text(f"\nlaunch {launch.number}", "bold"))
        lines += _tables(launch)
        if launch.unobserved_files:
            lines.append(Text("\n  unobserved: changed with no observed write, so no point is there", "bold"))
            lines += (Text(f"    {one_line(path)}") for path in launch.unobserved_files)
    return Text("\n").join(lines)


def _tables(launch: Launch) -> Iterator[Text]:
    """Yield one table for each group of processes that reached the same points."""
    alike: defaultdict[tuple[str, tuple[tuple[str, int, str], ...]], list[Process]] = defaultdict(list)
    for process in launch.processes:
        rows = tuple(
            (one_line(point), sites.total(), _lines(sites)) for point, sites in _reached(process).items()
        )
        if rows:
            alike[process.role, rows].append(process)
    for (_, rows), processes in alike.items():
        yield Text(f"\n  {describe_ranks(processes)}", "bold")
        width = max(len(point) for point, _, _ in rows)
        for point, count, lines in rows:
            yield Text.assemble(f"    {point:{width}}  {count:6}", (f"  {lines}".rstrip(), "dim"))


def _lines(sites: Counter[str]) -> str:
    named = [f"{site} ({count})" if len(sites) > 1 else site for site, count in sites.items() if site]
    if len(named) > _MOST_SITES:
        named[_MOST_SITES:] = ["..."]
    return one_line(", ".join(named))
