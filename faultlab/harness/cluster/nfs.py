"""Keeps the look-ups that each host's NFS client has cached.

A client remembers that a name was missing from a folder, and goes on saying so for as long as it trusts what
it knows of that folder. A barrier does not change that. The client checks the folder again when its time is
up, when a process opens or lists the folder, and when the client itself changes it. It likewise remembers for
a few seconds that a file was there. Only what another host has changed can be stale.
"""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import PurePath

from faultlab.harness.context import LaunchContext
from faultlab.harness.control.server import ControlServer
from faultlab.protocol.wire import Message

# These are the defaults of the mount options `acdirmin` and `acregmin`, which hold for what changes often.
FOLDER_TRUSTED_S, FILE_TRUSTED_S = 30.0, 3.0


class Client:
    """The cache of one host. `changed_by` gives the host that has last made or removed each path."""

    def __init__(self, host: int | None, changed_by: dict[str, int | None]) -> None:
        self._host, self._changed_by = host, changed_by
        # By folder and name: when it was looked up, and whether it was there.
        self._seen = defaultdict[str, dict[str, tuple[float, bool]]](dict)

    def look_up(self, path: str, missing: str | None, now_s: float) -> Message:
        """Answer a look-up. `missing` is the first part of the path that the server does not have."""
        for part in map(str, [*reversed(PurePath(path).parents), path]):
            folder, name = os.path.split(part)
            is_there = part != missing
            seen_s, was_there = self._seen.get(folder, {}).get(name, (-float("inf"), is_there))
            is_trusted = now_s - seen_s < (FILE_TRUSTED_S if was_there else FOLDER_TRUSTED_S)
            if is_trusted and was_there != is_there and self._changed_by.get(part, self._host) != self._host:
                return {"lingers": part == path} if was_there else {"hidden": part, "age": now_s - seen_s}
            if part in (path, missing) and not (is_trusted and was_there == is_there):
                self._seen[folder][name] = now_s, is_there
            if not is_there:
                break
        return {}

    def refresh(self, folder: str | None) -> None:
        """Forget what is known of a folder's entries, or of those of all folders."""
        if folder is None:
            self._seen.clear()
        else:
            self._seen.pop(folder, None)

    def change(self, path: str) -> None:
        self._changed_by[path] = self._host
        self.refresh(os.path.dirname(path))


def serve(context: LaunchContext, server: ControlServer) -> None:
    """Answer the requests of `rank/points/files/look_ups.py`. Each launch begins with empty caches."""
    clients, changed_by = dict[int | None, Client](), dict[str, int | None]()

    def client_of(request: Message) -> Client:
        host = context.table.all[request["p"]].host
        return clients.setdefault(host, Client(host, changed_by))

    def change(request: Message) -> None:
        for path in request["paths"]:
            client_of(request).change(path)

    server.handlers |= {
        "look_up": lambda r: client_of(r).look_up(r["path"], r["missing"], context.loop.clock.now()),
        "refresh": lambda r: client_of(r).refresh(r["folder"]),
        "change": change,
    }
