"""Signals a job as its scheduler would.

Slurm and Kubernetes signal only the processes that they have started themselves: the *top* processes. Whether
a rank hears of it is up to whatever lies in between. Once the top processes of a container or of a job step
have ended on a node, all that is left below them is killed at once.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from faultlab.adapters.slurm import KILL_WAIT_S, Allocation
from faultlab.harness.processes.process_table import Child
from faultlab.protocol import events
from faultlab.system import linux

if TYPE_CHECKING:
    from faultlab.harness.context import LaunchContext

Later = Callable[[float, Child, Callable[[], object]], object]  # This is `Injector.later`.


class Scheduler:
    """The scheduler of one launch. A scenario that names none gets what Slurm and Kubernetes share."""

    def __init__(self, context: LaunchContext) -> None:
        self._context, self._table = context, context.table
        self.is_slurm = context.spec.cluster.scheduler == "slurm"
        self.allocation: Allocation | None = None
        self.is_terminating = False
        self._ends_leftovers = bool(context.spec.cluster.scheduler)
        context.table.on_end.append(self._on_end)

    def processes(self) -> list[Child]:
        """Return the live processes of the job. A command that has only submitted it is not among them."""
        return [child for child in self._table.live("rank", "launcher") if child.topmost.top != "client"]

    def receivers(self, number: int) -> list[Child]:
        """Return the top processes to which the scheduler sends this signal."""
        kinds = ["task", "batch"]
        if self.is_slurm and number not in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT):
            to_script = self.allocation and self.allocation.warns_batch_script_with(linux.signal_name(number))
            kinds = ["batch" if to_script else "task"]
        return [child for child in self._table.live() if child.top in kinds and not child.is_srun]

    def warn(self, number: int) -> None:
        """Tell the job that it is about to be ended."""
        self._ends_leftovers = True
        self.is_terminating |= number == signal.SIGTERM
        self._context.preempted.update(self._context.tree.others())
        for each in (signal.SIGCONT, number) if self.is_slurm and number == signal.SIGTERM else (number,):
            self.send(each, self.receivers(each))

    def terminate(self, later: Later) -> None:
        """End the job as `scancel`, `scontrol requeue` and the loss of a node do."""
        if not self.is_terminating and (processes := self.processes()):
            self.warn(signal.SIGTERM)
            later(KILL_WAIT_S, processes[0], lambda: self.kill([p.topmost for p in self.processes()]))

    def send(self, number: int, children: list[Child]) -> None:
        for child in children:
            if linux.is_running(child.pid) and self._table.signal(child, number):
                self._context.journal.emit(events.Sent, p=child.id, signal=linux.signal_name(number))

    def kill(self, tops: list[Child]) -> None:
        """Kill these top processes, and all that they have started."""
        context = self._context
        owners = {pid: context.owner_of(pid) for pid in context.strays()}
        self.send(signal.SIGKILL, [child for child in self._table.live() if child.topmost in tops])
        for pid, owner in owners.items():
            if owner and owner.topmost in tops:
                context.tree.signal(pid, signal.SIGKILL)

    def _on_end(self, ended: Child) -> None:
        if not self._ends_leftovers or ended.top not in ("task", "batch") or ended.ended_as:
            return
        place = ended.top, ended.step, ended.node
        together = [child for child in self._table.all if (child.top, child.step, child.node) == place]
        if not any(child.live for child in together):
            self.kill(together)
