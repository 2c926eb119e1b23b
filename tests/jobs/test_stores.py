"""`store.*` points, `store_ops`, and the store's host as a target."""

import json
import subprocess
import sys

import pytest

from tests.jobs.helpers import PROGRAMS, calls, launch_of, program, touch


def use_store(rank):
    import torch.distributed as dist

    store = dist.PrefixStore("mine", dist.distributed_c10d._get_default_store())
    for key in ("other", f"a/{rank}"):
        store.set(key, "1")
    store.wait(["a/0", "a/1"])
    store.get("a/0")
    store.add("count", 1)
    dist.barrier()
    store.delete_key(f"a/{rank}")
    dist.barrier()


def test_each_store_call_is_a_point_that_a_key_narrows(lab):
    faults = [touch(f"store.{call}", key="*mine/a/?") for call in ("set", "wait", "get", "delete")]
    faults += [touch("store.add", key="*count"), touch("store", key="*mine/*", nth=6)]
    bounds = {"key": "*mine/*", "by": "ranks", "min": 12, "max": 12}
    run = lab.run(use_store, faults=faults, expect={"store_ops": bounds})
    assert launch_of(run).firings[0].call.detail["keys"][0].endswith("mine/a/0")


def test_too_many_calls_fail_and_a_key_that_never_comes_is_invalid(lab):
    run = lab.run(use_store, expect={"store_ops": {"key": "*mine/*", "max": 11}}, check=False)
    assert "12 store calls" in run.findings[0].message
    run = lab.run(use_store, faults=[touch("store.add", key="counter")], check=False)
    assert run.verdict == "invalid"
    assert "mine/count" in run.reasons[0]


def test_a_rank_is_killed_inside_gloo_s_rendezvous(lab):
    kill = {"do": "kill", "rank": 1, "at": "store.set", "key": "*cpu*"}
    run = lab.run(lambda: None, store="external", comm_timeout=1, faults=[kill])
    [firing] = launch_of(run).firings
    assert firing.call.parent.op == "init"
    assert run.ranks[0].error.origin == "communication"


@pytest.mark.parametrize(("store", "host"), [("tcp", "rank 0"), ("external", "store")])
def test_the_host_of_the_store_is_a_target(lab, store, host):
    def ask(rank):
        import torch.distributed as dist

        store = dist.distributed_c10d._get_default_store()
        dist.barrier()
        if rank == 1:
            store.set("first", "1")
        store.wait(["never"])

    run = lab.run(
        ask,
        store=store,
        faults=[{"do": "kill", "rank": 1, "at": "store.set", "key": "*first", "target": "store"}],
    )
    assert [target.name for target in launch_of(run).firings[0].targets] == [host]
    assert run.ranks[1].error.type == "DistNetworkError"


@pytest.mark.slow
def test_observing_does_not_change_when_a_store_is_released(lab, tmp_path):
    plain = subprocess.run(
        [sys.executable, PROGRAMS / "releasing.py"],
        cwd=tmp_path,
        capture_output=True,
        timeout=120,
        check=True,
    )
    expected = json.loads(plain.stdout.splitlines()[-1])  # In torch 2.9, gloo prints a line first.
    assert expected["nothing"] == [False, False]
    assert expected["store"] == expected["group"] == [True, False]
    run = lab.run(program("releasing.py"), ranks=1)
    assert json.loads((run.dir / "rank-0.stdout").read_text().splitlines()[-1]) == expected
    assert any(call.parent for call in calls(launch_of(run).ranks[0], "store.set"))  # gloo's own were seen
