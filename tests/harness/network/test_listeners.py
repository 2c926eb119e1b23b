"""Where the relay listens, and where it forwards to."""

import contextlib
import os
import socket
import struct

import pytest

from faultlab.c10d.taps import connections
from faultlab.harness.relay import listeners
from faultlab.harness.relay.listeners import CannotRelay, ForeignServer, Listener, server_at
from faultlab.harness.relay.rules import End

ME, NO_PROCESS = os.getpid(), 0


def test_only_a_listener_of_the_run_s_is_forwarded_to():
    with socket.create_server(("127.0.0.1", 0)) as real:
        host, port = real.getsockname()
        with pytest.raises(ForeignServer):
            server_at(host, port, NO_PROCESS, NO_PROCESS)
        listener = Listener(host, port, End(ME, 0), server_at(host, port, NO_PROCESS, ME))
        with listener.sock, listener.dial() as onward, real.accept()[0]:
            assert onward.getpeername() == (host, port)
        real.close()
        assert server_at(host, port, NO_PROCESS, ME) is None
        # The descriptor's number is taken, so that the port's next owner is another listener in every way.
        with socket.socket(), socket.create_server((host, port)), listener.dial() as onward:
            assert onward.getsockname()[1] == 0


def test_it_listens_on_loopback_only():
    with pytest.raises(CannotRelay, match="not a loopback address"):
        Listener("0.0.0.0", 1, End(ME, 0))


def neighbours(stack):
    """Three listeners' ports that are next to each other in gloo's order."""
    while True:
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        beside = [socket.ntohs(socket.htons(port) + step) for step in (1, -1)]
        with contextlib.suppress(OSError):
            for other in beside:
                stack.enter_context(socket.create_server(("127.0.0.1", other)))
            return port, *beside


def test_of_two_members_exactly_one_dials_even_when_their_ports_are_neighbours():
    with contextlib.ExitStack() as stack:
        members = []
        for port in neighbours(stack)[:2]:
            listener = Listener("127.0.0.1", port, End(ME, 0))
            stack.enter_context(listener.sock)
            listeners._bind_in_order(listener, members)
            members.append(listener)
    dials = [socket.htons(own.port) > socket.htons(other.own_port) for own, other in (members, members[::-1])]
    assert sorted(dials) == [False, True]


def test_only_gloo_s_own_format_is_taken_for_an_address():
    address = (struct.pack("H", socket.AF_INET) + bytes([1, 2, 127, 0, 0, 1])).ljust(136, b"\0")
    value = struct.pack("N", 4) + b"host" + struct.pack("N", 136) + address + struct.pack("2n", 7, 8)
    assert connections._parse(value) == ("127.0.0.1", 258, 22, [7, 8])
    for other in (b"", b"\xff" * 200, value[:100], value[:-1], value[:20] + b"\x63" + value[21:]):
        assert connections._parse(other) is None
