"""The simulation fails as NCCL does."""

import textwrap

import pytest
import torch
import torch.distributed as dist

from tests.gpus.helpers import HANG, IN_THE_LOOP, IS_NCCL2, KILL, ON_GPU, PATIENT, PROGRAMS
from tests.support import checks_of, fault, launch_of, results, script

BLOCKING_WAIT = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
DUMP_S = 0 if IS_NCCL2 else 60


def saving(lab, how, *args, faults=(KILL,), **keys):
    run = lab.run(run=[str(PROGRAMS / "emergency_save.py"), how, *args], faults=faults, **PATIENT | keys)
    return run, (run.dir / "work/emergency.pt").exists(), launch_of(run).ranks[0].exit.t


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("harm", [KILL, HANG], ids=["kill", "hang"])
@pytest.mark.parametrize(
    "how",
    [
        "blocking",
        slow("ddp"),
        "future",
        "deferred",
        slow("then"),
        slow("functional"),
        slow("synchronize"),
        "never",
        "send",
    ],
)
def test_the_watchdog_ends_the_process_after_its_timeout_and_its_dumps(lab, how, harm):
    run, has_saved, ended_s = saving(lab, how, faults=[harm])
    assert (run.ranks[0].signal, run.ranks[0].error, has_saved) == ("SIGABRT", None, False)
    assert ended_s == pytest.approx(620 + DUMP_S, abs=20)


def test_a_poll_never_sees_the_operation_end(lab):
    run, has_saved, ended_s = saving(lab, "poll", "5")
    assert (run.ranks[0].signal, has_saved) == ("SIGABRT", False)
    assert ended_s > 5


def test_the_watchdog_acts_while_the_program_does_something_else(lab, tmp_path):
    body = ON_GPU + "dist.barrier()\ndist.all_reduce(ones, async_op=True)\ntime.sleep(900)\n"
    run = lab.run(run=script(tmp_path, body), faults=[fault("kill")], **PATIENT)
    assert run.ranks[0].signal == "SIGABRT"


def test_the_watchdog_leaves_finished_operations_alone(lab, tmp_path):
    body = """
    dist.all_reduce(ones, async_op=True)
    dist.reduce_scatter_tensor(torch.ones(1).cuda(), torch.ones(2).cuda(), async_op=True)
    dist.irecv(torch.ones(1).cuda(), 0) if RANK else dist.isend(ones, 1)
    time.sleep(900)
    dist.barrier()
    dist.destroy_process_group()
    """
    run = lab.run(run=script(tmp_path, ON_GPU + textwrap.dedent(body)), **PATIENT)
    assert [rank.exit for rank in run.ranks] == [0, 0]


@pytest.mark.parametrize("harm", [KILL, HANG], ids=["kill", "hang"])
@pytest.mark.parametrize(
    ("how", "env", "after_s"),
    [*(slow(how, BLOCKING_WAIT, 600) for how in ("wait", "functional", "send")), ("timeout", {}, 5)],
)
def test_a_blocking_wait_raises_at_its_timeout(lab, how, env, after_s, harm):
    run, has_saved, _ = saving(lab, how, faults=[harm], env=env)
    assert (run.ranks[0].error.type, has_saved) == ("DistBackendError", True)
    assert run.waits(0)[-1].seconds == pytest.approx(after_s, rel=0.01, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["blocking", "ddp", "deferred", "then"])
