"""Records where the code of a run came from, so that a report can find the user's files and quote them.

A history names files as the job saw them, which is often in a private copy that is gone once the run ends.
The user's own file stands for such a file only on the same machine, and only as long as it has not changed.
"""

from __future__ import annotations

import json
import os
import re
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path

from faultlab.protocol.nodes import DISKS_FOLDER
from faultlab.sandbox.paths import innermost

ORIGINS_FILE = "origins.json"

_DISK = re.compile(rf"^/{re.escape(DISKS_FOLDER)}/\d+(?=/)")  # Each simulated host may have a copy there.


@dataclass(frozen=True)
class Origins:
    """The default value knows of no copy, and vouches for no file."""

    folder: str = ""  # This is the user's folder in which the job was started.
    identity: str = ""  # This tells that folder from another one with the same path.
    read_ns: int = 0  # The job's files were read after this time.
    copies: dict[str, str] = field(default_factory=dict)  # This gives the user's folder for each copy.

    @classmethod
    def of(cls, folder: str, read_ns: int, copies: dict[str, str]) -> Origins:
        return cls(folder, _identity_of(folder), read_ns, copies)

    @classmethod
    def read(cls, run_folder: Path | None) -> Origins:
        """Return what a run has stored. Earlier releases stored nothing."""
        try:
            found = json.loads((run_folder / ORIGINS_FILE).read_bytes()) if run_folder else {}
            copies = {copy: str(original) for copy, original in found["copies"].items()}
            return cls(str(found["folder"]), str(found["identity"]), int(found["read_ns"]), copies)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return cls()

    def store(self, run_folder: Path) -> None:
        (run_folder / ORIGINS_FILE).write_text(json.dumps(asdict(self)) + "\n")

    def original(self, file: str) -> str:
        """Return the user's path for a file in a private copy. Any other path is returned as it is."""
        if not (copy := innermost(file, self.copies)):
            return file
        rest = _DISK.sub("", file.removeprefix(copy))
        return os.path.normpath(self.copies[copy].rstrip(os.sep) + rest)

    def is_unchanged(self, path: str) -> bool:
        """Return whether one of the user's files is certain to be what the job has read.

        A relative path is not, because the job may have changed its working folder.
        """
        if not (os.path.isabs(path) and self.identity and self.identity == _identity_of(self.folder)):
            return False
        try:
            return max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns) <= self.read_ns
        except (OSError, ValueError):
            return False


def _identity_of(folder: str) -> str:
    try:
        return f"{socket.gethostname()}:{os.stat(folder).st_ino}"
    except (OSError, ValueError):
        return ""
