"""When the audit turns the simulation on, and runs that must not overlap."""

import contextlib
import json

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.harness.spec import Ports
from faultlab.scenario import Scenario
from tests.gpus.helpers import IS_NCCL2, ON_GPU
from tests.support import faultlab, script

pytestmark = pytest.mark.slow

ON_CPU = "dist.init_process_group('gloo')\ndist.all_reduce(torch.ones(1))\n"
LEAVES = "if not torch.cuda.is_available(): sys.exit(0)\n"
EITHER = "dist.init_process_group('nccl' if torch.cuda.is_available() else 'gloo')\ndist.barrier()\n"


def profiled(tmp_path, body):
    program = script(tmp_path, body + "\ndist.destroy_process_group()")
    job = AuditedJob(Scenario(run=[str(program)]), out=tmp_path, seed=1)
    job.profile(2)
    return job


@pytest.mark.parametrize("start", ["", LEAVES], ids=["fails", "exits 0"])
def test_the_simulation_is_turned_on_for_a_job_that_needs_it(tmp_path, start):
    job = profiled(tmp_path, start + ON_GPU + "dist.all_reduce(ones)")
    assert (job.scenario.gpus, job.blocker) == ("simulated", None)
    assert any("turned on `gpus: simulated`" in note for note in job.notes())


@pytest.mark.parametrize("body", [ON_CPU, EITHER, "raise ValueError"], ids=["cpu", "either", "broken"])
def test_the_simulation_stays_off_for_other_jobs(tmp_path, body):
    job = profiled(tmp_path, body)
    assert job.scenario.gpus is None
    assert not any("simulated" in note or "took turns" in note for note in job.notes() + job.ports.notes())


def test_a_job_that_needs_a_real_gpu_is_skipped(tmp_path):
    job = profiled(tmp_path, LEAVES + "torch.cuda.CUDAGraph()")
    assert job.blocker.code == "skip"
    assert "torch.cuda.CUDAGraph" in job.blocker.message


def test_runs_on_a_fixed_port_take_turns(tmp_path):
    with contextlib.closing(Ports()) as ports:
        port = ports.get("fixed")
        job = profiled(tmp_path, f"os.environ['MASTER_PORT'] = '{port}'\n" + ON_CPU)
    assert any(f"took turns, as the job always uses port {port}" in note for note in job.ports.notes())


LEAVING = """
torch.cuda.set_device(RANK)
dist.init_process_group("nccl", timeout=timedelta(seconds=120){bound})
ones = torch.ones(1, device="cuda")
try:
    for step in range({steps}):
        dist.all_reduce(ones)
{leave}
    dist.destroy_process_group()
"""
BOUND = ', device_id=torch.device("cuda", RANK)'


def audited(tmp_path, question, *, bound=BOUND, steps=4, leave="except KeyError:\n    raise\nelse:"):
    script(tmp_path, LEAVING.format(bound=bound, steps=steps, leave=leave))
    command = ["torchrun", "--nproc-per-node", "2", "program.py"]
    done = faultlab(
        "audit", "--only", question, "--gpus", "simulated", "--json", "--", *command, cwd=tmp_path
    )
    findings = [line for line in map(json.loads, done.stdout.splitlines()) if "code" in line]
    assert findings or done.returncode == 0, done.stdout  # With no finding, it must have passed.
    return findings


def test_a_destroy_in_a_finally_is_found_with_its_cost_and_its_line(tmp_path):
    (finding,) = audited(tmp_path, "crash", leave="finally:")
    assert (finding["code"], finding["site"]) == ("destroy-blocks-after-error", "program.py:14")
    assert "holds its GPUs for" in finding["message"]
    assert faultlab("run", finding["reproducer"], cwd=tmp_path).returncode == 1
    assert audited(tmp_path, "crash") == []
    assert faultlab("run", finding["reproducer"], cwd=tmp_path).returncode == 0


@pytest.mark.skipif(IS_NCCL2, reason="nccl2 connects when the group is made")
def test_a_hang_before_the_first_collective_is_a_warning_until_the_group_is_bound(tmp_path):
    (finding,) = audited(tmp_path, "stall", bound="", steps=1)
    assert (finding["code"], finding["site"]) == ("no-timeout-while-connecting", "program.py:8")
    assert faultlab("run", finding["reproducer"], cwd=tmp_path).returncode == 1
    assert audited(tmp_path, "stall", steps=1) == []
    assert faultlab("run", finding["reproducer"], cwd=tmp_path).returncode == 0


SUBGROUP = """
torch.cuda.set_device(RANK)
dist.init_process_group({backend!r}, timeout=timedelta(seconds=20))
group, ones = dist.new_group({given}), torch.ones(1, device="cuda")
for step in range(4):
    dist.all_reduce(ones, group=group)
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("backend", "given", "code", "text"),
    [
        ("nccl", "", "timeout-not-inherited", "for 11 min"),
        ("cpu:gloo,cuda:nccl", "", "timeout-not-inherited", "for 31 min"),
        ("nccl", "timeout=timedelta(minutes=10)", "long-stall", "new_group was given 10 min"),
    ],
)
def test_a_groups_timeout_is_the_default_only_if_none_was_given(tmp_path, backend, given, code, text):
    program = script(tmp_path, SUBGROUP.format(backend=backend, given=given))
    job = AuditedJob(Scenario(run=[str(program)], gpus="simulated"), out=tmp_path / "runs", seed=1)
    audit = Audit(job, only=["stall"])
    audit.run(confirm=False)
    (symptom,) = (bug.symptom for bug in audit.bugs if bug.symptom.code != "no-timeout-while-connecting")
    assert symptom.code == code
    assert (text.replace("1 min", "0 min") if IS_NCCL2 else text) in f"{symptom.message} {symptom.hint}"
