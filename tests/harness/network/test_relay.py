"""What the relay does to bytes, closes and resets, on real sockets with no torch."""

import contextlib
import os
import random
import select
import socket
import time

import pytest

from faultlab.harness.relay import streams
from faultlab.harness.relay.router import Poller, Router
from faultlab.harness.relay.rules import End, Path, Rule
from faultlab.harness.relay.streams import abort
from faultlab.protocol.actions import ACTIONS

A, B, C = End(100, 0), End(101, 1), End(102, 2)
PAYLOAD = random.Random(0).randbytes(3_000_000)


class Bench:
    """A relay that moves only when it is told to."""

    def __init__(self, stack):
        self.notices, self.stack, self.poller = [], stack, Poller()
        self.router = Router(
            self.poller, lambda notice, **fields: self.notices.append(fields | {"notice": notice})
        )
        stack.callback(os.close, self.router._buffers.pipe_in)
        stack.callback(os.close, self.router._buffers.pipe_out)

    def pair(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            ends = socket.create_connection(server.getsockname()), server.accept()[0]
        for end in ends:
            self.stack.enter_context(end).setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return ends

    def connect(self, source=A, target=B):
        (near, connector), (listener, far) = self.pair(), self.pair()
        self.router.connect(Path(source, target), connector, listener, b"")
        return near, far

    def add(self, do, **keys):
        n = len(self.router.rules)
        usual = {"id": n, "fault": n, "pid": A.pid, "peers": None, "direction": "both", "budget": None}
        rule = Rule(
            state=ACTIONS[do].effect.links,
            **usual | {"by_s": 0, "jitter_s": 0, "rate": 0, "seed": "1"} | keys,
        )
        self.router.add(rule)
        return rule

    def turn(self):
        """Whether the relay has anything left that it could deliver."""
        self.poller.wait(0)
        wake_s = self.router.pump()
        self.poller.wait(min(wake_s - time.monotonic(), 0.002))
        return self.router.idle_s() == 0

    def settle(self):
        while self.turn():
            pass

    def carry(self, source, sink, data):
        received, unsent, deadline = bytearray(), memoryview(data), time.monotonic() + 30
        while len(received) < len(data):
            assert time.monotonic() < deadline
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[source.send(unsent) :]
            self.turn()
            with contextlib.suppress(BlockingIOError):
                received += sink.recv(1 << 22)
        return received

    def stuff(self, source):
        """Sends until nothing more is taken, and returns what was."""
        sent = bytearray()
        while select.select([], [source], [], 0.05)[1]:
            sent += PAYLOAD[: source.send(PAYLOAD)]
            assert len(sent) < 200_000_000
            for _ in range(16):
                self.poller.wait(0)
                self.router.pump()
        return sent

    def rest(self, sink):
        """All that still comes, and how it ends."""
        received, deadline = bytearray(), time.monotonic() + 30
        while time.monotonic() < deadline:
            self.turn()
            try:
                if not (data := sink.recv(1 << 22)):
                    return received, "close"
                received += data
            except ConnectionResetError:
                return received, "reset"
            except BlockingIOError:
                pass
        return received, "nothing"

    def is_silent(self, sink):
        self.settle()
        return not select.select([sink], [], [], 0.02)[0]

    def states(self, source=A):
        return [(n["state"], n["fault"]) for n in self.notices if n.get("source") == source.pid]


@pytest.fixture
def bench():
    with contextlib.ExitStack() as stack:
        yield Bench(stack)


ENDINGS = {"close": socket.socket.close, "reset": abort}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("slowed", [False, True])
def test_bytes_and_then_their_end_pass_as_they_are(bench, ending, slowed):
    a, b = bench.connect()
    if slowed:
        bench.add("latency", by_s=0.002, jitter_s=0.002)
    assert bench.carry(a, b, PAYLOAD) == PAYLOAD
    assert bench.carry(b, a, PAYLOAD) == PAYLOAD
    a.send(b"last words")
    ENDINGS[ending](a)
    assert bench.rest(b) == (b"last words", ending)


def test_a_half_closed_connection_still_carries_the_answer(bench):
    a, b = bench.connect()
    a.shutdown(socket.SHUT_WR)
    assert bench.rest(b) == (b"", "close")
    assert bench.carry(b, a, b"answer") == b"answer"


def test_a_partition_pushes_back_and_loses_nothing(bench):
    a, b = bench.connect()
    rule = bench.add("partition")
    sent = bench.stuff(a)
    a.close()
    assert bench.is_silent(b)
    assert bench.router._buffers.held_bytes == 0
    bench.router.remove(rule)
    assert bench.rest(b) == (sent, "close")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("direction", ["both", "out"])
def test_a_partition_hides_a_death_even_from_a_sender(bench, ending, direction):
    a, b = bench.connect()
    rule = bench.add("partition", direction=direction)
    a.send(b"last words")
    ENDINGS[ending](a)
    for _ in range(3):
        b.send(b"hello?")
        assert bench.is_silent(b)
    bench.router.remove(rule)
    received, end = bench.rest(b)
    assert received == b"last words"
    assert end in (ending, "reset")  # writing to a closed socket provokes a reset


@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_one_way_partition_leaves_the_other_way_and_other_peers_alone(bench, direction):
    (a, b), (a_to_c, c) = bench.connect(), bench.connect(A, C)
    bench.add("partition", direction=direction, peers=[1])
    muted, heard = (a, b) if direction == "out" else (b, a)
    muted.send(b"lost")
    assert bench.carry(heard, muted, b"kept") == b"kept"
    assert bench.carry(a_to_c, c, b"kept") == bench.carry(c, a_to_c, b"kept") == b"kept"
    assert bench.is_silent(heard)


def test_exactly_so_many_bytes_get_through_first(bench):
    a, b = bench.connect()
    rule = bench.add("reset", budget=1001)
    a.send(PAYLOAD[:5000])
    bench.settle()
    assert bench.notices[-1] == {"notice": "spent", "rule": rule.id}
    bench.router.begin(rule)
    assert bench.rest(b) == (PAYLOAD[:1001], "reset")
    assert bench.rest(a) == (b"", "reset")


def test_a_reset_that_comes_early_hits_the_first_connection_to_each_peer(bench):
    bench.add("reset")
    for peer in (B, C):
        assert bench.rest(bench.connect(A, peer)[1]) == (b"", "reset")
    assert bench.carry(*bench.connect(), b"again") == b"again"
    assert bench.states() == [("reset", 0), ("reset", 0), ("open", 0)]


def test_latency_delays_bytes_and_takes_more_meanwhile(bench, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_BYTES_EACH", 20_000_000)
    a, b = bench.connect()
    bench.add("latency", by_s=1000)
    bench.stuff(a)
    assert 20_000_000 <= bench.router._buffers.held_bytes < 21_000_000
    assert not select.select([b], [], [], 0)[0]
    assert bench.router.idle_s() == 0


def test_a_receiver_that_reads_nothing_pushes_back(bench):
    a, b = bench.connect()
    sent = bench.stuff(a)
    assert bench.router._buffers.held_bytes < 2_000_000
    a.close()
    assert bench.rest(b) == (sent, "close")


def test_connections_between_two_ranks_share_a_throttle(bench):
    connections = [bench.connect() for _ in range(2)]
    bench.add("throttle", rate=100_000)
    began = time.monotonic()
    for a, _ in connections:
        a.send(PAYLOAD[:10_000])
        a.close()
    assert [bench.rest(b) for _, b in connections] == [(PAYLOAD[:10_000], "close")] * 2
    assert time.monotonic() - began > 0.19


def test_a_fault_that_fires_at_both_ends_counts_once(bench):
    bench.add("latency", by_s=1)
    bench.add("latency", by_s=1, fault=0, pid=B.pid)
    assert bench.router.effect_on(Path(A, B)).delay_s() == 1
    bench.add("latency", by_s=2)
    assert bench.router.effect_on(Path(A, B)).delay_s() == 3


def test_jitter_follows_the_seed(bench):
    rules = [bench.add("latency", by_s=1, jitter_s=0.5, seed=seed) for seed in "aab"]
    first, same, other = ([rule.delay_s(Path(A, B)) for _ in range(50)] for rule in rules)
    assert first == same != other
    assert 0.5 <= min(first) < 1 < max(first) <= 1.5


def test_a_slow_link_is_slow_again_when_a_partition_heals(bench):
    bench.connect()
    bench.add("latency", by_s=1)
    bench.router.remove(bench.add("partition"))
    assert bench.states() == [("slow", 0), ("open", 0), ("partitioned", 1), ("open", 1), ("slow", 0)]
