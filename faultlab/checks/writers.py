"""The `writers` check: ranks on two nodes write one file of a checkpoint, with nothing to keep them apart.

Each writer empties the file as it opens it, and a network file system sends each node's pages to the server
in its own time. So the file can end up as a mixture, even if no run on one machine ever shows that. Writers
that each have their own temporary file, and rename it into place, are sound.
"""

from __future__ import annotations

from itertools import combinations
from math import inf

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.grouping import grouped
from faultlab.protocol.points import OPERATIONS, path_of
from faultlab.training.files import File, on_disk
from faultlab.training.model import Training
from faultlab.wording import at

TWO_WRITERS = "two-nodes-write-one-file"
_ONE_WRITER = (
    "Let only the rank whose global rank is 0 write this file, since every node has a local rank 0. If each "
    "node really has a disk of its own, say so with `--storage local`."
)


def check(facts: LaunchFacts) -> Results:
    launch = facts.launch
    if launch.nodes < 2 or not launch.records_state:
        return
    saves = [save for save in Training([launch]).saves if save.step]
    files = (
        grouped(save.files, lambda f: on_disk(launch, f.write, path_of(f.write.op) or "")) for save in saves
    )
    pairs = (pair for of_save in files for same in of_save for pair in combinations(same, 2))
    clashes = [pair for pair in pairs if _are_rivals(facts, *pair)]
    if not clashes:
        return
    one, other = sorted(clashes[0], key=lambda file: file.writer.rank or 0)
    who = " and ".join(f"{file.writer.name} on node {file.writer.node}" for file in (one, other))
    write, by_line = other.write, {(file.write.site, file.write.library): file for file, _ in clashes}
    _, *others = (f"{path_of(file.write.op)}{at(*line)}" for line, file in by_line.items())
    yield facts.finding(
        "writers",
        f"{who} both write {path_of(write.op)}{at(write.site, write.library)}, on a disk that they share",
        kind="",
        code=TWO_WRITERS,
        site=write.site,
        blame=(write.site, write.library),
        t=clashes[0][1].write.t,
        processes=[one.writer, other.writer],
        culprits=[other.writer],
        calls=[one.write, write],
        detail=[f"they also both write {text}" for text in others],
        hint=_ONE_WRITER,
    )


def _are_rivals(facts: LaunchFacts, first: File, second: File) -> bool:
    """Return whether two nodes wrote, and the second had not waited for the first in any operation."""
    if first.writer.node == second.writer.node or first.writer.attempt != second.writer.attempt:
        return False
    closed_s = first.write.closed.t if first.write.closed else inf
    waits = (
        c for c in second.writer.calls if c.op in OPERATIONS and closed_s < (c.done or 0) <= second.write.t
    )
    theirs = (facts.order.counterpart(call, first.writer, second.write.t) for call in waits)
    return not any(call and call.t > closed_s for call in theirs)
