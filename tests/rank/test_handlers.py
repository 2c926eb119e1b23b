"""Python signal handlers, which can run at any moment of the recording of a wait."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import faultlab
from faultlab.observe import tap
from faultlab.rank.control_thread import snapshot
from tests.support import fault, launch_of, results


def handle_a_held_up_signal(rank):
    """Returns whether the harness would have taken the handler for a wait."""
    passive = []

    def handle(*_):
        faultlab.point("handling")
        passive.append(os.getpid() in snapshot(tap.observer)["passive"])

    arrivals = os.open("arrivals", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK)
    signal.set_wakeup_fd(arrivals)
    signal.signal(signal.SIGUSR1, handle)
    while rank == 1 and not Path("arrivals").read_bytes():
        time.sleep(0.01)
    dist.all_reduce(torch.ones(2))
    return passive


def test_a_handler_that_a_wait_has_held_up_is_no_part_of_it(lab):
    blow = fault("signal", rank=0, signal="SIGUSR1", when="blocked")
    run = lab.run(handle_a_held_up_signal, faults=[blow])
    calls = {call.op: call for call in launch_of(run).ranks[0].calls}
    [wait] = calls["all_reduce"].waits
    assert wait.is_paused(calls["point:handling"].t)
    assert wait.ended == "completed"
    assert results(run) == [[False], []]


def raise_at_every_moment(async_op):
    def reduce_for_ever():  # in Python 3.14, an exception at a loop's end can escape its frame's `with`
        while True:
            work = dist.all_reduce(torch.ones(2), async_op=async_op)
            if async_op:
                work.wait()

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for count in range(600):
        with contextlib.suppress(KeyboardInterrupt):
            # It repeats, as Python drops an exception that is raised in a weak reference's callback.
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + count * 1e-6, 5)
            reduce_for_ever()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return os.getpid() in snapshot(tap.observer)["passive"]


@pytest.mark.parametrize("async_op", [False, True])
def test_a_handler_that_raises_leaves_no_wait_open(lab, async_op):
    run = lab.run(lambda: raise_at_every_moment(async_op), ranks=1)
    assert {wait.ended for wait in launch_of(run).waits} == {"completed", "raised"}
    assert results(run) == [False]


def look_at_handlers():
    def handle(number, frame):
        seen.append(number)

    seen = []
    before = signal.signal(signal.SIGINT, handle)
    signal.raise_signal(signal.SIGINT)
    return [
        before is signal.default_int_handler,
        signal.getsignal(signal.SIGINT) is handle,
        signal.signal(signal.SIGINT, signal.SIG_IGN) is handle,
        signal.getsignal(signal.SIGINT) is signal.SIG_IGN,
        seen == [signal.SIGINT],
    ]


def test_a_program_sees_only_its_own_handlers(lab):
    assert results(lab.run(look_at_handlers, ranks=1)) == [[True] * 5]


def fork_in_a_handler():
    pids = []
    signal.signal(signal.SIGUSR1, lambda *_: pids.append(os.fork()) or os.read(reading, 0 if pids[0] else 1))
    reading, writing = os.pipe()
    signal.raise_signal(signal.SIGUSR1)
    if pids == [0]:
        os._exit(0)
    faultlab.record("kept", 1)
    os.write(writing, b"x")
    os.waitpid(pids[0], 0)


def test_a_child_that_returns_from_a_handler_writes_nothing(lab):
    run = lab.run(fork_in_a_handler, ranks=1)
    assert run.ranks[0].values["kept"] == 1
