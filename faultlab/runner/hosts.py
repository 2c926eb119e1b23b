"""The simulated hosts of one run, with the folders that each keeps from one launch to the next."""

from __future__ import annotations

import os
import re
from pathlib import Path

from faultlab.harness.spec import Host, Submission
from faultlab.protocol.nodes import DISKS_FOLDER
from faultlab.sandbox import links
from faultlab.sandbox.harness.copies import duplicate
from faultlab.sandbox.harness.runs import RunSandbox
from faultlab.scenario import Scenario


class Hosts:
    """Makes a host's folders when a launch first uses it. `root` is the run's working folder or its copy."""

    def __init__(self, root: Path, temporary: str, sandbox: RunSandbox | None) -> None:
        self.submissions: dict[object, Submission] = {}
        self._root, self._temporary, self._sandbox = os.path.realpath(root), temporary, sandbox
        self._made: dict[int, Host] = {}
        self._first_new: dict[int, int] = {}  # by launch, the first number that no earlier host had

    def at(self, scenario: Scenario, launch: int, node: int) -> Host:
        """Return the host that is a node in a launch. Under Kubernetes, each launch has new ones."""
        first_new = self._first_new.setdefault(launch, 1 + max(self._made, default=-1))
        if node < len(scenario.hosts):
            number = scenario.hosts[node]
        elif scenario.hosts:
            number = max(first_new, 1 + max(scenario.hosts)) + node - len(scenario.hosts)
        else:
            number = first_new + node if scenario.scheduled_by == "kubernetes" else node
        if number not in self._made:
            self._made[number] = self._make(number, has_disk=scenario.storage == "local")
        return self._made[number]

    def _make(self, number: int, *, has_disk: bool) -> Host:
        temporary = os.path.join(self._temporary, str(number))
        os.makedirs(temporary, exist_ok=True)
        if not has_disk:
            return Host(number, temporary, lambda text: text)
        disk = os.path.join(self._root, DISKS_FOLDER, str(number))
        if self._sandbox:
            self._sandbox.copy.duplicate(disk)
        else:
            duplicate(self._root, disk)
        roots = "|".join(map(re.escape, [self._root, *([self._sandbox.alias] if self._sandbox else [])]))
        # A path may lead to another host's disk already, as when a batch script passes its own on to a task.
        anywhere = re.compile(rf"(?:{roots})(?:/{re.escape(DISKS_FOLDER)}/\d+)?(?![\w.-])")
        return Host(number, temporary, lambda text: anywhere.sub(lambda _: disk, text))

    def close(self) -> None:
        for host in self._made.values():
            links.remove(host.temporary)
