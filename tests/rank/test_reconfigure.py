"""gloo groups whose members change, which torch has from 2.14 on."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.support import fault, launch_of, script

pytestmark = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14 or later")

PROGRAM = """
from faultlab import recovery
dist.init_process_group("gloo", enable_reconfigure=True, timeout=timedelta(seconds=300))
store = dist.group.WORLD.get_group_store()

def regroup(uuid, ranks, kind=list):
    store.set(f"{uuid}/{RANK}", dist._get_reconfigure_handle())
    dist._reconfigure(uuid, kind(store.get(f"{uuid}/{rank}").decode() for rank in ranks)).wait()

def reduce():
    try:
        dist.all_reduce(torch.ones(1))
    except RuntimeError as error:
        print("aborted" if "aborted by faultlab" in str(error) else "failed")
"""


def run(lab, tmp_path, body, **keys):
    program = script(tmp_path, PROGRAM + body.replace("\n    ", "\n") + "\ndist.destroy_process_group()")
    return lab.run(run=program, **{"clock": "virtual", "time_limit": "1h"} | keys)


@pytest.mark.parametrize(("kind", "order"), [("list", [2, 0, 1]), ("set", [0, 1, 2])])
def test_a_rank_is_followed_under_its_new_number(lab, tmp_path, kind, order):
    body = f"""
    regroup(1, [2, 0, 1], {kind})
    dist.broadcast(torch.ones(1), group_src=0)
    """
    late = fault("delay", rank=order[0], at="broadcast", duration=20)
    result = run(lab, tmp_path, body, ranks=3, faults=[late], expect={"unblocked_within": 10}, check=False)
    assert {(finding.check, finding.culprits) for finding in result.findings} == {("unblock", (order[0],))}
    members = launch_of(result).groups[-1].members
    assert [members[index].process.rank for index in range(3)] == order


def test_a_reconfigure_is_a_wait_and_the_absent_rank_is_blamed(lab, tmp_path):
    keys = {"ranks": 3, "faults": [fault("hang", rank=2, at="reconfigure")], "check": False}
    result = run(lab, tmp_path, "regroup(1, [2, 1, 0])", expect={"unblocked_within": 10}, **keys)
    (finding,) = result.findings
    assert (finding.check, finding.ranks, finding.culprits) == ("unblock", (0, 1), (2,))
    capped = run(lab, tmp_path, "regroup(1, [2, 1, 0])", comm_timeout=timedelta(seconds=5), **keys)
    assert (capped.verdict, capped.waits(0)[-1].seconds) == ("pass", pytest.approx(5, abs=2))


def test_an_abort_ends_with_the_next_reconfigure_and_works_again_after_it(lab, tmp_path):
    body = """
    regroup(1, [0, 1, 2])
    if RANK != 1:
        reduce()
    regroup(2, [1, 0])
    reduce()
    reduce()
    """
    faults = [
        *(fault("hang", rank=2), fault("hang", rank=1, nth=2)),
        *(fault("abort", rank=0, nth=nth, when="blocked", via="faultlab") for nth in (1, 3)),
    ]
    result = run(lab, tmp_path, body, ranks=3, faults=faults, expect={"abort_within": 3})
    ended = [wait.ended for wait in result.waits(0) if wait.op == "all_reduce"]
    assert ended == ["aborted", "completed", "aborted"]


def test_the_programs_own_abort_is_recorded_in_each_configuration(lab, tmp_path):
    body = """
    recovery.abort()
    for uuid in (1, 2):
        regroup(uuid, [0, 1])
        reduce()
        store.set(f"reduced {uuid}/{RANK}", "")
        store.wait([f"reduced {uuid}/{1 - RANK}"])
        recovery.abort()
    """
    result = run(lab, tmp_path, body)
    assert (result.ranks[0].output.split(), len(launch_of(result).aborts)) == ([], 6)


@pytest.mark.parametrize("first", ["", "regroup(1, [1, 0])"], ids=["unconnected", "connected"])
def test_a_forced_exit_is_clean(lab, tmp_path, first):
    body = f"{first}\nstore.set(str(RANK), '')\nstore.wait(['0', '1'])\nrecovery.forced_exit(0)"
    result = run(lab, tmp_path, body, store="external", expect={"cleanup": "always"})
    assert [rank.output for rank in result.ranks] == ["", ""]
