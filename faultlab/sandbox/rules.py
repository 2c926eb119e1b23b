"""What the processes of one run may do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from faultlab.protocol.private_copy import innermost, nearest_folder

Method = Literal["landlock", "mounts"]
Confined = tuple[Method, list[str]]  # how a process is confined, and the folders that it may still write
ANY_HOST = "all"


@dataclass(frozen=True)
class Rules:
    """Every path here is absolute, and has no link in it."""

    own: list[str]  # the run's folder and faultlab's temporary folder
    protected: list[str]  # the user's folders that were copied; a rule for a folder above them does not apply
    # How the kernel enforces the rules. With None the sandbox is off, and only `protected` is guarded.
    method: Method | None = None
    writable: list[str] = field(
        default_factory=list
    )  # shared folders: /dev, caches and the user's exceptions
    # Those of `writable` in which programs also keep checkpoints, so that a large file there is protected.
    mixed: list[str] = field(default_factory=list)
    network: list[str] = field(default_factory=list)  # the user's exceptions: HOST, HOST:PORT or "all"
    temporary: str = ""  # the private TMPDIR
    clock: str | None = None  # the virtual clock's memory under /proc, which the keeper opens for the run

    def enforced_folders(self) -> list[str]:
        """Return the folders that Landlock or the mounts leave writable.

        They can name only folders that exist. For a file, or a folder that is yet to be made, they get the
        folder above it, and the keeper refuses the rest of that.
        """
        folders = set(map(nearest_folder, (*self.own, *self.writable, "/proc")))
        return [one for one in sorted(folders) if not innermost(one, folders - {one})]


def split_address(address: str) -> tuple[str, int | None]:
    """Split HOST, HOST:PORT, [IPV6] or [IPV6]:PORT into the host and the port."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdigit()):
        return address.strip("[]").lower(), None
    return host.strip("[]").lower(), int(port)
