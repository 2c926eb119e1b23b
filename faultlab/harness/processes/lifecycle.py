"""Starts the processes of a launch, and ends those that are left when it is over.

Services and the store start first, and then the ranks or the commands. Those are forked from a warm parent
where that is possible. Otherwise the keeper starts them cold, and the reason is recorded. If the processes
hang, their stacks are taken before they are ended.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from faultlab.adapters import slurm
from faultlab.adapters.torchrun import PLACEMENT_VARIABLES, RUN_VARIABLE, worker_variables
from faultlab.harness.cluster.commands import Commands
from faultlab.harness.cluster.scheduler import Later
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.server import ControlServer, Requests
from faultlab.harness.errors import CannotStart, HarnessError
from faultlab.harness.processes.interpreters import python_calling
from faultlab.harness.processes.process_table import Child
from faultlab.harness.spec import LaunchSpec, Service
from faultlab.history.output import Output
from faultlab.protocol import events, wire
from faultlab.protocol.entropy import ENTROPY_VARIABLE
from faultlab.protocol.nodes import node_of
from faultlab.protocol.plan import (
    FOLDER_VARIABLE,
    LAUNCHER_VARIABLE,
    PLAN_VARIABLE,
    SITE_FOLDER,
    STACKS_SIGNAL,
    Plan,
    Program,
)
from faultlab.system import linux
from faultlab.system.sockets import LOOPBACK, accepts
from faultlab.warm import python_command
from faultlab.warm.import_log import LEARNED_FILE
from faultlab.warm.parent_pool import WarmParent, WarmParentKey

_READY_POLL_S = 0.005  # Nothing announces that a port has begun to accept, so it is polled.
_LEAST_READY_S = 30.0  # A service has this long to start, even if the time limit is shorter.
# A harness that runs inside a job must not pass on that job's settings. pytest's variable changes with each
# test, so it would need a new warm parent each time.
_NOT_INHERITED_PREFIXES = ("FAULTLAB_", "TORCHELASTIC_", "PYTEST_CURRENT_TEST")
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}  # torchrun sets these too.
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# These are short because a process that is able to leave needs far less, and one that is not costs all of it.
_TEARDOWN_S = _SERVICE_GRACE_S = 2.0
# faulthandler does not say when it has finished, so its files are polled until they stop growing.
_STACKS_POLL_S, _MOST_STACKS_POLLS = 0.02, 100
_PY_SPY_S = 10.0


class Starter:
    def __init__(
        self, context: LaunchContext, server: ControlServer, requests: Requests, later: Later
    ) -> None:
        self._context, self._spec, self._server, self._requests = context, context.spec, server, requests
        self._env = context.nodes.usual = context.loop.clock.environment(_shared_env(self._spec))
        self._commands = Commands(context, server, self._start_command, later)
        self._warm: WarmParent | None = None
        self._notes: list[str] = []

    def warm_up(self) -> None:
        """Get a warm parent for the launch, or note why it must start cold."""
        spec, context = self._spec, self._context
        if spec.cold:
            return
        refusal = spec.learner.why_cold if spec.commands else None
        if not refusal:
            preload = () if spec.commands else spec.preload
            key = WarmParentKey(
                tuple(sorted(self._env.items())), preload, bool(spec.commands), bool(spec.guard)
            )
            parent = context.tree.warm_parents.get(key, spec.learner)
            refusal = parent.why_cold
        if refusal:
            self._notes.append(f"the {'command' if spec.commands else 'ranks'} started cold: {refusal}")
            return
        self._warm = parent
        context.spawners.append(parent.client)
        if spec.commands:
            Path(context.folder, LEARNED_FILE).write_bytes(wire.encode(spec.learner.learned))

    def learn(self) -> None:
        """Learn the program's imports once the launch is over, and record what could not start warm."""
        spec, processes = self._spec, self._context.table.all
        if self._warm:
            parents = (child.parent for child in processes if child.role == "rank" and child.parent)
            launchers = {python_command.title_of(parent.argv) for parent in parents if parent.parent}
            self._notes += spec.learner.learn_from(self._context.folder, launchers)
            self._notes += [f"not preloaded: {why}" for why in spec.learner.learned.left_out.values()]
        for note in dict.fromkeys(self._notes):
            self._context.journal.emit(events.ColdStart, reason=note)

    def start_helpers(self) -> None:
        for service in self._spec.services:
            self._start_service(service)
        if self._spec.program and self._spec.external_store:
            store = self._context.table.add("store", "store")
            with self._server.paused():
                self._start_own([store], Program("store"))
            self._await_port(store, self._spec.settings.store_port or 0)

    def start_program(self) -> None:
        spec, nodes = self._spec, self._context.nodes
        if spec.commands and not self._commands.requeue():
            self._start_commands()
        if spec.program:
            places = (nodes.place(node_of(r, spec.ranks, spec.cluster.nodes or 1)) for r in range(spec.ranks))
            ranks = [
                self._context.table.add(
                    "rank", f"rank {r}", rank=r, world_size=spec.ranks, top="task", **place
                )
                for r, place in enumerate(places)
            ]
            self._start_own(ranks, spec.program)

    def _start_commands(self) -> None:
        """Start each command on a node of its own. A single one runs on all, unless it is a batch script."""
        spec, nodes = self._spec, self._context.nodes
        first = [spec.fill(word, None, 0) for word in spec.commands[0]]
        of_batch = (
            self._commands.as_batch_script(first, spec.settings.workdir) if len(spec.commands) == 1 else None
        )
        spread_over = spec.cluster.nodes or 1 if len(spec.commands) == 1 and of_batch is None else 1
        commands = spec.commands * spread_over
        for index, command in enumerate(commands):
            place = nodes.place(index)
            node = place.get("node")
            argv, top = (
                [nodes.fill(word, None, node) for word in command],
                "task" if of_batch is None else "batch",
            )
            child = self._context.table.add(
                "launcher", f"launcher {index}", launcher=index, argv=argv, top=top, **place
            )
            env = _with_sitecustomize(self._env | self._run_env(child))
            env |= nodes.variables(env, node, spread_over=spread_over)
            of_job = self._commands.variables_of_task(len(commands), index) if of_batch is None else of_batch
            env |= {name: text for name, text in of_job.items() if name not in spec.env}
            self._start_command(child, env, nodes.settings(node).workdir)

    def _start_command(self, child: Child, env: dict[str, str], cwd: str) -> None:
        """Start a command, a batch script or a task. The Python processes below it join the launch."""
        env = env | {
            FOLDER_VARIABLE: self._context.folder,
            LAUNCHER_VARIABLE: str(child.launcher),
            "PWD": cwd,
        }
        if entropy := self._spec.settings.entropy:
            env[ENTROPY_VARIABLE] = entropy

        def started(answer: wire.Message) -> None:
            if "pid" in answer:
                self._context.table.started(child, answer["pid"])
            if "cold" in answer:
                self._notes.append(answer["cold"])

        if self._warm:
            self._warm.client.start(
                started,
                do="command",
                argv=child.argv,
                env=env,
                cwd=cwd,
                files=child.files,
                confined=self._spec.settings.confined,
            )
        if not child.pid:
            self._spawn(child, list(child.argv), env, cwd)

    def _start_service(self, service: Service) -> None:
        spec = self._spec
        argv = [spec.fill(word, None, 0) for word in service.argv]
        child = self._context.table.add("service", f"service {service.name}", service=service.name, argv=argv)
        env = self._env | self._run_env(child)
        for name in service.ports:
            spec.ports.let_go(name)
        self._spawn(child, argv, env, env["PWD"])
        if service.ports:
            self._await_port(child, spec.ports.get(service.ports[0]))

    def _await_port(self, child: Child, port: int) -> None:
        limit_s, loop = max(self._spec.time_limit_s, _LEAST_READY_S), self._context.loop
        for _ in range(int(limit_s / _READY_POLL_S)):
            if accepts(port):
                return
            if loop.run_until(lambda: not child.live, _READY_POLL_S):
                raise CannotStart(with_output(child, f"ended with status {child.code} before it was ready"))
        raise CannotStart(with_output(child, f"did not accept on port {port} within {limit_s:g} s"))

    def _spawn(self, child: Child, argv: list[str], env: dict[str, str], cwd: str) -> None:
        started = functools.partial(self._context.table.started, child)
        settings, is_guarded = self._spec.settings, bool(self._spec.guard)
        self._context.tree.spawn(
            argv,
            env,
            cwd,
            child.files,
            started,
            is_guarded=is_guarded,
            confined=settings.confined,
        )

    def _start_own(self, children: list[Child], program: Program) -> None:
        """Start ranks or the store. Unlike a command, these are given their plans before they start."""
        plans = [self._requests.plan_for(child, self._filled(program, child)) for child in children]
        envs = list(map(self._rank_env, children))
        if self._warm is None:
            for child, plan, env in zip(children, plans, envs, strict=True):
                self._start_cold(child, plan, self._env | env)
            return

        def started(answer: wire.Message) -> None:
            for child, pid in zip(children, answer["pids"], strict=True):
                self._context.table.started(child, pid)

        starts = [
            {"plan": plan, "env": env, "cwd": plan.settings.workdir}
            for plan, env in zip(plans, envs, strict=True)
        ]
        self._warm.client.start(started, do="ranks", starts=starts, imports=self._spec.imports)

    def _filled(self, program: Program, child: Child) -> Program:
        argv = [self._context.nodes.fill(word, child.rank, child.node) for word in program.argv]
        return dataclasses.replace(program, argv=argv)

    def _run_env(self, child: Child) -> dict[str, str]:
        """Return the variables that depend on the run, the rank or the node."""
        nodes, texts = self._context.nodes, self._spec.env.items()
        filled = {
            name: nodes.fill(text, child.rank, child.node)
            for name, text in texts
            if _differs_by_run(self._spec, name)
        }
        return {"PWD": nodes.settings(child.node).workdir} | filled

    def _rank_env(self, child: Child) -> dict[str, str]:
        """Return the variables that torchrun, or else Slurm, would give a rank. The scenario's own win."""
        spec, nodes, rank = self._spec, self._spec.cluster.nodes or 1, child.rank or 0
        port, has_store = spec.settings.store_port, spec.external_store
        given = worker_variables(rank, spec.ranks, LOOPBACK, port, agent_store=has_store, nodes=nodes)
        if of_task := self._commands.variables_of_task(spec.ranks, rank):
            del given[RUN_VARIABLE]  # Libraries would take the rank for torchrun's, and ignore Slurm.
        env = {name: text for name, text in (given | of_task).items() if name not in spec.env}
        env |= self._run_env(child)
        return env | self._context.nodes.variables(self._env | env, child.node, spread_over=nodes)

    def _start_cold(self, child: Child, plan: Plan, env: dict[str, str]) -> None:
        path = Path(self._context.folder, f"plan-{child.id}")
        path.write_bytes(wire.encode(plan))
        if plan.program and plan.program.kind == "script":
            env = _with_sitecustomize(env) | {PLAN_VARIABLE: str(path)}
            self._spawn(child, [sys.executable, *plan.program.argv], env, plan.settings.workdir)
        else:
            argv = [*python_calling("faultlab.rank.startup.main", "run_cold"), str(path)]
            self._spawn(child, argv, env, plan.settings.workdir)


