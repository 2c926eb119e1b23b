"""Holds the state that all parts of the harness share during one launch."""

from __future__ import annotations

import re
import time
from collections import defaultdict

from faultlab.harness.cluster.nodes import Nodes
from faultlab.harness.cluster.scheduler import Scheduler
from faultlab.harness.journal import Journal
from faultlab.harness.link_faults import Network
from faultlab.harness.observed import Observed
from faultlab.harness.processes.process_table import Child, Naming
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.harness.processes.spawner_client import SpawnerClient
from faultlab.harness.spec import LaunchSpec
from faultlab.protocol.plan import LAUNCHER_VARIABLE, OWNER_VARIABLE, Settings
from faultlab.system import linux


class LaunchContext(Observed):
    def __init__(self, spec: LaunchSpec, tree: ProcessTree, journal: Journal) -> None:
        self.spec, self.tree = spec, tree
        self.began_at = time.time()  # File dates are compared with this.
        naming = Naming(spec.folder, spec.number, len(spec.commands))
        super().__init__(tree.new_path("launch"), naming, spec.settings, journal, tree.loop)
        self.nodes, self.scheduler = Nodes(spec, self.folder), Scheduler(self)
        self.spawners: list[SpawnerClient] = [tree.keeper]  # If any of these dies, the launch fails.
        self.freezes: defaultdict[int, set[object]] = defaultdict(set)  # The freezes in effect, by pid.
        self.preempted: set[int] = set()  # These pids will be killed when a grace period ends.
        is_relayed = spec.settings.relays_peers or spec.settings.relays_store
        self.network = Network(tree, journal, self.table, self.folder, spec.seed) if is_relayed else None
        if self.network and spec.guard:
            tree.keeper.ask("sandbox", action="admit", pid=self.network.relay_pid)

    def settings_of(self, child: Child) -> Settings:
        return self.nodes.settings(child.node)

    def strays(self) -> list[int]:
        """Return the running processes that are not in the table, such as a rank's DataLoader workers."""
        return [pid for pid in self.tree.others() if not self.table.with_pid(pid)]

    def owner_of(self, pid: int) -> Child | None:
        """Return the recorded process that `pid` is, or else the one that started it.

        That is its nearest recorded ancestor. If the line of descent is broken, the clues are the forks that
        ranks have reported, then the environment, then the process group.
        """
        if ancestor := self.table.with_pid(pid) or self.table.nearest_ancestor(pid):
            return ancestor
        newest_first = self.table.all[::-1]
        while pid > 1 and pid != self.tree.pid:
            environ, group = linux.read(f"/proc/{pid}/environ"), linux.stat(pid)[2:3]
            owner, launcher = (
                _number_in_environment(environ, name) for name in (OWNER_VARIABLE, LAUNCHER_VARIABLE)
            )
            clues = (
                (child for child in newest_first if pid in child.forks),
                (child for child in newest_first if child.id == owner),
                (child for child in newest_first if [str(child.pid).encode()] == group),
                (child for child in self.table.all if launcher is not None and child.launcher == launcher),
            )
            if found := next((child for clue in clues for child in clue), None):
                return found
            pid = linux.parent(pid)
        return None

    def close(self) -> None:
        self.loop.drop_timers()
        if self.network:
            self.network.close()
        super().close()


def _number_in_environment(environ: bytes, name: str) -> int | None:
    found = re.search(rb"(?:^|\0)" + name.encode() + rb"=(\d+)", environ)
    return int(found[1]) if found else None
