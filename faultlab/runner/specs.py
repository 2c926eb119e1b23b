"""Translates one launch of a scenario into a `LaunchSpec`, as the harness knows nothing of scenarios."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from faultlab.harness.spec import Cluster, Expected, LaunchSpec, Ports, Service
from faultlab.history import reader
from faultlab.history.model import Launch
from faultlab.protocol.actions import KEYS
from faultlab.protocol.plan import GPUS_VARIABLE, FaultPlan, Settings
from faultlab.protocol.points import is_on_files
from faultlab.runner.hosts import Hosts
from faultlab.runner.programs import Function, program_of
from faultlab.runner.stop_rule import HistoryRule, gated
from faultlab.sandbox.harness.runs import RunSandbox
from faultlab.sandbox.paths import is_in_a_cache, name_of
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import fill, names_checkpoint, port_names
from faultlab.warm.parent_pool import learner_of

# faultlab makes the group for a function, and a test should not wait for torch's default of 30 minutes.
FUNCTION_TIMEOUT_S = 10.0
WORK_FOLDER = "work"  # in a run's folder
_FILE = re.compile(r"\.(py|sh)\b")
_SUBCOMMAND = re.compile(r"[^-=][^=]*")  # In `trl sft --seed 1`, these are the first two words.


class JobFile(NamedTuple):
    """A file, a folder or a link that a relaunch would find."""

    name: str  # as points call it
    path: str
    is_original: bool  # whether it is an unchanged copy of one of the user's files


JobFiles = Iterator[JobFile]
# This gets a launch that is still running, and the real seconds that it has taken. True cuts it short.
Until = Callable[[Launch, float], bool]


@dataclass(frozen=True)
class Shared:
    """What the launches of one run share."""

    folder: Path
    seed: int
    ports: Ports
    function: Function | None
    survey: bool
    weights: (
        bool  # If any launch is judged on its weights, all record them, since it may be compared with those.
    )
    state: bool  # The same holds for the training state.
    variables: bool  # And for the variables, which only a comparison with fault-free runs needs.
    wholes: bool  # And for the sums that compare tensors at two world sizes.
    hosts: Hosts
    gpus: int  # the number of simulated GPUs with which all runs of the case start, so that they start warm
    sandbox: RunSandbox | None = None
    is_single: bool = False  # whether the case is run only once
    real_limit_s: float | None = None
    until: Until | None = None

    def has_seen_enough(self, real_s: float) -> bool:
        return bool(self.until and self.until(reader.read(self.folder).launches[-1], real_s))

    @property
    def workdir(self) -> Path:
        return self.sandbox.copy.workdir if self.sandbox else self.folder / WORK_FOLDER

    def job_files(self) -> JobFiles:
        """Yield all that is in the run's own folders, apart from the caches of libraries.

        Of a folder with many links, only the entries that the run has changed or removed are yielded.
        """
        sandbox, workdir = self.sandbox, str(self.workdir)
        names = sandbox.names(workdir) if sandbox else {workdir: ""}
        folders = [sandbox.copy.root, sandbox.temporary] if sandbox else [workdir]
        for folder in folders:
            changed = sandbox.copy.links.changed_in(folder) if sandbox else None
            for name in os.listdir(folder) if changed is None else changed:
                if is_in_a_cache(name):
                    continue
                path = os.path.join(folder, name)
                if os.path.isdir(path) and not os.path.islink(path):
                    folders.append(path)
                yield JobFile(name_of(path, names), path, bool(sandbox and sandbox.copy.is_original(path)))

    def fill(self, text: str, rank: int | None = None, node: int = 0) -> str:
        text = self.sandbox.copy.redirected(text) if self.sandbox else text
        return fill(text, workdir=str(self.workdir), rank=rank, port=self.ports.get, node=node)


def names_weights(scenario: Scenario) -> bool:
    expects = (launch.expect for launch in scenario.launches())
    return any("weights" in (*expect.values, *expect.agree, *expect.same_as_baseline) for expect in expects)


def needs_state(scenario: Scenario) -> bool:
    return bool(scenario.stop_after) or any(
        launch.expect.needs_state or launch.is_on_nodes or any(map(names_checkpoint, launch.program_words()))
        for launch in scenario.launches()
    )


def spec_of(scenario: Scenario, number: int, shared: Shared, pickle_path: str) -> LaunchSpec:
    program, imports = program_of(scenario, shared.function, shared.fill, pickle_path)
    expect, is_function = scenario.expect, bool(program and program.kind == "function")
    faults = tuple(_fault_plan(scenario, index) for index in range(len(scenario.faults)))
    deadlines = [expect.unblocked_within, *(rank.within for rank in expect.ranks.values())]

    stop, limit_s = scenario.stop_after, shared.real_limit_s or scenario.time_limit

    def expected(rank: int, victim: bool) -> Expected:
        rank_expect = expect.for_rank(rank, victim=victim)
        return Expected(rank_expect.within, rank_expect.files, rank_expect.dump)

    return LaunchSpec(
        number=number,
        folder=shared.folder,
        seed=shared.seed,
        settings=_settings(scenario, number, shared, faults, is_function=is_function),
        time_limit_s=scenario.time_limit,
        virtual_clock=scenario.clock == "virtual",
        real_limit_s=shared.real_limit_s,
        has_seen_enough=shared.has_seen_enough if shared.until else None,
        deadlines_s=tuple(deadline for deadline in deadlines if deadline),
        leak_grace_s=None if "leak" in expect.ignore else expect.leak_grace,
        ports=shared.ports,
        cluster=_cluster(scenario, number, shared),
        fill=shared.fill,
        expected=expected,
        faults=faults,
        env=_env(scenario, shared),
        services=tuple(
            Service(name, argv, tuple(port_names(argv))) for name, argv in scenario.services.items()
        ),
        commands=scenario.command,
        program=program,
        ranks=scenario.ranks,
        external_store=scenario.store == "external",
        cold=_is_cold(scenario, shared),
        guard=shared.sandbox.guard if shared.sandbox else None,
        learner=learner_of(_program_key(scenario, shared.function)),
        stop_rule=HistoryRule(scenario, stop, shared.folder, limit_s) if stop else None,
        preload=scenario.preload,
        imports=imports,
    )


def _cluster(scenario: Scenario, number: int, shared: Shared) -> Cluster:
    """A command's own number of ranks gives way to `ranks` on simulated nodes, and in a later launch."""
    is_stated = "ranks" in scenario.model_fields_set and (scenario.is_on_nodes or number > 1)
    ranks = scenario.ranks if scenario.command and is_stated else None
    # A launcher that counts the GPUs has to find all of them, unless it is told its share of the ranks.
    is_divided = ranks or not scenario.command or any("${node}" in word for word in scenario.command[0])
    is_special = scenario.ranks != shared.gpus or (scenario.nodes and is_divided)
    return Cluster(
        host_at=functools.partial(shared.hosts.at, scenario, number),
        submissions=shared.hosts.submissions,
        nodes=scenario.nodes
        or (len(scenario.command) if scenario.scheduled_by and scenario.command[1:] else None),
        storage=scenario.storage,
        scheduler=scenario.scheduled_by,
        ranks=ranks,
        gpus=scenario.ranks if scenario.gpus and is_special else None,
        sets_temporary="TMPDIR" in scenario.env,
    )