def with_output(child: Child, problem: str) -> str:
    """Return a message about a process, followed by the end of its output."""
    output = Output(Path(child.files + ".stdout"), Path(child.files + ".stderr"))
    return f"{child.name} {problem}. Its output:\n{''.join(output.tails(1500)).strip() or '(none)'}"


def _shared_env(spec: LaunchSpec) -> dict[str, str]:
    """Return the variables that are the same in every run, so that a warm parent can start with them."""
    not_inherited = (*_NOT_INHERITED_PREFIXES, *(slurm.VARIABLES if spec.cluster.scheduler else ()))
    env = {
        name: text
        for name, text in os.environ.items()
        if not name.startswith(not_inherited) and name not in PLACEMENT_VARIABLES
    }
    env = _DEFAULTS | env | _ON_LOOPBACK
    # `python` and `torchrun` must come from the environment that faultlab runs in.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    # Relative entries would break in the run's working folder. `--fault-record` adds `SITE_FOLDER`.
    path = env.pop("PYTHONPATH", "")
    if entries := [entry for entry in path.split(os.pathsep) if path and entry != SITE_FOLDER]:
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return env | {name: text for name, text in spec.env.items() if not _differs_by_run(spec, name)}


def _differs_by_run(spec: LaunchSpec, name: str) -> bool:
    """Return whether a variable of the scenario has a placeholder, or is read from the working folder."""
    text = spec.env[name]
    is_relative = name == "PYTHONPATH" and not all(map(os.path.isabs, text.split(os.pathsep)))
    return "${" in text or (is_relative and bool(spec.commands))


