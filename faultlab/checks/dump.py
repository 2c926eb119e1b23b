"""dump: a rank ended without a whole flight-recorder dump."""

from __future__ import annotations

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.grouping import grouped
from faultlab.wording import describe_ranks

_LACKS = {
    "missing": "no flight-recorder dump",
    "torn": "only a torn flight-recorder dump",
    "stale": "only a flight-recorder dump from before this launch",
}


def check(facts: LaunchFacts) -> Results:
    asked = [process for process in facts.ranks if facts.played_out and facts.asked[process].dump]
    if unseen := [process for process in asked if process.dump is None]:
        yield f"the dump of {describe_ranks(unseen)} was not looked for"
    bad = [(process, process.dump) for process in asked if process.dump and process.dump.state != "whole"]
    for alike in grouped(bad, lambda one: one[1].state):
        processes, dump = [process for process, _ in alike], alike[0][1]
        paths = (
            dump.path if all(other.path == dump.path for _, other in alike) else f"{dump.path} and the like"
        )
        yield facts.finding(
            "dump",
            f"{describe_ranks(processes)} ended with {_LACKS[dump.state]} at {paths}",
            t=min(map(facts.gone_at, processes)),
            processes=processes,
            culprits=processes,
            kind=dump.state,
            may_follow=True,
        )
