"""The one address that faultlab listens on and connects to."""

import socket

LOOPBACK = "127.0.0.1"


def accepts(port: int) -> bool:
    """Return whether a server listens on a loopback port. A socket that connects to itself does not count."""
    with socket.socket() as client:
        client.settimeout(1)
        return client.connect_ex((LOOPBACK, port)) == 0 and client.getsockname()[1] != port
