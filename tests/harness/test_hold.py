"""`do: hold`"""

import itertools
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import faultlab
from faultlab.observe import tap
from faultlab.rank.control_thread import ControlThread
from tests.support import fault, launch_of, results, three_steps


def endings(run):
    return [firing.ended_by for firing in launch_of(run).firings]


def hold(**keys):
    return fault("hold", duration=20, **keys)


def looks_for_the_mark(*, barrier):
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 1:
        faultlab.point("marking")
        Path("mark").touch()
    else:
        time.sleep(0.1)
    if barrier:
        dist.barrier()
    found = Path("mark").exists()
    dist.barrier()
    return found


@pytest.mark.parametrize("clock", ["real", "virtual"])
@pytest.mark.parametrize("barrier", [False, True])
def test_it_outlasts_a_peers_sleep(lab, barrier, clock):
    run = lab.run(lambda: looks_for_the_mark(barrier=barrier), faults=[hold(at="point:marking")], clock=clock)
    assert results(run) == [barrier, True]
    assert endings(run) == ["blocked"]


def test_a_peer_that_is_leaving_a_collective_is_not_blocked(lab):
    def program():
        seen = []
        for step in range(10):
            dist.all_reduce(torch.ones(100_000))
            seen.append(Path(f"{step}").exists())
            if dist.get_rank() == 0:
                Path(f"{step}").touch()
        return seen

    assert results(lab.run(program, faults=[hold(when="after", times="always")]))[1] == [True] * 10


def test_a_peer_that_is_leaving_a_stores_constructor_is_not_blocked(lab):
    def program():
        seen, rank = [], dist.get_rank()
        for step in range(6):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = torch.tensor(listener.getsockname()[1])
                dist.broadcast(port, 0)
                given = {"master_listen_fd": listener.detach()} if rank == 0 else {}
                store = dist.TCPStore("127.0.0.1", int(port), 2, rank == 0, **given)
            Path(f"{step}").touch() if rank == 0 else faultlab.point("looking")
            seen.append(Path(f"{step}").exists())
            dist.barrier()
            del store
        return seen

    assert results(lab.run(program, faults=[hold(at="point:looking", times="always")]))[1] == [True] * 6


def test_two_holds_do_not_wait_for_each_other(lab):
    assert endings(lab.run(three_steps, ranks=3, faults=[hold(rank="all")])) == ["blocked"] * 3


@pytest.mark.parametrize("at", ["init", "start", "exit"])
def test_at_the_ends_of_a_program(lab, at):
    assert endings(lab.run(three_steps, faults=[hold(at=at)])) == ["blocked"]


def test_a_peer_that_is_asked_before_it_is_observed_still_answers(lab):
    """A rank takes orders while it is still installing its taps."""

    def program():
        if dist.get_rank() == 0:
            was_asked, carry_out = threading.Event(), ControlThread._carry_out
            ControlThread._carry_out = lambda *args: (carry_out(*args), was_asked.set())[0]
            observer, tap.observer = tap.observer, None
            Path("unobserved").touch()
            was_asked.wait()
            tap.observer = observer
        else:
            while not Path("unobserved").exists():
                time.sleep(0.001)
            faultlab.point("marking")
        dist.barrier()

    assert endings(lab.run(program, faults=[hold(at="point:marking")])) == ["blocked"]


def test_a_blocked_rank_may_poll_as_a_store_does(lab):
    """The polling begins late, when the harness has already backed off to asking the ranks less often."""

    def polls():
        for pause_s in itertools.chain([0.0001] * 1000, itertools.repeat(0.01)):
            time.sleep(pause_s)

    def program():
        if dist.get_rank() == 0:
            threading.Thread(target=polls, daemon=True).start()
        dist.barrier()
        dist.all_reduce(torch.ones(1))

    assert endings(lab.run(program, faults=[hold()])) == ["blocked"]


def waits_for_the_mark():
    """Rank 0 is never blocked, and goes on only once the hold is over."""
    if dist.get_rank() == 1:
        faultlab.point("marking")
        Path("mark").touch()
    while not Path("mark").exists():
        time.sleep(0.01)


def test_it_lasts_at_most_its_duration(lab):
    run = lab.run(waits_for_the_mark, faults=[fault("hold", at="point:marking", duration=0.05)])
    assert endings(run) == ["duration"]


def test_it_trips_no_timeout_while_a_third_rank_is_busy(lab):
    def program():
        dist.barrier()
        if dist.get_rank() == 2:
            dist.irecv(torch.ones(1), 1).wait(timedelta(seconds=2))
            return
        waits_for_the_mark()
        if dist.get_rank() == 1:
            dist.send(torch.ones(1), 2)

    run = lab.run(program, ranks=3, faults=[hold(at="point:marking")], comm_timeout=60, clock="virtual")
    (firing,) = launch_of(run).firings
    assert firing.ended_by == "timeout"


def test_it_waits_for_a_worker_thread_but_not_for_a_heartbeat(lab):
    def program():
        if dist.get_rank() == 0:
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
            threading.Timer(0.1, Path("mark").touch).start()
        faultlab.point("looking")
        found = Path("mark").exists()
        dist.barrier()
        return found

    run = lab.run(program, faults=[hold(at="point:looking")])
    assert (results(run)[1], endings(run)) == (True, ["blocked"])


def test_with_nothing_to_race_with_it_proves_nothing(lab):
    run = lab.run(three_steps, ranks=1, faults=[hold(rank=0)], check=False)
    assert run.verdict == "invalid"
    assert "nothing could race with" in run.reasons[0]
