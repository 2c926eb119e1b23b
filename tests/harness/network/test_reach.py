"""The relay gets between ranks however they connect, and between a rank and its store."""

import os
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support import ROOT, checks_of, fault, launch_of, results, script, three_steps

TRAIN = ROOT / "scenarios" / "network" / "train.py"


def ended(work):
    try:
        work()
    except RuntimeError:
        return "raised"
    return "completed"


def pairs(run):
    return {(link.source.rank, link.target.rank) for link in launch_of(run).links}


@pytest.mark.parametrize("lazy", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_subgroups_are_cut_by_global_rank(lab, lazy):
    def in_pairs(rank):
        groups = {peer: dist.new_group([peer, 2]) for peer in (0, 1)}
        mine = groups.values() if rank == 2 else [groups[rank]]
        for group in mine:
            dist.barrier(group)
        store = dist.distributed_c10d._get_default_store()
        store.set(f"through {rank}", "")
        # Rank 1 must have left its barrier, or the reset could hit that barrier.
        store.wait(["through 1"] if rank == 2 else [f"through {rank}"])
        return [ended(lambda group=group: dist.all_reduce(torch.ones(1), group=group)) for group in mine]

    faults = [fault("reset", rank=2, peers=1)]
    run = lab.run(in_pairs, ranks=3, faults=faults, env={"TORCH_GLOO_LAZY_INIT": lazy} if lazy == "1" else {})
    assert results(run) == [["completed"], ["raised"], ["completed", "raised"]]
    assert pairs(run) == {(1, 2), (2, 1)}


def test_a_fault_meets_connections_that_are_made_lazily_after_it(lab, tmp_path):
    body = """
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    """
    run = lab.run(script(tmp_path, body), faults=[fault("latency", at="start", by=0.1)])
    waits = [wait for wait in run.waits() if wait.op == "all_reduce"]
    assert min(link.t for link in launch_of(run).links) > min(wait.call.t for wait in waits)
    assert max(wait.seconds for wait in waits) >= 0.2


@pytest.mark.slow
def test_a_second_init_recovers_from_a_reset_and_is_relayed_too(lab, tmp_path):
    body = """
        store = dist.FileStore("store", 2)
        for attempt in "abc":
            dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=RANK, world_size=2)
            try:
                dist.barrier()
                # gloo can miss a reset that comes just as it begins an operation, and then waits this long.
                dist.group.WORLD.set_timeout(timedelta(seconds=8))
                dist.all_reduce(torch.ones(1))
            except RuntimeError:
                pass
            dist.destroy_process_group()
    """
    run = lab.run(script(tmp_path, body), faults=[fault("reset", times=2)])
    assert [wait.ended for wait in run.waits(1) if wait.op == "all_reduce"] == [
        "raised",
        "raised",
        "completed",
    ]
    assert [link.state for link in launch_of(run).links if link.source.rank == 0] == ["reset", "open"] * 2


@pytest.mark.parametrize("prefix", [None, "by hand"])
def test_groups_built_by_hand(lab, tmp_path, prefix):
    body = f"""
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, RANK == 0)
        store = dist.PrefixStore({prefix!r}, store) if {prefix!r} else store
        group = dist.ProcessGroupGloo(store, RANK, 2)
        group.allreduce([torch.ones(1)]).wait()
        del group  # a worker that frees the tensor during Python's shutdown aborts or hangs the rank
    """
    run = lab.run(script(tmp_path, body), faults=[fault("latency", at="start", by=0.01)])
    assert pairs(run) == {(0, 1), (1, 0)}


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("connections._ADDRESS_BYTES = 1", "its address in an unknown format"),
        ("stores._inner_slot = lambda store: None", "rendezvous could not be seen"),
        ("connections._OTHER_TRANSPORTS = ['GLOO']", "only gloo's connections can be relayed"),
    ],
    ids=["format", "rendezvous", "transport"],
)
def test_a_group_that_bypasses_the_relay_makes_the_run_invalid(lab, tmp_path, sabotage, reason):
    body = f"""
        from faultlab.c10d.taps import connections, stores
        dist.init_process_group("gloo")
        {sabotage}
        dist.all_reduce(torch.ones(1), group=dist.new_group())
        dist.destroy_process_group()
    """
    run = lab.run(script(tmp_path, body), faults=[fault("latency", by=0.001)], check=False)
    assert run.verdict == "invalid"
    assert reason in run.reasons[0]


def test_a_silent_store_holds_up_its_client_and_no_collective(lab):
    def use_both(rank):
        dist.all_reduce(torch.ones(1))
        dist.distributed_c10d._get_default_store().add("count", 1)

    faults = [fault("partition", peers="store", duration=0.5)]
    run = lab.run(use_both, store="external", faults=faults)
    launch = launch_of(run)
    assert next(wait for wait in run.waits(1) if wait.op == "store.add").end >= launch.firings[0].t + 0.5
    assert all(link.store for link in launch.links)
    assert {(link.source.name, link.target.name) for link in launch.links} == {
        ("rank 1", "store"),
        ("store", "rank 1"),
    }


def test_a_store_that_is_cut_off_cannot_be_connected_to(lab):
    faults = [fault("partition", at="start", peers="store")]
    run = lab.run(TRAIN, store="external", comm_timeout=0.3, faults=faults)
    assert "client socket has timed out" in run.ranks[1].error.message


def test_neither_the_program_nor_the_census_sees_the_relay_s_port(lab, tmp_path):
    body = """
        port = int(os.environ["MASTER_PORT"])
        store = dist.TCPStore("127.0.0.1", port, is_master=False)
        assert store.port == port
        store.set("key", "value")
        os._exit(0)
    """
    faults = [fault("latency", rank="all", at="start", peers="store", by=0.001)]
    run = lab.run(script(tmp_path, body), store="external", faults=faults, check=False)
    (address,) = {store.address for process in launch_of(run).processes for store in process.stores}
    assert checks_of(run) == {"cleanup"}
    for process in launch_of(run).ranks:
        assert process.leaving.alive.stores == (f"TCPStore on port {address}",)
        assert [call.detail["store"] for call in process.calls if call.op == "store.set"] == [address]


def test_a_forced_exit_releases_a_relayed_store(lab):
    faults = [fault("latency", at="start", peers=[0, "store"], by=0.001), fault("exit", nth=2, code=7)]
    run = lab.run(three_steps, faults=faults)
    assert run.ranks[1].exit == 7


def test_a_store_outside_the_run_is_not_relayed(lab):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    def visit():
        dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=10)).add("visits", 1)

    run = lab.run(visit, faults=[fault("latency", at="start", peers="store", by=0.001)], check=False)
    assert run.verdict == "invalid"
    assert f"port {port} belongs to a process outside the run" in run.reasons[0]
    assert server.add("visits", 0) == 2


@pytest.mark.slow
def test_ranks_below_torchrun(lab):
    command = f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port ${{port}} {TRAIN}"
    faults = [fault("latency", at="start", peers="store", by=0.01), fault("partition", nth=2, duration=0.3)]
    run = lab.run(command=command, faults=faults, expect={"ranks": {"all": {"exit": 0}}})
    assert {(link.target.name, link.state) for link in launch_of(run).links if link.source.rank == 1} == {
        ("launcher 0", "slow"),
        ("rank 0", "partitioned"),
        ("rank 0", "open"),
    }


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="there are no capabilities to drop")
def test_it_needs_no_capability(tmp_path):
    words = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", sys.executable, "-m", "faultlab", "run"]
    scenario = TRAIN.with_name("short_partition.yaml")
    subprocess.run([*words, scenario, "--out", tmp_path], check=True, timeout=120)
