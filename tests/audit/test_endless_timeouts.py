"""A timeout of years stops no audit or sweep, and a wait that only it would end is a hang."""

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.runner.case import Case
from faultlab.scenario import Scenario
from tests.search.searching import swept
from tests.support import script

JOB = """
gpu = torch.device("cuda", RANK) if {backend!r} == "nccl" else None
dist.init_process_group({backend!r}, timeout=timedelta(seconds=30), device_id=gpu)
side = dist.new_group(timeout={timeout})
dist.barrier(side)
for _ in range(3):
    dist.all_reduce(torch.ones(1, device=gpu))
dist.destroy_process_group()
"""
YEARS = "timedelta(days=10_000)"


def job(folder, timeout, backend="gloo", **keys):
    return Scenario(run=str(script(folder, JOB.format(backend=backend, timeout=timeout))), **keys)


def answers(scenario, out, *questions):
    audit = Audit(AuditedJob(scenario, out=out, seed=0), only=questions)
    audit.run(confirm=False)
    return {answer.question: answer.status for answer in audit.answers()}, audit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timeout", "keys", "stall"),
    [
        (YEARS, {}, "fail"),
        ("timedelta.max", {"backend": "nccl", "gpus": "simulated"}, "fail"),
        ("timedelta(days=3)", {}, "warning"),
    ],
)
def test_a_stall_fails_only_where_no_timeout_could_end_it(tmp_path, timeout, keys, stall):
    statuses, audit = answers(job(tmp_path, timeout, **keys), tmp_path / "out", "clean", "stall")
    assert statuses == {"clean": "pass", "stall": stall}
    hung = {trial.experiment.faults[0].at for trial in audit.trials if trial.bugs}
    assert ("barrier" in hung, "all_reduce" in hung) == (True, False)


@pytest.mark.slow
def test_a_sweep_finds_the_same(tmp_path):
    sweep = swept(Case(job(tmp_path, YEARS), out=tmp_path / "out"), "hang", ["barrier", "all_reduce"])
    (failure,) = sweep.bugs
    assert "blocked in barrier" in failure.symptom.message
    assert "its timeout: 10,000 days" in failure.symptom.message
