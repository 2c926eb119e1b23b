"""Messages between the user's pytest and the second pytest that faultlab starts to run one existing test."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

TEST_MODULE = "faultlab.rank.one_test"  # `python -m` runs this as the second pytest.
TEST_VARIABLE = "FAULTLAB_TEST"  # set in every process of such a run
NOTES_VARIABLE = "FAULTLAB_TEST_NOTES"  # the file to which each process adds a `Note`
# Each of these is set only if the run asks for it.
HASH_SEEDS_VARIABLE = "FAULTLAB_TEST_HASH_SEEDS"  # the seeds of the interpreters, in the order of their start
TAKE_PORT_VARIABLE = "FAULTLAB_TEST_TAKE_PORT"  # the `nth` of the `UsedPort` to take
BY_ORDER_VARIABLE = "FAULTLAB_TEST_BY_ORDER"  # A child that opens a store is a rank.
FUNCTIONS_VARIABLE = "FAULTLAB_TEST_FUNCTIONS"  # Each process notes its `Functions`.

# These files are in a folder that lasts as long as the run.
REQUEST_FILE = "request.json"
REPORTS_FILE = "reports-{}.jsonl"  # Each pytest process has one, and adds a line for each of its reports.
NOTES_FILE = "notes.jsonl"

LOOK_UP = "look_up"  # A rank asks whether a `path` exists, or lists it. This call is not a point.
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

Lines = Sequence[tuple[str, int]]  # files and line numbers in the user's code


class HashSeed(TypedDict):
    pid: int
    hash_seed: int


class ChosenPort(TypedDict):
    """The test has asked a socket for its port."""

    chosen: int
    lines: Lines  # the stack, innermost first


class UsedPort(TypedDict):
    """A TCPStore is about to listen on a port that the test has named."""

    used: int
    nth: int  # counts these notes in the whole run, from 1
    lines: Lines
    is_taken: bool  # faultlab has just taken the port.


class Functions(TypedDict):
    functions: Lines  # the first line of each function that has run


Note = HashSeed | ChosenPort | UsedPort | Functions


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
    workers: int = 0  # If each xdist worker runs every test, a run has this many pytests side by side.
    has_look_alike: bool = True  # Another test has the same `likeness_of`, so only the exact names will do.


def names_of(item: Any) -> list[str]:
    """Return an item's names within its file. Unlike its node id, they do not vary with rootdir or xdist."""
    chain = item.listchain()
    file = next(index for index, node in enumerate(chain) if node.path == item.path)
    return [node.name for node in chain[file + 1 :]]


def likeness_of(names: Sequence[str]) -> list[str]:
    """Return what stays of an item's names if its parameters come from a `set`, whose order varies.

    The words of the last name may then be in another order, and a number that counts the parameters differs.
    """
    words = re.findall(r"[^\W_]+", names[-1])
    return [*names[:-1], *sorted(word for word in words if not word.isdecimal())]
