"""The one address that faultlab listens on and connects to."""

import socket

LOOPBACK = "127.0.0.1"


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0 and probe.getsockname()[1] != port  # not to itself
