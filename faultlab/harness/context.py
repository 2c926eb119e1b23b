"""What all parts of the harness share during one launch."""

from __future__ import annotations

import os
import shutil
import time
from collections import defaultdict

from faultlab.harness.journal import Journal
from faultlab.harness.network.link_faults import Network
from faultlab.harness.processes.process_table import Roster
from faultlab.harness.processes.process_tree import Host
from faultlab.harness.processes.spawner_client import Nursery
from faultlab.harness.spec import LaunchSpec


class Stage:
    def __init__(self, spec: LaunchSpec, host: Host, journal: Journal) -> None:
        self.spec, self.host, self.journal, self.loop = spec, host, journal, host.loop
        self.began_at = time.time()  # on the clock that dates files
        self.folder = host.new_path("launch")  # for sockets, spools and plans
        os.mkdir(self.folder, 0o700)
        self.roster = Roster(spec, journal, self.loop, self.folder)
        self.nurseries: list[Nursery] = [host.keeper]  # the launch cannot go on without any of them
        self.store_files: set[str] = set()  # of the FileStores that the launch has made
        self.freezes: defaultdict[int, set[object]] = defaultdict(set)  # those in effect, by pid
        is_relayed = spec.settings.relays_peers or spec.settings.relays_store
        self.network = Network(host, journal, self.roster, self.folder, spec.seed) if is_relayed else None

    def strays(self) -> list[int]:
        """Running processes that are on no roster: children of ranks, of launchers and of services."""
        return [pid for pid in self.host.others() if not self.roster.with_pid(pid)]

    def close(self) -> None:
        self.loop.drop_timers()
        if self.network:
            self.network.close()
        self.roster.close()
        shutil.rmtree(self.folder, ignore_errors=True)
