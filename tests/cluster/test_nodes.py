"""What a process sees on a simulated node, and what the question `nodes` finds."""

import os
import platform
import socket
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

import faultlab
from faultlab.harness.cluster.nfs import Client
from faultlab.scenario import ScenarioError, load
from tests.cluster.conftest import TORCHRUN, blamed, found
from tests.support import checks_of, fault, results


def place():
    mark = Path(tempfile.gettempdir(), "mark")
    seen = mark.exists()
    dist.barrier()
    mark.touch()
    names = {socket.gethostname(), platform.node(), socket.getfqdn()}
    return [*names, socket.gethostbyname(socket.gethostname()), os.environ["LOCAL_RANK"], seen]


def test_each_node_has_its_own_name_local_ranks_and_temporary_folder(lab):
    run = lab.run(place, ranks=3, nodes=2, then=[{"hosts": [1, 2]}])
    assert results(run) == [
        ["node1.localhost", "127.0.0.1", "0", True],
        ["node1.localhost", "127.0.0.1", "1", True],
        ["node2.localhost", "127.0.0.1", "0", False],
    ]


def look_after_a_barrier():
    os.path.exists("file")
    dist.barrier()
    if dist.get_rank() == 0:
        Path("file").touch()
    dist.barrier()
    return [os.path.exists("file"), "file" in os.listdir("."), os.path.exists("file")]


@pytest.mark.parametrize(
    ("storage", "seen"), [("shared", [True] * 3), ("nfs", [False, True, True]), ("local", [False] * 3)]
)
def test_what_another_node_finds(lab, storage, seen):
    assert results(lab.run(look_after_a_barrier, nodes=2, storage=storage)) == [[True] * 3, seen]


def test_an_nfs_client_trusts_a_look_up_for_a_time_unless_it_made_the_change():
    changed_by = {}
    one, other = Client(0, changed_by), Client(1, changed_by)
    for client in (one, other):
        assert client.look_up("/out/a", "/out", 0) == {}
    one.change("/out")
    assert one.look_up("/out/a", None, 1) == {}
    assert other.look_up("/out/a", None, 29) == {"hidden": "/out", "age": 29}
    assert other.look_up("/out/a", None, 30) == {}
    one.change("/out/a")
    assert [other.look_up("/out/a", "/out/a", t) for t in (32, 33)] == [{"lingers": True}, {}]


def test_a_lost_node_takes_all_its_ranks(lab):
    run = lab.run(place, ranks=4, nodes=2, faults=[fault("kill", 2, "barrier", target="node")])
    assert [rank.signal for rank in run.ranks] == [None, None, "SIGKILL", "SIGKILL"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nodes: 3", r":2:8: nodes: 3 nodes need 3 ranks, and there are 2; raise `ranks`"),
        ("nodes: 2\nhosts: [1, 1]", ":3:8: hosts: names a host twice"),
        ("expect: {resumes: {ranks: 1, hosts: [0, 1]}}", ":2:37: .*2 hosts need 2 ranks"),
        ("nodes: 2\nstorage: nsf", "did you mean 'nfs'"),
        ("faults: [{do: preempt, rank: 0, signal: KILL}]", "SIGKILL is no warning"),
    ],
)
def test_bad_input(home, text, message):
    (home / "case.yaml").write_text(f"run: job.py\n{text}\n")
    with pytest.raises(ScenarioError, match=message):
        load(home / "case.yaml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "checks"),
    [
        ("each-node-writes", {"writers"}),
        ("each-node-renames", set()),
        ("takes-turns", set()),
        ("local-samples", {"samples"}),
    ],
)
def test_the_checks_on_nodes(lab, home, words, checks):
    run = lab.run(f"{home}/job.py {words}", nodes=2, expect={"distinct_samples": True}, check=False)
    assert (checks_of(run), run.verdict) == (checks, "fail" if checks else "pass")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "storage", "expected"),
    [
        ("", None, []),
        ("each-looks", None, ["warning path-on-another-node", "warning stale-look-up"]),
        ("each-looks", "shared", []),
        ("each-looks", "nfs", ["failure stale-look-up"]),
        ("each-looks", "local", ["failure path-on-another-node"]),
        ("lists-own-folder", "local", ["failure path-on-another-node"]),
        ("lists-first", "nfs", []),
        ("retries", "nfs", []),
        ("each-node-writes", None, ["failure two-nodes-write-one-file"]),
        ("each-node-writes", "local", []),
        ("local-samples", "shared", ["failure ranks-share-samples"]),
    ],
)
def test_the_question(audited, home, words, storage, expected):
    before = sorted(home.rglob("*"))
    audit = audited("nodes", run=f"job.py {words}", storage=storage)
    assert found(audit) == expected
    assert sorted(home.rglob("*")) == before
    if words == "each-looks" and expected:
        assert "os.path.exists(STATE)" in blamed(audit, home)
    for bug in audit.bugs:
        assert faultlab.run(*load(bug.reproducer), check=False, out=home.parent / "replays").verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(("words", "is_silent"), [("own-files", True), ("own-files checks-own-file", False)])
def test_a_node_that_comes_back_empty_may_fail_the_job_but_not_silently(audited, words, is_silent):
    audit = audited("nodes", run=f"job.py {words}", storage="local")
    assert found(audit) == ["failure path-on-another-node"] * is_silent


@pytest.mark.slow
def test_a_job_that_needs_all_its_gpus_on_a_node_gets_them_on_each(audited):
    audit = audited("nodes", run="job.py two-per-node each-node-writes", gpus="simulated", storage="shared")
    assert found(audit) == ["failure two-nodes-write-one-file"]
    (reproducer,) = load(audit.bugs[0].reproducer)
    assert (reproducer.nodes, reproducer.ranks) == (2, 4)


@pytest.mark.slow
def test_a_job_that_sets_its_own_world_size_does_not_fail_for_getting_more_ranks(audited):
    audit = audited("nodes", run="job.py two-per-node fixed-world", gpus="simulated")
    assert (audit.bugs, audit.answers()[0].status) == ([], "not tested")
    assert "sets its own world size" in audit.answers()[0].detail


@pytest.mark.slow
def test_a_command_for_one_node_is_spread(audited, home):
    audit = audited("nodes", command=f"{TORCHRUN} job.py each-node-writes")
    assert found(audit) == ["failure two-nodes-write-one-file"]
    assert blamed(audit, home) == "torch.save(state, path)"


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "is_open"), [(None, False), ("nfs", True)])
def test_a_program_that_cannot_be_spread_is_not_tested(audited, storage, is_open):
    audit = audited("nodes", command="python job.py spawn", env={"MASTER_PORT": "${port}"}, storage=storage)
    (answer,) = audit.answers()
    assert (answer.status, answer.is_open) == ("not tested", is_open)
    assert "starts its ranks itself" in answer.detail


@pytest.mark.slow
@pytest.mark.parametrize(("words", "expected"), [("", []), ("crash-file", ["failure broken-handler"])])
def test_an_error_of_a_handler_that_hides_the_first_is_a_bug(audited, words, expected):
    audit = audited("crash", run=f"job.py {words}")
    assert found(audit) == expected
    assert all("hides the RuntimeError" in bug.symptom.message for bug in audit.bugs)
