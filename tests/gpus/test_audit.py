"""The audit turns the simulation on only for jobs that need it, and keeps runs on one port apart."""

import contextlib

import pytest

from faultlab.audit.subject import Subject
from faultlab.harness.spec import Ports
from faultlab.scenario import Scenario
from tests.gpus.helpers import ON_GPU
from tests.support import script

pytestmark = pytest.mark.slow

ON_CPU = "dist.init_process_group('gloo')\ndist.all_reduce(torch.ones(1))\n"
LEAVES = "if not torch.cuda.is_available(): sys.exit(0)\n"
EITHER = "dist.init_process_group('nccl' if torch.cuda.is_available() else 'gloo')\ndist.barrier()\n"


def profiled(tmp_path, body):
    program = script(tmp_path, body + "\ndist.destroy_process_group()")
    subject = Subject(Scenario(run=[str(program)]), out=tmp_path, seed=1)
    subject.profile(tmp_path / "runs", 2)
    return subject


@pytest.mark.parametrize("start", ["", LEAVES], ids=["fails", "exits 0"])
def test_the_simulation_is_turned_on_for_a_job_that_needs_it(tmp_path, start):
    subject = profiled(tmp_path, start + ON_GPU + "dist.all_reduce(ones)")
    assert (subject.runner.scenario.gpus, subject.obstacle) == ("simulated", None)
    assert any("turned on `gpus: simulated`" in note for note in subject.notes())


@pytest.mark.parametrize("body", [ON_CPU, EITHER, "raise ValueError"], ids=["cpu", "either", "broken"])
def test_the_simulation_stays_off_for_other_jobs(tmp_path, body):
    subject = profiled(tmp_path, body)
    assert subject.runner.scenario.gpus is None
    assert not any("simulated" in note or "took turns" in note for note in subject.notes())


def test_a_job_that_needs_a_real_gpu_is_skipped(tmp_path):
    subject = profiled(tmp_path, LEAVES + "torch.cuda.CUDAGraph()")
    assert subject.profiler.is_skipped
    assert "torch.cuda.CUDAGraph" in subject.obstacle


def test_runs_on_a_fixed_port_take_turns(tmp_path):
    with contextlib.closing(Ports()) as ports:
        port = ports.get("fixed")
        subject = profiled(tmp_path, f"os.environ['MASTER_PORT'] = '{port}'\n" + ON_CPU)
    assert any(f"took turns, as the job always uses port {port}" in note for note in subject.notes())
