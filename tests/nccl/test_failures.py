"""Each way in which NCCL fails, with one expectation for the simulation and for a GPU."""

import pytest
import torch

from faultlab.c10d import backends
from faultlab.c10d.facts import release_of
from tests.nccl.running import run, summary
from tests.support import checks_of, fault, launch_of

HANG = fault("hang")
BLOCKING_WAIT = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
TIMEOUT_S, DUMP_S, MONITOR_S = 4, 2, 15
SHORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500", "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(MONITOR_S)}


def mode(number):
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": str(number)}


class Job:
    def __init__(self, lab, backend, *, is_real):
        self.lab, self.is_real, self.is_nccl2 = lab, is_real, backend is backends.NCCL2
        self.reacts_at_s = TIMEOUT_S + (1 if self.is_nccl2 else DUMP_S)

    def run(self, case, env=None, faults=(), **keys):
        keys |= {} if self.is_real else {"gpus": "simulated", "clock": "virtual"}
        env = SHORT | {"TORCH_DIST_USE_NCCL2": str(int(self.is_nccl2))} | (env or {})
        return run(self.lab, env, "failing.py", case, faults=faults, time_limit=90, **keys)


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(params=[backends.NCCL, backends.NCCL2], ids=lambda backend: backend.name)
def job(request, where, lab, monkeypatch):
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", str(int(request.param is backends.NCCL2)))
    if backends.nccl_for("nccl", release_of(torch.__version__)) is not request.param:
        pytest.skip(f"torch {torch.__version__} lacks {request.param.name}")
    monkeypatch.undo()
    return Job(lab, request.param, is_real=where == "gpu")


def about(seconds):
    return pytest.approx(seconds + 0.5, abs=1.5)


def ended_after_s(result, rank=0):
    process = launch_of(result).ranks[rank]
    return process.exit.t - next(call for call in process.calls if call.op == "broadcast").done


@pytest.mark.parametrize("case", ["blocking_call", pytest.param("ddp", marks=pytest.mark.slow)])
def test_blocking_wait_removes_the_only_timeout(job, case):
    result = job.run(case, BLOCKING_WAIT, [HANG])
    if job.is_nccl2 and case == "blocking_call":  # Its blocking calls wait for a Work.
        assert result.ranks[0].values["caught"] == about(TIMEOUT_S)
        return
    assert (checks_of(result), "caught" in result.ranks[0].values) == ({"hang"}, False)
    assert "Unset that variable" in result.findings[0].hint


def test_blocking_wait_times_an_explicit_wait(job):
    survivor = job.run("explicit_wait", BLOCKING_WAIT, [HANG]).ranks[0]
    assert (survivor.values["caught"], survivor.exit) == (about(TIMEOUT_S), 1)


def test_a_waits_timeout_counts_from_the_issue_and_the_watchdog_then_ends_the_process(job):
    result = job.run("late_wait", faults=[HANG])
    survivor = result.ranks[0]
    assert 2 <= survivor.values["caught"] < 3.4
    assert (summary(result), survivor.signal, "saved" in survivor.values) == (("pass", []), "SIGABRT", False)


def test_mode_1_frees_the_program_with_wrong_tensors_before_it_ends_the_process(job):
    result = job.run("blocking_call", mode(1) | {"THEN_SLEEP": "30"}, [HANG])
    assert result.ranks[0].values["freed"] == about(job.reacts_at_s)
    assert (summary(result), result.ranks[0].signal) == (("pass", []), "SIGABRT")
    assert ended_after_s(result) < job.reacts_at_s + 5


def test_mode_3_frees_nothing(job):
    result = job.run("blocking_call", mode(3), [HANG])
    assert (result.ranks[0].signal, "freed" in result.ranks[0].values) == ("SIGABRT", False)
    assert ended_after_s(result) == about(job.reacts_at_s)


def test_mode_2_fails_the_next_operation(job):
    survivor = job.run("blocking_call", mode(2), [HANG]).ranks[0]
    assert (survivor.values["freed"], survivor.exit) == (about(job.reacts_at_s), 1)


def test_the_heartbeat_monitor_ends_a_rank_that_was_freed(job):
    result = job.run("blocking_call", mode(2) | {"THEN_SLEEP": "40"}, [HANG])
    assert summary(result) == ("pass", [])
    if job.is_nccl2:
        assert result.ranks[0].exit == 1
    else:
        assert (result.ranks[0].signal, ended_after_s(result)) == ("SIGABRT", about(TIMEOUT_S + MONITOR_S))


@pytest.mark.parametrize("monitoring", ["1", "0"])
def test_the_heartbeat_monitor_also_ends_a_peer_that_is_only_late(job, monitoring):
    result = job.run("late_peer", mode(0) | {"TORCH_NCCL_ENABLE_MONITORING": monitoring})
    if job.is_nccl2 or monitoring == "0":
        assert [rank.values["completed"] for rank in result.ranks] == [about(30)] * 2
    else:
        assert [rank.signal for rank in result.ranks] == ["SIGABRT"] * 2
        assert "ended by NCCL's heartbeat monitor" in result.findings[0].message


def test_a_send_waits_behind_a_receive(job):
    result = job.run("receive_first", mode(3))
    assert result.verdict == "fail"
    assert job.is_real or "batch_isend_irecv" in result.findings[0].hint


@pytest.mark.parametrize("case", ["receive_in_batch", "receive_first_on_one_rank"])
def test_other_exchanges_work(job, case):
    assert summary(job.run(case)) == ("pass", [])


def test_two_ranks_cannot_use_one_gpu(job):
    result = job.run("same_gpu")
    assert (result.verdict, result.ranks[1].error.type) in [
        ("fail", kind) for kind in ("DistBackendError", "RuntimeError")
    ]


def test_some_arguments_are_refused(job):
    values = job.run("arguments").ranks[0].values
    assert {name for name in values if values[name] == "refused"} == {"host", "bitwise", "strided"}
    assert {name for name in values if values[name] == "accepted"} == {"maximum", "channels last", "object"}


def test_destroying_the_group_waits_until_the_peer_has_timed_out(job):
    if job.is_real and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, since only peers on the same host are waited for")
    result = job.run("destroy_after_error", faults=[fault("raise")], expect={"unblocked_within": 2})
    assert result.ranks[1].values["destroyed"] > TIMEOUT_S
    assert all("Destroy the group only when the job has succeeded" in each.hint for each in result.findings)
    assert checks_of(result) == {"unblock"}


def test_the_remedy_for_that_leaves_at_once(job):
    expect = {"ranks": {1: {"exit": 1, "within": TIMEOUT_S - 1}}}
    assert summary(job.run("exit_after_error", faults=[fault("raise")], expect=expect)) == ("pass", [])


def test_the_first_collective_has_no_timeout_unless_the_group_has_connected(job):
    result = job.run("late_peer", faults=[fault("hang", at="broadcast")], comm_timeout=TIMEOUT_S)
    if job.is_nccl2:
        assert (summary(result), result.ranks[0].signal) == (("pass", []), "SIGABRT")
    else:
        assert (checks_of(result), "`device_id=`" in result.findings[0].hint) == ({"hang"}, True)
