"""Network faults on real ranks: what the ranks see, and what the history, blame and page say."""

import hashlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from faultlab.scenario import ScenarioError
from tests.support import ROOT, checks_of, fault, launch_of, results, three_steps


def states(run, source, target):
    links = launch_of(run).links
    return [link.state for link in links if (link.source.rank, link.target.rank) == (source, target)]


def big_steps():
    for _ in range(3):
        dist.all_reduce(torch.ones(100_000))


def relays(pid=None):
    return [p for p in psutil.Process(pid).children() if "relay.main" in " ".join(p.cmdline())]


def test_a_partition_that_heals_holds_up_one_operation(lab):
    run = lab.run(three_steps, ranks=3, faults=[fault("partition", nth=2, duration=0.5, peers=0)])
    assert results(run) == [[3, 3, 3]] * 3
    (firing,) = launch_of(run).firings
    first, second, _ = (wait for wait in run.waits(1) if wait.op == "all_reduce")
    assert first.end < firing.t < firing.t + 0.5 <= second.end
    assert firing.until >= firing.t + 0.5
    assert states(run, 0, 1) == states(run, 1, 0) == ["partitioned", "open"]
    assert states(run, 1, 2) == []
    assert not relays()


def test_a_partition_for_good_is_an_early_hang_and_shows_in_blame_and_on_the_page(lab):
    faults = [fault("partition", nth=2, direction="out", bytes=10)]
    run = lab.run(three_steps, ranks=3, comm_timeout=300, faults=faults, check=False)
    assert [(f.check, f.culprits) for f in run.findings] == [("hang", (1,))]
    assert "rank 1 was cut off 10 bytes after reaching all_reduce #2" in run.findings[0].message
    assert launch_of(run).stuck.early
    assert (states(run, 1, 0), states(run, 0, 1)) == (["partitioned"], [])
    names = [event.get("name") for event in json.loads((run.dir / "trace.json").read_text())["traceEvents"]]
    assert "partitioned → ranks 0, 2" in names
    assert "partitioned \\u2192 ranks 0, 2" in (run.dir / "report.html").read_text()


@pytest.mark.parametrize(
    "slow",
    [
        {"do": "latency", "by": 2, "direction": "out"},
        pytest.param({"do": "throttle", "rate": 50, "direction": "out"}, marks=pytest.mark.slow),
        pytest.param({"do": "partition", "duration": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda slow: slow["do"],
)
def test_no_hang_is_declared_while_data_is_on_its_way(lab, slow):
    def hand_over(rank):
        dist.send(torch.ones(1), 0) if rank else dist.recv(torch.empty(1), 1)

    run = lab.run(hand_over, comm_timeout=300, faults=[fault(at="send", **slow)])
    assert next(wait for wait in run.waits(0) if wait.op == "recv").end > launch_of(run).firings[0].t + 1.5


def test_a_death_goes_unnoticed_until_the_partition_heals(lab):
    run = lab.run(three_steps, faults=[fault("partition", nth=2, duration=0.5), fault("kill", nth=2)])
    (failed,) = (wait for wait in run.waits(0) if wait.ended == "raised")
    assert failed.end >= launch_of(run).firings[0].t + 0.5
    assert "by peer" in failed.error


def test_a_reset_fails_both_ends(lab):
    faults = [fault("reset", rank=0, when="blocked"), fault("delay", duration="2s")]
    run = lab.run(three_steps, faults=faults, clock="virtual")
    for rank in run.ranks:
        assert [w.ended for w in run.waits(rank.rank) if w.op == "all_reduce"] == ["raised"]
        assert "reset by peer" in rank.error.message
    assert states(run, 0, 1) == states(run, 1, 0) == ["reset"]


def test_with_bytes_a_fault_counts_from_when_the_link_fails(lab):
    cut = fault("partition", id="cut", bytes="1MB")  # a step moves 800 KB
    run = lab.run(big_steps, faults=[cut, {"do": "kill", "rank": "all", "follows": "cut"}])
    # Data flows once the call is issued, so rank 0 may be killed before it begins to wait.
    first, second = (c for c in launch_of(run).calls if c.op == "all_reduce" and c.process.rank == 0)
    assert [wait.ended for wait in first.waits] == ["completed"]
    assert "completed" not in [wait.ended for wait in second.waits]
    assert all(firing.t > second.t for firing in launch_of(run).firings)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"faults": [fault("partition", bytes="1MB")]}, "1000000 bytes through first, but only"),
        ({"faults": [fault("latency", rank=0, by=0.001)], "ranks": 1}, "no connection to another rank"),
        ({"faults": [fault("partition", rank=0, peers="store")]}, "hosts the store itself"),
        ({"faults": [fault("partition", peers="store")], "store": "file"}, "it is a FileStore"),
    ],
    ids=["too few bytes", "no peer", "its own store", "a file"],
)
def test_a_fault_that_could_not_act_proves_nothing(lab, keys, reason):
    run = lab.run(three_steps, check=False, **keys)
    assert (run.verdict, checks_of(run)) == ("invalid", set())
    assert reason in run.reasons[0]