def _env(scenario: Scenario, shared: Shared) -> dict[str, str]:
    env = shared.sandbox.env(scenario.env) if shared.sandbox else scenario.env
    return env | {GPUS_VARIABLE: str(shared.gpus)} if scenario.gpus else env


def _is_cold(scenario: Scenario, shared: Shared) -> bool:
    """Return whether to start cold. A single run of a command does by default, as forking gains it little."""
    if "start_method" in scenario.model_fields_set:
        return scenario.start_method == "cold"
    return bool(scenario.command) and shared.is_single


def _program_key(scenario: Scenario, function: Function | None) -> Hashable:
    """Return the key under which a program's imports are learned.

    It leaves out the arguments, so that a relaunch with other arguments finds its imports preloaded.
    """
    names = []
    for words in scenario.command or (scenario.run or (),):
        files = [word for before, word in pairwise(["", *words]) if before == "-m" or _FILE.search(word)]
        is_inline = len(words) > 1 and re.fullmatch("-[a-z]*c", words[1])  # The program is in its arguments.
        names.append(tuple(files or (words if is_inline else takewhile(_SUBCOMMAND.fullmatch, words))))
    env = sorted((name, text) for name, text in scenario.env.items() if "${" not in text)
    return *names, function and function.identity, scenario.cwd, scenario.gpus, *env


