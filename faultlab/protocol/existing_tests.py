"""Messages between the user's pytest and the second pytest that faultlab starts to run one existing test."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

TEST_VARIABLE = "FAULTLAB_TEST"  # set in every process of such a run

# These files are in a folder that lasts as long as the run.
REQUEST_FILE = "request.json"
REPORTS_FILE = "reports-{}.jsonl"  # Each pytest process has one, and adds a line for each of its reports.

SLEEP = "call:time.sleep"
# Calls on a backend that was built by hand bypass the dispatcher, so they need `call:` points.
BACKEND_CALLS = tuple(
    f"call:torch.distributed.ProcessGroupGloo.{method}"
    for method in (
        *("allgather", "allreduce", "alltoall_base", "barrier", "broadcast"),
        *("gather", "recv", "reduce", "scatter", "send"),
    )
)
FURTHER_POINTS = (SLEEP, *BACKEND_CALLS)  # The survey of a test records these too.


@dataclass(frozen=True)
class Request:
    """The test to run, and how the user called pytest. Paths are absolute, and not in the private copy."""

    file: str
    names: list[str]  # the names of the test's classes and of the test itself, with its parameters
    function: list[str]  # the same without parameters; empty if only the whole file can be collected
    args: list[str]
    argv: list[str]
    cwd: str
    imports_from_cwd: bool  # The working folder is on sys.path, as under `python -m pytest`.
    root: str  # The run works in this folder, or in a copy of it.
    env: dict[str, str]  # variables that the harness does not pass on, such as MASTER_PORT
    worker: dict[str, Any] | None  # xdist's `workerinput`
    from_copy: bool = False  # The test's own code is loaded from the copy too.


def names_of(item: Any) -> list[str]:
    """Return an item's names within its file. Unlike its node id, they do not vary with rootdir or xdist."""
    chain = item.listchain()
    file = next(index for index, node in enumerate(chain) if node.path == item.path)
    return [node.name for node in chain[file + 1 :]]
