"""The faults and settings that the harness sends to an observed process, and the names that both share."""

from __future__ import annotations

import json
import os
import signal
from dataclasses import dataclass, field
from typing import Any, Literal

from faultlab.protocol.actions import ACTIONS, Action, Effect
from faultlab.protocol.points import counts_bytes
from faultlab.sandbox.paths import name_of

# These real-time signals are from the top of the range, which programs leave alone. Only Linux has them,
# but `point` and `record` import this module on any system.
_LAST_SIGNAL: int = getattr(signal, "SIGRTMAX", 64)
STACKS_SIGNAL = _LAST_SIGNAL - 2
INTERRUPT_SIGNAL = _LAST_SIGNAL - 3

FOLDER_VARIABLE = "FAULTLAB_LAUNCH"  # the launch's private folder, for processes below a command
LAUNCHER_VARIABLE = "FAULTLAB_LAUNCHER"  # the index of the command that a process is below
PLAN_VARIABLE = "FAULTLAB_PLAN"  # the plan's file, for a script that is started cold
OWNER_VARIABLE = "FAULTLAB_OWNER"  # the id of the rank that a process descends from
TREE_VARIABLE = "FAULTLAB_TREE"  # in a run with a private copy: faultlab's temporary folder for its keeper
GPUS_VARIABLE = "FAULTLAB_GPUS"  # the number of simulated GPUs, if there are any

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SITE_FOLDER = os.path.join(PACKAGE_FOLDER, "rank", "site")  # holds faultlab's `sitecustomize`

INJECTED_MESSAGE = "injected by faultlab"  # the default message of a `raise` fault

CONTROL_SOCKET = "control"
ARMED_FILE = "armed-{}"  # It exists once the fault that this one follows has fired.
STATUS_FILE = "status-{}"  # The C library writes a process's exit status here, as one int.

# With "either", the operations count until the first optimizer step.
Gated = Literal["steps", "operations", "either"]


@dataclass(frozen=True)
class FaultPlan:
    """A fault, with the fields that it has in a scenario. `options` holds the keys of its action."""

    index: int
    do: str
    at: str | None
    ranks: list[int] | str | None = None
    nth: int = 1
    when: str = "before"
    times: int | None = 1  # None means every time.
    later_s: float = 0.0
    follows: int | None = None
    group: list[int] | None = None
    key: str | None = None
    bytes: int | None = None
    attempt: int | None = None
    launcher: int | None = None
    target: str = "self"  # a built-in target, or "service NAME"
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def action(self) -> Action:
        return ACTIONS[self.do]

    @property
    def effect(self) -> Effect:
        return self.action.effect_with(self.options, self.target)

    @property
    def hits_all_at_once(self) -> bool:
        return self.ranks == "all" and self.action.hits_all_at_once

    @property
    def outside(self) -> bool:
        """Whether the harness carries out the fault, rather than the process itself."""
        return self.action.runs_in == "harness"

    @property
    def is_network(self) -> bool:
        return self.effect.links is not None

    @property
    def deferred(self) -> bool:
        """Whether the fault fires while the program runs on, rather than at a point."""
        return self.later_s > 0 or self.at is None

    @property
    def cuts_peers(self) -> bool:
        """Whether the fault acts on links between ranks."""
        return self.is_network and set(self.options["peers"] or ()) != {"store"}

    @property
    def cuts_store(self) -> bool:
        return self.is_network and "store" in (self.options["peers"] or ())

    @property
    def link_bytes(self) -> int | None:
        """How many bytes the links let through first. At a `write:`, `bytes` counts the file instead."""
        counts = self.is_network and not counts_bytes(self.at)
        return self.bytes if counts and self.bytes else None


@dataclass(frozen=True)
class Settings:
    """The settings that all processes of a launch share."""

    workdir: str
    harness: int  # the harness's pid
    backend: str = "gloo"
    timeout_cap_s: float | None = None
    store_file: str | None = None  # If set, `env://` opens a FileStore here.
    store_port: int | None = None  # the port that faultlab chose for `env://`
    passive: bool = (
        False  # With `--fault-record`, the program keeps its addresses, and its stacks are sampled.
    )
    survey: bool = False  # Record every point that a search may try, including file operations.
    files: bool = False  # Record file operations, even in a process whose faults name none.
    weights: bool = False  # Digest the weights, however large they are.
    state: bool = False  # Digest each parameter after each step, and each file that is written.
    variables: bool = False  # With `state`, also record the program's variables at each step.
    aims_at_store: bool = False  # A fault targets a store, so the harness must be told who hosts each one.
    relays_peers: bool = False  # gloo's connections go through the relay.
    relays_store: bool = False  # Connections to a TCPStore go through the relay.
    judges_every_exit: bool = False  # The scenario has `cleanup: always`.
    entropy: str | None = None  # With `fixed_entropy`, this is made of the seed and the launch's number.
    wholes: bool = False  # With `state`, also sum up the weights in a way that no sharding changes.
    look_ups: bool = False  # Record the paths that are not found, since hosts may differ in what they find.
    caches_look_ups: bool = False  # The run's folder is on NFS.
    gated: Gated | None = None  # With `stop_after`, a rank asks before these calls whether it may go on.
    coverage: dict[str, Any] | None = None  # keywords for coverage.Coverage
    confined: Any = None  # in the sandbox: how a warm fork confines itself, and the folders that it may write
    private: dict[str, str] = field(default_factory=dict)  # the run's private folder -> its name in reports
    caches: list[str] = field(default_factory=list)  # the cache folders that all runs share

    def name_of(self, path: str) -> str:
        """Return the name that points and reports use for an absolute path."""
        return name_of(path, self.private or {self.workdir: ""})


@dataclass(frozen=True)
class Program:
    """The program for a process that faultlab itself starts."""

    kind: str  # "script", "function" or "store"
    argv: list[str] = field(default_factory=list)  # for a script
    function: list[str] | None = None  # its file or module, and its name
    pickle: str | None = None  # a file that holds a pickled function, in place of `function`
    path: list[str] = field(default_factory=list)  # a function's sys.path
    modules: dict[str, str] = field(default_factory=dict)  # name -> path, for those with rewritten asserts


@dataclass(frozen=True)
class Plan:
    """Everything that one process needs to know in order to be observed."""

    id: int
    folder: str  # private to the launch
    spool: str
    first_number: int  # the number of its first event, which is not 0 after an exec
    files: str  # Its output and stacks go to this path plus a suffix.
    rank: int | None
    faults: list[FaultPlan]
    settings: Settings
    program: Program | None = None

    @classmethod
    def read(cls, path: str) -> Plan:
        with open(path, "rb") as file:
            return cls.parse(json.load(file))

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Plan:
        nested: dict[str, Any] = {
            "faults": [FaultPlan(**fault) for fault in fields["faults"]],
            "settings": Settings(**fields["settings"]),
            "program": fields["program"] and Program(**fields["program"]),
        }
        return cls(**fields | nested)
