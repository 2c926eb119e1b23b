"""Runs with `gpus: simulated`: their reports, skips and hints, and jobs that resume or are audited."""

import json
import textwrap

import pytest
import torch

from faultlab import run as run_alone
from faultlab.c10d import errors
from faultlab.report.terminal.run_report import describe
from tests.gpus.helpers import ON_GPU, PATIENT, PROGRAMS
from tests.support import checks_of, fault, faultlab, script

TRAIN = str(PROGRAMS / "train.py")


def on_gpu(folder, body):
    return script(folder, ON_GPU + textwrap.dedent(body))


def test_every_report_says_that_gpus_were_simulated(lab, tmp_path):
    run = lab.run(run=on_gpu(tmp_path, "assert RANK"), gpus="simulated", check=False)
    assert (run.verdict, run.to_json()["gpus"]) == ("fail", "simulated")
    assert "GPUs were simulated" in describe(run.scenario, run.history, run.judgement, run.dir).plain
    assert "GPUs were simulated" in (run.dir / "report.html").read_text()


def test_without_the_key_a_cuda_error_names_it_and_no_other_does(lab, tmp_path):
    def hint(body):
        keys = {"env": {"CUDA_VISIBLE_DEVICES": ""}} if torch.version.cuda else {}
        run = lab.run(run=script(tmp_path, body), check=False, **keys)
        assert "gpus" not in run.to_json()
        return run.findings[0].hint or ""

    assert "`gpus: simulated`" in hint(ON_GPU)
    assert "`gpus: simulated`" in hint("dist.init_process_group('nccl')")
    assert "gpus" not in hint("raise RuntimeError('cuda')")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("torch.cuda.CUDAGraph()", "torch.cuda.CUDAGraph at program.py:10"),
        ("try: torch.cuda.graph_pool_handle()\nexcept Exception: pass", "torch.cuda.graph_pool_handle"),
        ("torch.ops.aten.ones([1], device='cuda')", "program.py:10"),
        ("import flash_attn_2_cuda", "flash_attn_2_cuda at program.py:10"),
        (
            "torch.batch_norm_gather_stats(ones, ones, ones, None, None, 0.1, 0.1, 1)",
            "aten::batch_norm_gather_stats",
        ),
        ("torch.cuda.cudart().cudaMemGetInfo(0)", "Runtime.cudaMemGetInfo at program.py:10"),
        ("torch.nn.parallel.DistributedDataParallel(None, mixed_precision=1)", "`mixed_precision`"),
        ("dist.all_reduce(ones.bool(), dist.ReduceOp.AVG)", "this ALLREDUCE"),
    ],
)
def test_what_cannot_be_simulated_is_skipped_by_name(tmp_path, body, named):
    run = run_alone(on_gpu(tmp_path, body), gpus="simulated", check=False, out=tmp_path)
    assert (run.verdict, run.findings) == ("skip", ())
    assert named in run.reasons[0]


def test_an_attribute_that_no_real_gpu_has_or_that_is_only_probed_is_no_reason_to_skip(lab, tmp_path):
    body = "hasattr(torch.cuda.cudart(), 'cudaMemGetInfo')\ntorch.cuda.Event().misspelt"
    run = lab.run(run=on_gpu(tmp_path, body), ranks=1, gpus="simulated", check=False)
    assert (run.verdict, run.ranks[0].error.type) == ("fail", "AttributeError")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("ModuleNotFoundError", "No module named 'tritonclient'"),
        ("RuntimeError", "my model cannot be simulated"),
        ("FileNotFoundError", "No such file or directory: 'cuda.pt'"),
        ("AttributeError", "'Config' object has no attribute 'nccl_timeout'"),
    ],
)
def test_a_programs_own_error_is_no_reason_to_skip(kind, message):
    assert errors.needs_real_gpu(kind, message) is None
    assert not errors.is_lack_of_gpu(message)


def test_only_a_librarys_demand_for_a_gpu_counts():
    raised = 'Traceback:\n  File "{}", line 3, in f\n    raise ValueError(\nValueError: it requires CUDA'
    assert errors.is_demand_for_gpu("it requires CUDA", raised.format("/lib/site-packages/torch/x.py"))
    assert errors.is_demand_for_gpu("0 active drivers", raised.format("/lib/site-packages/triton/x.py"))
    assert not errors.is_demand_for_gpu("it requires CUDA", raised.format("/home/me/torch/x.py"))


@pytest.mark.parametrize(("backend", "verdict"), [("nccl", "pass"), ("gloo", "invalid")])
def test_backend_nccl_needs_no_gpu_but_must_be_used(lab, tmp_path, backend, verdict):
    program = script(tmp_path, f"dist.init_process_group('{backend}')\ndist.barrier()")
    assert lab.run(run=program, gpus="simulated", backend="nccl", check=False).verdict == verdict


@pytest.mark.slow
def test_a_child_of_a_rank_sees_the_gpus(lab, tmp_path):
    body = """
    import subprocess
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(1).cuda()"], check=True)
    """
    assert lab.run(run=script(tmp_path, body), ranks=1, gpus="simulated").ranks[0].exit == 0


@pytest.mark.slow
@pytest.mark.parametrize(("restored", "checks"), [("gpu_state", set()), ("host_state", {"resume"})])
def test_a_job_with_dropout_must_restore_the_gpus_random_state(lab, restored, checks):
    keys = {"faults": [fault("kill", at="all_reduce", nth=3)], "expect": {"resumes": True}, "check": False}
    run = lab.run(run=[TRAIN, restored], preload=["torch._dynamo"], **keys, **PATIENT)
    assert (checks_of(run), run.reasons) == (checks, ()), run.findings


@pytest.mark.slow
def test_the_audit_turns_it_on_for_a_job_that_starts_no_rank_without(tmp_path):
    command = ["python", TRAIN, "gpu_state"]
    done = faultlab("audit", "--only", "clean", "--json", "--", *command, cwd=tmp_path)
    summary = json.loads(done.stdout.splitlines()[-1])
    assert (summary["questions"], summary["cases"][0]["gpus"]) == ({"clean": "pass"}, "simulated")
    assert any("turned on `gpus: simulated`" in note for note in summary["cases"][0]["notes"])