def _with_sitecustomize(env: dict[str, str]) -> dict[str, str]:
    """Return `env` with faultlab's `sitecustomize` on the path, so that a new interpreter is observed."""
    path = env.get("PYTHONPATH")
    return env | {"PYTHONPATH": SITE_FOLDER + os.pathsep + path if path else SITE_FOLDER}


def give_up(context: LaunchContext, server: ControlServer, *, early: bool) -> None:
    """End a launch that hangs. Take the stacks, then give each rank a moment to delete its groups."""
    running = context.table.live("rank", "launcher")
    context.journal.emit(events.Stuck, early=early, running=[child.id for child in running])
    for child in running:
        child.ended_as = "stuck"
    _take_stacks(context, running)
    responsive = [child for child in running if child.role == "rank" and child.takes_orders]
    for child in running:
        if child.role == "launcher":
            context.table.signal(child, signal.SIGSTOP)  # Otherwise it would restart or kill the ranks.
    for child in responsive:
        child.needed = "teardown"
        server.order(child, "teardown", grace=_TEARDOWN_S)
    context.loop.run_until(lambda: not any(child.live for child in responsive), _TEARDOWN_S)


def end_program(context: LaunchContext) -> None:
    """Kill the launchers and then the ranks. A process that outlived its command is left to `LeakWatch`."""
    launchers = [
        child
        for child in context.table.live("launcher")
        if child.parent is None or child.top or child.parent.live or child.stopped
    ]
    _kill(context, launchers + context.table.live("rank"))