def test_a_peer_that_does_not_exist_is_bad_input(lab):
    with pytest.raises(ScenarioError, match="rank 2 is out of range"):
        lab.run(three_steps, faults=[fault("partition", peers=2)])


def test_only_a_launch_with_a_network_fault_has_a_relay(lab):
    harness = os.getpid()

    def count_relays():
        dist.barrier()
        return len(relays(harness))

    assert results(lab.run(count_relays, faults=[fault("delay", at="barrier", duration=0.001)])) == [0, 0]
    assert results(lab.run(count_relays, faults=[fault("latency", at="barrier", by=0.001)])) == [1, 1]


def test_a_relay_that_dies_is_faultlab_s_error(lab):
    harness = os.getpid()

    def kill_relay(rank):
        dist.barrier()
        if rank == 0:
            relays(harness)[0].kill()
        dist.barrier()

    run = lab.run(kill_relay, faults=[fault("latency", at="start", by=0.001)], check=False)
    assert run.verdict == "error"
    assert "the network relay died" in run.reasons[0]


@pytest.mark.slow
def test_the_relay_does_not_outlive_a_killed_harness(tmp_path):
    program = ROOT / "scenarios" / "network" / "train.py"
    words = ["run", "--fault", "{do: latency, rank: 0, by: 1000}", "--", str(program)]
    with subprocess.Popen([sys.executable, "-m", "faultlab", *words], cwd=tmp_path) as harness:
        deadline = time.monotonic() + 60
        while not ((found := relays(harness.pid)) and found[0].net_connections()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        harness.kill()
    while found[0].is_running() and found[0].status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def uneven_sums(rank):
    """Sums of floats, whose bits depend on every byte and on the order of the additions."""
    generator, digests = torch.Generator().manual_seed(rank), []
    for size in (1, 1000, 300_000, 17):
        tensor = torch.randn(size, generator=generator)
        dist.all_reduce(tensor)
        digests.append(hashlib.sha256(tensor.numpy().tobytes()).hexdigest())
    return digests


def harmless(do, **options):
    trigger = {
        "rank": st.sampled_from([0, 1, 2, "all"]),
        "at": st.just("all_reduce"),
        "nth": st.integers(1, 3),
    }
    keys = trigger | {"do": st.just(do), "direction": st.sampled_from(["both", "in", "out"])} | options
    return st.fixed_dictionaries(keys)


MILLISECONDS = st.integers(0, 5).map(lambda n: n / 1000)
HARMLESS = st.one_of(
    harmless("latency", by=MILLISECONDS, jitter=MILLISECONDS),
    harmless("throttle", rate=st.integers(10**7, 10**8)),
    harmless("partition", duration=st.floats(0.001, 0.1)),
    harmless(
        "partition", duration=st.floats(0.001, 0.1), bytes=st.integers(1, 500_000), rank=st.integers(0, 2)
    ),
)


@pytest.mark.parametrize("examples", [4, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_sums_are_bit_identical_through_any_mix_of_slow_links_and_healed_partitions(lab, examples):
    direct = results(lab.run(uneven_sums, ranks=3))

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.lists(HARMLESS, min_size=2, max_size=5))
    def check(faults):
        assert results(lab.run(uneven_sums, ranks=3, faults=faults)) == direct

    check()