def test_cleaning_up_only_fails_the_next_operation(lab, how):
    run, has_saved, ended_s = saving(lab, how, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"})
    assert "communicator was aborted" in run.ranks[0].error.message
    assert has_saved
    assert ended_s > 600


@pytest.mark.slow
@pytest.mark.parametrize("how", ["future", "deferred", "synchronize"])
def test_blocking_wait_does_not_time_a_stream(lab, how):
    run, has_saved, _ = saving(lab, how, env=BLOCKING_WAIT, check=False)
    assert (checks_of(run), has_saved) == ({"hang"}, False)


@pytest.mark.slow
def test_with_no_error_handling_and_no_monitor_the_job_hangs(lab):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
    run, has_saved, _ = saving(lab, "blocking", env=env, check=False)
    assert (checks_of(run), has_saved) == ({"hang"}, False)


@pytest.mark.slow
def test_with_no_error_handling_a_peer_may_be_later_than_the_timeout(lab):
    late = [fault("delay", duration="15m", **IN_THE_LOOP)]
    run, _, _ = saving(lab, "blocking", faults=late, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
    assert [rank.exit for rank in run.ranks] == [0, 0]


def test_a_slow_peer_with_no_harm_done_is_a_failure_only_past_the_timeout(lab):
    def delayed(duration):
        return saving(
            lab, "blocking", faults=[fault("delay", duration=duration, **IN_THE_LOOP)], check=False
        )[0]

    assert delayed("9m").verdict == "pass"
    assert "ended by NCCL's watchdog" in delayed("12m").findings[0].message


def test_comm_timeout_also_leaves_out_the_wait_for_dumps(lab):
    run, _, ended_s = saving(lab, "blocking", comm_timeout=5)
    assert (run.ranks[0].signal, ended_s < 50) == ("SIGABRT", True)


def test_a_rank_that_the_watchdog_has_freed_takes_no_step_and_may_raise_anything(lab, tmp_path):
    body = """
    dist.barrier()
    weight = torch.nn.Parameter(ones.clone())
    weight.grad, optimizer = ones, torch.optim.SGD([weight])
    dist.all_reduce(ones)
    1 / (ones.item() - 1) if sys.argv[1] == "raises" else optimizer.step()
    open("wrong.pt", "w")
    """
    program = script(tmp_path, ON_GPU + textwrap.dedent(body))
    for way in ("raises", "steps"):
        run = lab.run(run=[program, way], faults=[fault("kill")], **PATIENT)
        assert (run.ranks[0].signal, (run.dir / "work/wrong.pt").exists()) == ("SIGABRT", False)


@pytest.mark.skipif(IS_NCCL2, reason="nccl2 connects when the group is made")
@pytest.mark.parametrize(
    ("absent", "env", "after_s"), [(0, {}, 600), (1, {"TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}, 1800)]
)
def test_connecting_has_a_timeout_only_in_the_store_or_if_it_is_non_blocking(lab, absent, env, after_s):
    run, _, _ = saving(lab, "blocking", faults=[fault("hang", rank=absent)], env=env)
    assert run.ranks[1 - absent].error.type == "DistBackendError"
    assert max(wait.seconds for wait in run.waits(1 - absent)) == pytest.approx(after_s, abs=5)


@pytest.mark.skipif(IS_NCCL2, reason="nccl2 connects when the group is made")
def test_connecting_fails_at_once_if_the_stores_host_has_died(lab):
    run, _, _ = saving(lab, "blocking", faults=[fault("kill", rank=0)])
    assert (run.ranks[1].exit, launch_of(run).end < 100) == (1, True)


def test_a_group_that_is_bound_to_its_gpu_has_a_timeout_from_the_start(lab, tmp_path):
    body = ON_GPU.replace('"nccl"', '"nccl", device_id=torch.device("cuda", RANK)') + "dist.all_reduce(ones)"
    run = lab.run(run=script(tmp_path, body), faults=[fault("hang")], **PATIENT)
    assert run.ranks[0].signal == "SIGABRT"


def test_a_hung_peer_holds_up_the_programs_destroy_and_not_faultlabs(lab):
    def reduce():
        dist.all_reduce(torch.ones(1, device="cuda"))

    def reduce_and_destroy():
        reduce()
        dist.destroy_process_group()

    keys = {"faults": [fault("hang", when="after")], **PATIENT}
    assert lab.run(reduce, **keys).verdict == "pass"
    (finding,) = lab.run(reduce_and_destroy, **keys, check=False).findings
    assert (finding.check, finding.culprits, "has no timeout" in finding.hint) == ("hang", (1,), True)


def test_the_wait_counts_until_the_abort(lab):
    run, _, _ = saving(lab, "blocking", expect={"unblocked_within": "1m"}, check=False)
    assert [(finding.check, finding.culprits) for finding in run.findings] == [("unblock", (1,))]


@pytest.mark.parametrize("peer", ["kill", "hang"])
@pytest.mark.parametrize("via", ["torch", "faultlab"])
def test_an_abort_frees_the_waiter_and_fails_the_next_operation(lab, via, peer):
    def twice():
        dist.all_reduce(torch.ones(1, device="cuda"))
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(torch.ones(1, device="cuda"))
        return "freed"

    faults = [fault(peer), fault("abort", rank=0, when="blocked", via=via)]
    run = lab.run(twice, faults=faults, gpus="simulated", expect={"unblocked_within": "5s"})
    assert results(run)[0] == "freed"


def test_a_timeout_fault_is_not_imitated_with_gloos_error(lab):
    run, has_saved, _ = saving(lab, "blocking", faults=[fault("timeout")], check=False)
    assert (run.verdict, has_saved) == ("invalid", False)


def test_a_gloo_group_in_the_same_job_still_raises(lab):
    def on_gloo():
        with pytest.raises(RuntimeError, match="Connection"):
            dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
        return dist.get_backend()

    assert results(lab.run(on_gloo, faults=[fault("kill")], gpus="simulated"))[0] == "nccl"
