"""What it takes to observe the processes of a launch, whoever has started them."""

from __future__ import annotations

import os
import shutil

from faultlab.harness.journal import Journal
from faultlab.harness.loop import Loop
from faultlab.harness.processes.process_table import Child, Naming, ProcessTable
from faultlab.protocol.plan import Settings


class Observed:
    """The processes of a launch, and the private folder that holds their sockets, spools and plans."""

    def __init__(self, folder: str, naming: Naming, settings: Settings, journal: Journal, loop: Loop) -> None:
        self.folder, self.journal, self.loop, self._settings = folder, journal, loop, settings
        os.mkdir(folder, 0o700)
        self.table = ProcessTable(naming, journal, loop, folder)
        self.store_files: set[str] = set()  # The paths of the launch's FileStores.

    def settings_of(self, child: Child) -> Settings:
        return self._settings

    def close(self) -> None:
        self.table.close()
        shutil.rmtree(self.folder, ignore_errors=True)
