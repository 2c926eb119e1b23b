"""Answers the commands that a job calls on a cluster: `hostname`, and enough of Slurm's.

`sbatch` starts its script at once, on the first node. `srun` has the harness start each task, as Slurm's own
daemon would, so the tasks are no children of the script. `scontrol requeue` ends the job, and the next launch
runs the same script again. A run has one job, and all its output stays in the run's folder.
"""

from __future__ import annotations

import os
import shlex
import shutil
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from faultlab.adapters import slurm
from faultlab.adapters.slurm import JOB_ID, Allocation, Options
from faultlab.harness.cluster.scheduler import Later
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.server import ControlServer, Reply
from faultlab.harness.errors import CannotStart
from faultlab.harness.processes.process_table import Child
from faultlab.harness.spec import Submission
from faultlab.history.output import Output
from faultlab.protocol import events
from faultlab.protocol.nodes import NODE_GPUS_VARIABLE, host_name, host_of, node_in, node_of
from faultlab.protocol.wire import Message
from faultlab.system import linux
from faultlab.system.sockets import LOOPBACK

Env = dict[str, str]
Start = Callable[[Child, Env, str], None]  # It starts a child with these variables, in this folder.

_MOST_OUTPUT_BYTES = 1 << 20
_MOST_TASKS = 1024


class _Refused(Exception):
    """The command fails with this message."""


@dataclass
class _Step:
    """One call of `srun`."""

    srun: int  # its pid
    options: Options
    reply: Reply
    tasks: list[Child] = field(default_factory=list)
    has_started: bool = False  # All tasks have been started. One can end before the next begins.


