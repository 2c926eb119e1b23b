"""`do: preempt`, and the record of signal handlers."""

import faulthandler
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from faultlab.report.moments import instants
from tests.support import checks_of, fault, launch_of, script, three_steps


def saves_on_notice(batches=range(4)):
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
    for _ in batches:
        dist.all_reduce(stop := torch.tensor(len(notices)))
        if stop:
            break
    else:
        return
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(143)


@pytest.mark.parametrize("rank", [1, "all"])
def test_a_job_that_leaves_within_its_grace_passes(lab, rank):
    run = lab.run(
        saves_on_notice, faults=[fault("preempt", rank=rank, nth=2)], expect={"ranks": {"all": {"exit": 143}}}
    )
    (firing,) = launch_of(run).firings
    assert not firing.killed
    assert firing.until >= max(target.exit.t for target in firing.targets)
    assert firing.process.handler_of("SIGTERM", firing.t).kind == "python"


def test_all_ranks_are_hit_though_one_never_reaches_the_point(lab):
    def program():
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))
        threading.Event().wait()

    run = lab.run(program, faults=[fault("preempt", rank="all")])
    assert [rank.signal for rank in run.ranks] == ["SIGTERM", "SIGTERM"]


def never_leaves():
    signal.signal(signal.SIGTERM, lambda *_: None)
    three_steps()
    threading.Event().wait()


def test_a_rank_that_outlasts_the_grace_is_killed_and_told_apart(lab):
    run = lab.run(never_leaves, faults=[fault("preempt", rank="all", nth=2, grace=0.1)])
    launch = launch_of(run)
    assert [rank.signal for rank in run.ranks] == ["SIGKILL", "SIGKILL"]
    assert set(launch.firings[0].killed) == set(launch.ranks)
    assert "got SIGKILL, as the grace of 100 ms ran out" in [m.text for m in instants(run.scenario, launch)]


@pytest.mark.parametrize("asked", [{"exit": 143}, {"within": 0.1}])
def test_an_expectation_can_forbid_outlasting_the_grace(lab, asked):
    faults = [fault("preempt", rank="all", nth=2, grace=0.5)]
    run = lab.run(never_leaves, faults=faults, expect={"ranks": {"victims": asked}}, check=False)
    assert checks_of(run) == {"outcome"}


def test_a_sigkill_from_elsewhere_is_not_excused(lab):
    def program():
        signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        three_steps()

    assert "outcome" in checks_of(lab.run(program, faults=[fault("preempt")], check=False))


def test_a_child_that_ignores_sigterm_is_killed_and_is_no_leak(lab):
    def program():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not os.fork():
            os.closerange(3, 1024)
            signal.pause()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        three_steps()

    run = lab.run(
        program, faults=[fault("preempt", rank="all", grace=0.3)], ranks=1, expect={"leak_grace": 0.1}
    )
    assert run.ranks[0].signal == "SIGTERM"


@pytest.mark.parametrize("workers_ignore_it", [False, True])
def test_loader_workers_get_the_signal(lab, workers_ignore_it):
    def program():
        def ignore(_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

        def batches():
            init = ignore if workers_ignore_it else None
            for batch in DataLoader(
                range(9), num_workers=1, worker_init_fn=init, multiprocessing_context="fork"
            ):
                yield batch
                if dist.get_rank() == 1 and batch == 1 and not workers_ignore_it:
                    threading.Event().wait()  # until torch reports the worker's death

        saves_on_notice(batches())

    run = lab.run(program, faults=[fault("preempt", nth=2)], check=False)
    assert run.verdict == ("pass" if workers_ignore_it else "fail")
    assert workers_ignore_it or "DataLoader worker" in run.findings[0].message


def test_handlers_are_recorded_without_a_fault(lab):
    def program():
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.barrier()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        faulthandler.register(signal.SIGUSR1, file=2)

    process = launch_of(lab.run(program)).ranks[0]
    barrier = next(call for call in process.calls if call.op == "barrier")
    assert process.handler_of("SIGTERM", barrier.t).site.file == __file__
    assert process.ever_handles("SIGTERM")
    assert process.handler_of("SIGUSR1").kind == "native"
    assert not any(process.handler_of(name) for name in ("SIGTERM", "SIGHUP", "SIGUSR2", "SIGINT"))


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "target"), [("all", "launcher"), (0, "launcher"), ("all", "tree")])
def test_under_torchrun(lab, tmp_path, rank, target):
    body = """
        notices = []
        signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
        dist.init_process_group("gloo")
        stop = torch.zeros(1)
        while not stop:
            dist.all_reduce(stop.fill_(len(notices)))
        open(f"saved-{RANK}", "w").close()
        dist.barrier()
        dist.destroy_process_group()
    """
    run = lab.run(
        command=f"torchrun --nproc-per-node 2 --standalone {script(tmp_path, body)}",
        faults=[fault("preempt", rank=rank, nth=3, target=target)],
        expect={
            "ranks": {"all": {"files": "saved-${rank}"}},
            "command_exit": 0 if target == "tree" else "nonzero",
        },
    )
    (firing,) = launch_of(run).firings
    assert len(firing.targets) == (2 if target == "tree" else 3)
    assert not firing.killed


def test_a_handlers_error_is_the_programs_own_though_it_comes_out_of_a_wait(lab):
    def program():
        def broken(*_):
            raise RuntimeError("the handler is broken")

        signal.signal(signal.SIGTERM, broken)
        three_steps()

    faults = [fault("preempt", nth=2, when="blocked"), fault("delay", rank=0, nth=2, duration=2)]
    run = lab.run(program, faults=faults, clock="virtual", check=False)
    assert run.verdict == "fail"
    assert "the handler is broken" in run.findings[0].message
