"""What faultlab knows of Slurm: the options of `sbatch` and `srun`, and the variables that a job gets.

The facts are those of Slurm 22.05, with its default `proctrack/cgroup`. tests/cluster/test_real_slurm.py
compares them with a real one.
"""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from signal import Signals

from faultlab.protocol.nodes import host_name, node_of, share

COMMANDS = ("sbatch", "srun", "scontrol", "scancel", "squeue", "sacct")
VARIABLES = ("SLURM_", "SLURMD_")  # how their names begin
JOB_ID = "4242"
KILL_WAIT_S = 30.0  # Slurm's default for the time between SIGTERM and SIGKILL.

Options = dict[str, str]  # by their long names, without the dashes

_LONG_NAMES = {
    "N": "nodes", "n": "ntasks", "c": "cpus-per-task", "J": "job-name", "w": "nodelist", "r": "relative",
    "D": "chdir", "a": "array", "K": "kill-on-bad-exit", "G": "gpus",
}  # fmt: skip
# All other options take a value. These take one at most after `=`, and so does any that begins with `no-`.
_SHORT_FLAGS = "EHKOQXZhklsuv"
_FLAGS = (
    "contiguous", "disable-status", "exact", "exclusive", "get-user-env", "hold", "ignore-pbs", "immediate",
    "kill-on-bad-exit", "label", "nice", "overcommit", "overlap", "oversubscribe", "parsable", "preserve-env",
    "propagate", "pty", "quiet", "reboot", "requeue", "spread-job", "unbuffered", "use-min-nodes", "verbose",
    "whole", "x11",
)  # fmt: skip


def is_slurm_command(word: str) -> bool:
    return word in ("sbatch", "srun")


def parse(words: Sequence[str], *, waits_is_flag: bool = False) -> tuple[Options, list[str]]:
    """Split the arguments of `sbatch` or `srun` into options and a command. `--wait` differs in them."""
    options, rest = Options(), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            is_flag = bool(has_value) or name in _FLAGS or name.startswith("no-")
        else:
            letter, value = word[1:2], word[2:]
            name = "wait" if letter == "W" else _LONG_NAMES.get(letter, letter)
            is_flag = bool(value) or letter in _SHORT_FLAGS
        is_flag |= waits_is_flag and name == "wait"
        options[name] = value if is_flag or not rest else rest.pop(0)
    return options, rest


def directives(script: str) -> Options:
    """Return the options in a script's `#SBATCH` lines. Slurm reads none after the first command."""
    options = Options()
    for line in map(str.strip, script.splitlines()):
        if line and not line.startswith("#"):
            break
        if line.startswith("#SBATCH"):
            with contextlib.suppress(ValueError):  # The line has an open quote.
                options |= parse(shlex.split(line.removeprefix("#SBATCH"), True), waits_is_flag=True)[0]
    return options


def is_batch_script(script: str) -> bool:
    """Return whether a script asks for an allocation, or starts tasks in one."""
    return bool(directives(script) or re.search(r"^[^#\n]*(?<![\w./-])srun\s", script, re.MULTILINE))


def number(options: Mapping[str, str], *names: str) -> int | None:
    """Return the first number in the first of these options that is given, such as 2 for `--nodes=2-4`."""
    found = (re.match(r"\d+", options.get(name, "")) for name in names)
    return next((int(match[0]) for match in found if match), None)


def warning_of(options: Mapping[str, str]) -> str | None:
    """Return the name of the signal that `--signal` asks for, as in `--signal=B:USR1@120`."""
    text = options.get("signal", "").rpartition(":")[2].partition("@")[0].upper().removeprefix("SIG")
    return next((each.name for each in Signals if text in (each.name[3:], str(each.value))), None)


@dataclass(frozen=True)
class Allocation:
    """What Slurm has given a job."""

    options: Options
    hosts: tuple[int, ...]  # one for each node
    tasks: int | None  # This is None unless the job has asked for a number of tasks.
    restarts: int

    @property
    def gpus_per_node(self) -> int | None:
        for text in (
            self.options.get("gpus-per-node"),
            *re.findall(r"gpu:[^,]*", self.options.get("gres", "")),
        ):
            if text and (count := text.rpartition(":")[2]).isdigit():
                return int(count)
        return None

    def warns_batch_script_with(self, signal: str) -> bool:
        """Return whether `--signal=B:...` sends this signal to the batch script, and not to the tasks."""
        return "B" in self.options.get("signal", "").rpartition(":")[0] and warning_of(self.options) == signal

    def variables(self, node: int = 0) -> dict[str, str]:
        """Return the variables of the batch script, which its tasks inherit."""
        nodes, options = len(self.hosts), self.options
        per_node, gpus = -(-(self.tasks or nodes) // nodes), self.gpus_per_node
        cpus = per_node * (number(options, "cpus-per-task") or 1)
        values = {
            **dict.fromkeys(("JOB_ID", "JOBID"), JOB_ID),
            **dict.fromkeys(("JOB_NODELIST", "NODELIST"), ",".join(map(host_name, self.hosts))),
            **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), nodes),
            **dict.fromkeys(("NTASKS", "NPROCS"), self.tasks),
            **dict.fromkeys(("PROCID", "LOCALID", "GTIDS"), 0),
            **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), gpus),
            "JOB_NAME": options.get("job-name", "job"),
            "JOB_PARTITION": options.get("partition", options.get("p", "simulated")),
            "CLUSTER_NAME": "faultlab",
            "NODEID": node,
            "TASKS_PER_NODE": _tasks_per_node(self.tasks or nodes, nodes),
            "NTASKS_PER_NODE": per_node if "ntasks-per-node" in options else None,
            "CPUS_PER_TASK": number(options, "cpus-per-task"),
            "CPUS_ON_NODE": cpus,
            "JOB_CPUS_PER_NODE": _tasks_per_node(cpus * nodes, nodes),
            "RESTART_COUNT": self.restarts or None,
            "ARRAY_JOB_ID": JOB_ID if "array" in options else None,
            "ARRAY_TASK_ID": number(options, "array"),  # Only the first job of an array is run.
        }
        named = {f"SLURM_{name}": str(value) for name, value in values.items() if value is not None}
        return named | {"SLURMD_NODENAME": host_name(self.hosts[node])}

    def task_variables(self, step: int, nodes: Sequence[int], tasks: int, task: int) -> dict[str, str]:
        """Return the variables that one task of a job step adds to those of `srun`."""
        index = node_of(task, tasks, len(nodes))
        local = share(tasks, len(nodes), index)
        values = {
            **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), tasks),
            **dict.fromkeys(("STEP_ID", "STEPID"), step),
            **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(nodes)),
            **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), _tasks_per_node(tasks, len(nodes))),
            "STEP_NODELIST": ",".join(host_name(self.hosts[node]) for node in nodes),
            "PROCID": task,
            "LOCALID": task - local.start,
            "GTIDS": ",".join(map(str, local)),
            "NODEID": index,
            "LAUNCH_NODE_IPADDR": "127.0.0.1",
        }
        named = {f"SLURM_{name}": str(value) for name, value in values.items()}
        return named | {"SLURMD_NODENAME": host_name(self.hosts[nodes[index]])}


def _tasks_per_node(tasks: int, nodes: int) -> str:
    """Write counts as Slurm does: "2(x3),1" means three nodes with two, and one node with one."""
    counts = [len(share(tasks, nodes, node)) for node in range(nodes)]
    runs = ((count, counts.count(count)) for count in dict.fromkeys(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