def _settings(
    scenario: Scenario, number: int, shared: Shared, faults: tuple[FaultPlan, ...], *, is_function: bool
) -> Settings:
    expect, own_store, sandbox = scenario.expect, not scenario.command, shared.sandbox
    workdir = os.path.realpath(shared.fill(scenario.cwd) if scenario.cwd else shared.workdir)
    if workdir.startswith(str(shared.workdir)):
        os.makedirs(workdir, exist_ok=True)
    return Settings(
        workdir=workdir,
        harness=os.getpid(),
        backend="nccl" if scenario.gpus and "backend" not in scenario.model_fields_set else scenario.backend,
        timeout_cap_s=scenario.comm_timeout or (FUNCTION_TIMEOUT_S if is_function else None),
        store_file=str(shared.folder / f"store-{number}") if scenario.store == "file" else None,
        store_port=shared.ports.get(f" store {number}") if own_store else None,
        survey=shared.survey,
        wholes=shared.wholes,
        look_ups=scenario.is_on_nodes,
        caches_look_ups=scenario.is_on_nodes and scenario.storage == "nfs",
        files=shared.state or any(is_on_files(fault.at) for fault in faults),
        state=shared.state,
        variables=shared.variables,
        weights=shared.weights,
        aims_at_store=any(fault.target == "store" or fault.cuts_store for fault in faults),
        relays_peers=any(fault.cuts_peers for fault in faults),
        relays_store=any(fault.cuts_store for fault in faults),
        judges_every_exit=expect.cleanup == "always",
        entropy=f"{shared.seed} {number}" if scenario.fixed_entropy else None,
        gated=gated(scenario.stop_after) if scenario.stop_after else None,
        coverage=None if sandbox else _coverage(),  # Its data files lie in the user's folder.
        confined=sandbox.confined if sandbox else None,
        private=sandbox.names(workdir) if sandbox else {},
        caches=sandbox.caches if sandbox else [],
    )


def _coverage() -> dict[str, Any] | None:
    """Return the settings for coverage.py in the ranks, or None if it is not measuring this process."""
    measurement = sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None
    if measurement is None:
        return None
    option = measurement.get_option
    sources = [os.path.abspath(name) if os.path.isdir(name) else name for name in option("run:source") or ()]
    return {
        "data_file": os.path.abspath(option("run:data_file")),
        "config_file": measurement.config.config_file or False,
        "source": sources or (None if option("run:include") else [os.getcwd()]),
        "branch": option("run:branch"),
    }


def _fault_plan(scenario: Scenario, index: int) -> FaultPlan:
    fault, faults = scenario.faults[index], scenario.faults
    return FaultPlan(
        index=index,
        do=fault.do,
        at=fault.at,
        ranks=list(fault.rank) if isinstance(fault.rank, tuple) else fault.rank,
        nth=fault.nth,
        when=fault.when,
        times=None if fault.times == "always" else fault.times,
        later_s=fault.later,
        follows=[other.id for other in faults].index(fault.follows) if fault.follows else None,
        group=None if fault.group is None else list(fault.group),
        key=fault.key,
        bytes=fault.bytes,
        attempt=fault.attempt,
        launcher=fault.launcher,
        target=f"service {fault.target}" if fault.target in scenario.services else scenario.target_of(fault),
        options={key: getattr(fault, key) for key in KEYS},
    )