def end_all(context: LaunchContext) -> None:
    """End every process of the launch. Services come last, and get SIGTERM and a grace period first."""
    _kill(context, context.table.live("launcher") + context.table.live("rank", "store"))
    services = context.table.live("service")
    for service in services:
        service.ended_as = "over"
        context.table.signal(service, signal.SIGTERM)
        context.table.signal(service, signal.SIGCONT)
    context.loop.run_until(
        lambda: not any(service.live for service in services), _SERVICE_GRACE_S, may_skip=True
    )
    _kill(context, context.table.live())
    context.tree.sweep()


def _kill(context: LaunchContext, children: list[Child]) -> None:
    for child in children:
        if not child.ended_as:
            child.ended_as = "leaked" if child.leaked else "stopped" if child.stopped else "over"
        child.needed = "kill"
        context.table.signal(child, signal.SIGKILL)

    def left() -> list[str]:
        return [child.name for child in children if child.live]

    def is_reported() -> bool:
        return not left() or not all(spawner.alive for spawner in context.spawners)

    if not context.loop.run_until(is_reported, linux.DYING_S):
        raise HarnessError(f"{', '.join(left())} outlived SIGKILL by {linux.DYING_S:g} s")


def _take_stacks(context: LaunchContext, children: list[Child]) -> None:
    """Make each observed process write the stacks of all its threads, and wait until they have."""
    observed = [child for child in children if child.plans]
    awake = [child for child in observed if not child.frozen and os.path.exists(child.files + ".stacks")]
    for child in awake:
        context.table.signal(child, STACKS_SIGNAL)
    for child in observed:
        if child.frozen:
            _spy_on(child)
    sizes: list[int] = []
    for _ in range(_MOST_STACKS_POLLS):
        context.loop.run_until(lambda: not awake, _STACKS_POLL_S)
        sizes, before = [os.path.getsize(child.files + ".stacks") for child in awake if child.live], sizes
        if sizes == before and all(sizes):
            return


def _spy_on(child: Child) -> None:
    """Take the stacks of a frozen process. Only py-spy can, so without it there are none."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    if spy := shutil.which("py-spy", path=path):
        command = [spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(child.pid)]
        with open(child.files + ".stacks", "ab") as stacks, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdout=stacks, stderr=subprocess.DEVNULL, timeout=_PY_SPY_S, check=False)