class Commands:
    def __init__(self, context: LaunchContext, server: ControlServer, start: Start, later: Later) -> None:
        self._context, self._server, self._start, self._later = context, server, start, later
        self._cluster, self._scheduler, self._table = context.spec.cluster, context.scheduler, context.table
        self._steps: list[_Step] = []
        self._batch: Child | None = None
        server.delayed_handlers["command"] = self._on_command
        server.handlers["srun_signal"] = self._on_srun_signal
        context.table.on_end.append(self._on_end)

    def variables_of_task(self, tasks: int, task: int) -> Env:
        """Return Slurm's variables for a rank or a command that faultlab starts as `srun` would."""
        if not self._scheduler.is_slurm:
            return {}
        nodes = self._cluster.nodes or 1
        options = {} if tasks % nodes else {"ntasks-per-node": str(tasks // nodes)}
        allocation = self._allocate(options | {"nodes": str(nodes), "ntasks": str(tasks)})
        return allocation.variables() | allocation.task_variables(0, range(nodes), tasks, task)

    def as_batch_script(self, argv: Sequence[str], cwd: str) -> Env | None:
        """Return the variables for a command that is itself a batch script, or None if it is none."""
        if not self._scheduler.is_slurm:
            return None
        if slurm.is_slurm_command(argv[0]):
            return {}
        paths = (os.path.join(cwd, word) for word in argv[:2] if not word.endswith(".py"))
        scripts = [os.fsdecode(linux.read(path)) for path in paths if os.path.isfile(path)]
        scripts = [script for script in scripts if "\0" not in script]
        if "-c" in argv[1:2]:
            scripts.append(f"{argv[-1]} ")
        script = next(filter(slurm.is_batch_script, scripts), None)
        return None if script is None else self._variables_of_job(self._allocate(slurm.directives(script)))

    def requeue(self) -> bool:
        """Start the script that an earlier launch has submitted with the same command, if there is one."""
        submission = self._cluster.submissions.get(self._context.spec.commands)
        if submission:
            self._start_batch(submission)
        return submission is not None

    def _allocate(self, options: Options) -> Allocation:
        """Grant what the job asks for. The scenario's `nodes` and `ranks` override that."""
        cluster = self._cluster
        asked = slurm.number(options, "nodes") or 1
        per_node = slurm.number(options, "ntasks-per-node", "tasks-per-node")
        tasks = slurm.number(options, "ntasks") or (per_node and per_node * asked)
        nodes = cluster.nodes or asked
        if tasks and tasks > asked:  # The tasks are the ranks, and otherwise each is a node's launcher.
            tasks = max(cluster.ranks or tasks, nodes)
        elif tasks:
            tasks = nodes
        if max(tasks or 0, nodes) > _MOST_TASKS:
            raise _Refused(f"faultlab starts at most {_MOST_TASKS} tasks")
        hosts = tuple(self._context.nodes.host(node).number for node in range(nodes))
        self._scheduler.allocation = Allocation(options, hosts, tasks, self._context.spec.number - 1)
        return self._scheduler.allocation

    def _variables_of_job(self, allocation: Allocation) -> Env:
        added = allocation.variables() | {"SLURM_SUBMIT_DIR": self._context.nodes.settings(0).workdir}
        per_node = (allocation.tasks or 0) // len(allocation.hosts)
        if gpus := per_node if per_node > 1 else allocation.gpus_per_node:
            added[NODE_GPUS_VARIABLE] = str(gpus)
        return added

    def _on_command(self, request: Message, reply: Reply) -> None:
        name, *words = request["argv"]
        try:
            if name == "srun":
                self._srun(words, request, reply)
            else:
                reply({"stdout": getattr(self, f"_{name}")(words, request)})
        except (_Refused, CannotStart) as error:
            reply({"stderr": f"{name}: error: {error}\n", "status": 1})

    def _hostname(self, words: list[str], request: Message) -> str:
        node = node_in(request["env"])
        name = host_name((node and node.host) or 0)
        if {"-i", "-I", "--ip-address", "--all-ip-addresses"} & set(words):
            name = LOOPBACK
        return f"{name.partition('.')[0] if {'-s', '--short'} & set(words) else name}\n"

    def _sbatch(self, words: list[str], request: Message) -> str:
        given, command = slurm.parse(words, waits_is_flag=True)
        # A command that was started as a task may turn out to be one that submits the job, as with submitit.
        if self._batch or self._steps or any(child.role == "rank" for child in self._table.all):
            raise _Refused("faultlab runs one job, and starts none that this job submits")
        path = os.path.join(request["cwd"], command[0]) if command else ""
        if not (os.path.isfile(path) or "wrap" in given):
            raise _Refused(f"Unable to open file {command[0]}" if command else "name the batch script's file")
        script = f"#!/bin/sh\n{given['wrap']}\n" if "wrap" in given else os.fsdecode(linux.read(path))
        if not script.startswith("#!"):
            raise _Refused("This does not look like a batch script. The first line must start with #!")
        options = {"job-name": os.path.basename(path) or "wrap"} | slurm.directives(script) | given
        cwd = os.path.join(request["cwd"], options.get("chdir", os.curdir))
        submission = Submission(script, command[1:], options, request["env"], cwd, self._context.folder)
        self._cluster.submissions[self._context.spec.commands] = submission
        if submitter := self._context.owner_of(request["pid"]):
            submitter.topmost.top = "client"
        with self._server.paused():
            self._start_batch(submission)
        return f"{JOB_ID}\n" if "parsable" in options else f"Submitted batch job {JOB_ID}\n"

    def _start_batch(self, submission: Submission) -> None:
        context = self._context
        path = os.path.join(context.folder, "slurm_script")  # Slurm, too, runs a copy.
        Path(path).write_bytes(os.fsencode(submission.script))
        os.chmod(path, 0o700)
        env = {
            name: value.replace(submission.folder, context.folder)
            for name, value in submission.env.items()
            if not name.startswith(slurm.VARIABLES)
        }
        env |= context.nodes.variables(env, 0) | self._variables_of_job(self._allocate(submission.options))
        env["SLURM_SUBMIT_DIR"] = context.nodes.moved(submission.env.get("PWD", submission.cwd), 0)
        self._batch = self._add("batch script", [path, *submission.args], 0, top="batch")
        self._start(self._batch, env, context.nodes.moved(submission.cwd, 0))

    def _add(self, name: str, argv: list[str], node: int, **known: object) -> Child:
        launcher = 1 + max((child.launcher or 0 for child in self._table.all), default=-1)
        place = self._context.nodes.place(node)
        return self._table.add("launcher", name, launcher=launcher, argv=argv, **place, **known)

    def _srun(self, words: list[str], request: Message, reply: Reply) -> None:
        options, argv = slurm.parse(words)
        env, context, caller = request["env"], self._context, self._context.owner_of(request["pid"])
        cwd = os.path.join(request["cwd"], options.get("chdir", os.curdir))
        if not argv:
            raise _Refused("No command given to execute.")
        if not shutil.which(
            os.path.join(cwd, argv[0]) if os.sep in argv[0] else argv[0], path=env.get("PATH")
        ):
            raise _Refused(f"execve(): {argv[0]}: No such file or directory")
        if not (allocation := self._scheduler.allocation):
            allocation = self._allocate(options)
            env, options = env | self._variables_of_job(allocation), {}
        if caller and caller.pid == request["pid"]:
            caller.is_srun = True
        nodes, tasks = _layout(allocation, options)
        step, number = _Step(request["pid"], options, reply), len(self._steps)
        self._steps.append(step)
        with self._server.paused():
            for task in range(tasks):
                node = nodes[node_of(task, tasks, len(nodes))]
                name, words = f"task {number}.{task}", [context.nodes.moved(word, node) for word in argv]
                step.tasks.append(self._add(name, words, node, top="task", step=number, parent=caller))
                own = context.nodes.variables(env, node, spread_over=len(nodes) if tasks == len(nodes) else 1)
                own |= allocation.task_variables(number, nodes, tasks, task)
                self._start(step.tasks[-1], env | own, context.nodes.moved(cwd, node))
        step.has_started = True
        self._follow(step)

    def _on_srun_signal(self, request: Message) -> None:
        """`srun` passes SIGUSR1 and SIGUSR2 on to its tasks. Any other signal makes it kill them."""
        number = (
            request["signal"] if request["signal"] in (signal.SIGUSR1, signal.SIGUSR2) else signal.SIGKILL
        )
        for step in self._steps:
            if step.srun == request["pid"]:
                self._scheduler.send(number, step.tasks)

    def _on_end(self, ended: Child) -> None:
        if ended.ended_as:
            return
        if ended.top == "task" and ended.step is not None:
            self._follow(self._steps[ended.step])
        if ended.top == "batch" and any(task.live for step in self._steps for task in step.tasks):
            self._scheduler.terminate(self._later)
        if self._scheduler.is_terminating and not self._scheduler.processes():
            # The command that has submitted the job may wait for it to end in a later launch.
            for child in self._table.live("launcher"):
                child.ended_as = "over"
                self._table.signal(child, signal.SIGKILL)

    def _follow(self, step: _Step) -> None:
        """Act on the tasks that have ended, and answer `srun` once all have."""
        if not step.has_started:
            return
        has_failed = any(task.ended and task.code for task in step.tasks)
        if has_failed and step.options.get("kill-on-bad-exit", "0") != "0":
            self._scheduler.send(signal.SIGKILL, [task for task in step.tasks if not task.ended])
        if not all(task.ended for task in step.tasks):
            return
        # A rank's output stays in its own files, so this is that of a task such as `hostname`.
        others = (task for task in step.tasks if task.role != "rank")
        output = "".join(Output(Path(task.files + ".stdout")).tails(_MOST_OUTPUT_BYTES)[0] for task in others)
        codes = [task.code or 0 for task in step.tasks]
        step.reply({"stdout": output, "status": max(128 - code if code < 0 else code for code in codes)})

    def _scontrol(self, words: list[str], request: Message) -> str:
        action, *rest = [word.lower() for word in words if not word.startswith("-")] or [""]
        if action == "requeue":
            self._require_own_job(rest)
            self._context.journal.emit(events.Requeued)
            self._scheduler.terminate(self._later)
            return ""
        if action == "show" and rest[:1] in (["hostname"], ["hostnames"]):
            names = rest[1] if rest[1:] else request["env"].get("SLURM_JOB_NODELIST", "")
            return "".join(f"{name}\n" for name in names.split(",") if name)
        if action == "show" and rest[:1] == ["job"]:
            return f"JobId={JOB_ID} JobState={self._state()} NodeList={self._node_list()}\n"
        raise _Refused(f"faultlab does not simulate `scontrol {shlex.join(words)}`")

    def _scancel(self, words: list[str], request: Message) -> str:
        if any(word.startswith("-") for word in words):
            raise _Refused("faultlab simulates `scancel` only with no option")
        self._require_own_job(words)
        self._scheduler.terminate(self._later)
        return ""

    def _require_own_job(self, ids: list[str]) -> None:
        if [text.partition("_")[0] for text in ids] != [JOB_ID]:
            raise _Refused("Invalid job id specified")

    def _sacct(self, words: list[str], request: Message) -> str:
        return f"JobID|State|NodeList\n{JOB_ID}|{self._state()}|{self._node_list()}\n"

    def _squeue(self, words: list[str], request: Message) -> str:
        raise _Refused("faultlab does not simulate `squeue`")

    def _state(self) -> str:
        batch = self._batch
        return "RUNNING" if not batch or batch.live else "FAILED" if batch.code else "COMPLETED"

    def _node_list(self) -> str:
        return ",".join(
            map(host_name, self._scheduler.allocation.hosts if self._scheduler.allocation else ())
        )


def _layout(allocation: Allocation, options: Options) -> tuple[Sequence[int], int]:
    """Return the nodes on which a job step runs, and its number of tasks."""
    nodes = list(range(slurm.number(options, "relative") or 0, len(allocation.hosts)))
    if "nodelist" in options:
        named = set(map(host_of, options["nodelist"].split(",")))
        nodes = [node for node in nodes if allocation.hosts[node] in named]
    nodes = nodes[: slurm.number(options, "nodes")]
    per_node = slurm.number(options, "ntasks-per-node", "tasks-per-node")
    usual = max(1, (allocation.tasks or len(allocation.hosts)) * len(nodes) // len(allocation.hosts))
    tasks = slurm.number(options, "ntasks") or (per_node * len(nodes) if per_node else usual)
    if not nodes or not 0 < tasks <= _MOST_TASKS:
        raise _Refused("Unable to create step: Requested node configuration is not available")
    return nodes[:tasks], tasks
