"""Holds the state that all parts of the harness share during one launch."""

from __future__ import annotations

import os
import shutil
import time
from collections import defaultdict

from faultlab.harness.journal import Journal
from faultlab.harness.link_faults import Network
from faultlab.harness.processes.process_table import ProcessTable
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.harness.processes.spawner_client import SpawnerClient
from faultlab.harness.spec import LaunchSpec


class LaunchContext:
    def __init__(self, spec: LaunchSpec, tree: ProcessTree, journal: Journal) -> None:
        self.spec, self.tree, self.journal, self.loop = spec, tree, journal, tree.loop
        self.began_at = time.time()  # File dates are compared with this.
        self.folder = tree.new_path("launch")  # It holds sockets, spools and plans.
        os.mkdir(self.folder, 0o700)
        self.table = ProcessTable(spec, journal, self.loop, self.folder)
        self.spawners: list[SpawnerClient] = [tree.keeper]  # If any of these dies, the launch fails.
        self.store_files: set[str] = set()  # The paths of the launch's FileStores.
        self.freezes: defaultdict[int, set[object]] = defaultdict(set)  # The freezes in effect, by pid.
        self.preempted: set[int] = set()  # These pids will be killed when a grace period ends.
        is_relayed = spec.settings.relays_peers or spec.settings.relays_store
        self.network = Network(tree, journal, self.table, self.folder, spec.seed) if is_relayed else None
        if self.network and spec.guard:
            tree.keeper.ask("sandbox", action="admit", pid=self.network.relay_pid)

    def strays(self) -> list[int]:
        """Return the running processes that are not in the table, such as a rank's DataLoader workers."""
        return [pid for pid in self.tree.others() if not self.table.with_pid(pid)]

    def close(self) -> None:
        self.loop.drop_timers()
        if self.network:
            self.network.close()
        self.table.close()
        shutil.rmtree(self.folder, ignore_errors=True)
