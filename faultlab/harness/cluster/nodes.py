"""Places the processes of a launch on its simulated nodes."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from faultlab.adapters import slurm
from faultlab.harness.spec import Host, LaunchSpec
from faultlab.protocol.nodes import NODE_GPUS_VARIABLE, Node, host_name, share
from faultlab.protocol.plan import Settings
from faultlab.sandbox.paths import TEMPORARY_NAME
from faultlab.system.sockets import LOOPBACK

_STAND_IN = os.path.join(os.path.dirname(__file__), "stand_in.py")


class Nodes:
    """The nodes of one launch. Without simulated ones, a process has no node, and nothing here changes it."""

    def __init__(self, spec: LaunchSpec, folder: str) -> None:
        self._spec, self._cluster = spec, spec.cluster
        self._programs = os.path.join(folder, "bin")
        self.usual: Mapping[str, str] = {}  # the variables with which the warm parent has started
        self._used: dict[int, Host] = {}
        if self._cluster.is_on_nodes:
            os.mkdir(self._programs)
            for name in ("hostname", *(slurm.COMMANDS if self._cluster.scheduler == "slurm" else ())):
                call = shlex.join([sys.executable, "-I", "-S", _STAND_IN, folder, name])
                Path(self._programs, name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {call} "$@"\n'))
                os.chmod(os.path.join(self._programs, name), 0o700)

    def place(self, node: int) -> dict[str, int]:
        """Return the fields that put a new `Child` on a node."""
        return {"node": node, "host": self.host(node).number} if self._cluster.is_on_nodes else {}

    def host(self, node: int) -> Host:
        if node not in self._used:
            self._used[node] = self._cluster.host_at(node)
        return self._used[node]

    def moved(self, text: str, node: int | None) -> str:
        """Return a text in which the paths into the run's folder lead to a node's own disk, if it has one."""
        return text if node is None else self.host(node).moved(text)

    def fill(self, text: str, rank: int | None, node: int | None) -> str:
        return self.moved(self._spec.fill(text, rank, node or 0), node)

    def settings(self, node: int | None) -> Settings:
        settings = self._spec.settings
        if node is None:
            return settings
        host, names = self.host(node), settings.private or {settings.workdir: ""}
        private = names | {host.moved(folder): name for folder, name in names.items()}
        private[host.temporary] = TEMPORARY_NAME
        return replace(settings, workdir=host.moved(settings.workdir), private=private)

    def name_of(self, path: str) -> str:
        """Return the name that points and reports use for a path, on whichever host's disk it lies."""
        node = 0 if self._used else None
        return self.settings(node).name_of(self.moved(path, node))

    def variables(self, env: Mapping[str, str], node: int | None, *, spread_over: int = 1) -> dict[str, str]:
        """Return what a node adds to the variables `env`. The same command runs on `spread_over` nodes."""
        cluster = self._cluster
        if node is None and not (cluster.ranks or cluster.gpus):
            return {}
        port = self._spec.ports.get(f" nodes {self._spec.number}")
        own = Node(number=node or 0, spread_over=spread_over, port=port, ranks=cluster.ranks)
        added = {}
        if cluster.gpus:
            added[NODE_GPUS_VARIABLE] = str(max(1, len(share(cluster.gpus, spread_over, node or 0))))
        if node is None:
            return added | own.as_variable
        host, path = self.host(node), env.get("PATH", os.defpath)
        folders = {} if cluster.sets_temporary else {"TMPDIR": host.temporary}
        folders["PATH"] = (
            path if self._programs in path.split(os.pathsep) else self._programs + os.pathsep + path
        )
        own = replace(own, host=host.number, replaced={name: self.usual.get(name) for name in folders})
        added |= {name: moved for name, value in env.items() if (moved := host.moved(value)) != value}
        added |= {"HOSTNAME": host_name(host.number)}
        if cluster.scheduler == "kubernetes":
            closed = self._spec.ports.get(" kubernetes")  # No server of the cluster's is simulated.
            added |= {"KUBERNETES_SERVICE_HOST": LOOPBACK, "KUBERNETES_SERVICE_PORT": str(closed)}
            added |= {"JOB_COMPLETION_INDEX": str(node)}
        return added | folders | own.as_variable
