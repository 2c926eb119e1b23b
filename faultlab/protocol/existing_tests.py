"""What passes between the pytest that the user has started and the one that runs a single test of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

TEST_VARIABLE = "FAULTLAB_TEST"  # set in every process of such a run

# Both lie in a folder that lasts as long as the run.
REQUEST_FILE = "request.json"
REPORTS_FILE = "reports-{}.jsonl"  # one for each pytest process: a line for each report, as pytest makes it

SLEEP = "call:time.sleep"
# Calls on a backend that was built by hand bypass the dispatcher, so they are no communication points.
BACKEND_CALLS = tuple(
    f"call:torch.distributed.ProcessGroupGloo.{method}"
    for method in (
        *("allgather", "allreduce", "alltoall_base", "barrier", "broadcast"),
        *("gather", "recv", "reduce", "scatter", "send"),
    )
)
FURTHER_POINTS = (SLEEP, *BACKEND_CALLS)  # that a survey of a test records


@dataclass(frozen=True)
class Request:
    """One test, and how the user has called pytest. Paths are the user's own, and absolute."""

    file: str
    names: list[str]  # of its classes and itself, with its parameters
    function: list[str]  # the same without parameters; empty if only the whole file can be collected
    args: list[str]
    argv: list[str]
    cwd: str
    imports_from_cwd: bool  # as `python -m pytest` does
    root: str  # the folder that the run works in, or in a copy of
    env: dict[str, str]  # variables that the harness does not pass on, such as MASTER_PORT
    worker: dict[str, Any] | None  # xdist's `workerinput`
    from_copy: bool = False  # the test's own code is loaded from the copy too


def names_of(item: Any) -> list[str]:
    """Of a pytest item. Unlike its node id, these depend neither on the root folder nor on xdist."""
    chain = item.listchain()
    file = next(index for index, node in enumerate(chain) if node.path == item.path)
    return [node.name for node in chain[file + 1 :]]
