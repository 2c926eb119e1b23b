"""`gpus: simulated` must give the verdicts and the endings that NCCL gives."""

import json

import pytest

from tests.nccl.conftest import ON_GPU
from tests.nccl.running import PROGRAMS, run, summary
from tests.support import fault, faultlab

KILL, HANG = fault("kill", nth=2), fault("hang", nth=2)
ABORT = fault("abort", rank=0, nth=2, when="blocked", via="torch")
HANDLING, BLOCKING = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_BLOCKING_WAIT"


def endings(lab, env, way, faults, **keys):
    result = run(
        lab,
        env,
        "steps.py",
        way,
        2,
        faults=faults,
        expect={"abort_within": 3} if ABORT in faults else {},
        **keys,
    )
    survivor = result.ranks[0]
    return summary(result), survivor.signal or survivor.exit, survivor.error and survivor.error.type


@pytest.mark.parametrize(
    ("faults", "ending"),
    [([KILL], ("SIGABRT", None)), ([HANG], ("SIGABRT", None)), ([HANG, ABORT], (1, "DistBackendError"))],
    ids=["kill", "hang", "abort"],
)
def test_a_survivor_ends_alike(lab, nccl, faults, ending):
    env = nccl | {HANDLING: "3"}  # with 1, NCCL's abort frees the program for a moment before it is ended
    simulated = endings(lab, ON_GPU | {HANDLING: "3"}, "blocking", faults, gpus="simulated")
    assert endings(lab, env, "blocking", faults) == simulated == (("pass", []), *ending)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["blocking", "async"])
@pytest.mark.parametrize("setting", [{BLOCKING: "1"}, {HANDLING: "2"}], ids=["blocking_wait", "clean_up"])
def test_also_where_the_watchdog_ends_no_process(lab, gpu, setting, way):
    simulated = endings(lab, gpu | setting, way, [HANG], gpus="simulated", time_limit=40)
    assert endings(lab, gpu | setting, way, [HANG], time_limit=40) == simulated


@pytest.mark.gpu
def test_an_audit_finds_the_same(gpu, tmp_path):
    def audit(name, **keys):
        (tmp_path / name).write_text(json.dumps({"run": [str(PROGRAMS / "train.py")], **keys}))
        done = faultlab("audit", name, "--only", "clean,crash,resume,stall", "--json", cwd=tmp_path)
        assert done.returncode == 1, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])["questions"]

    real = audit("real.yaml", env=gpu)
    assert (real["clean"], real["resume"], real["stall"]) == ("pass", "fail", "pass")
    assert real == audit("simulated.yaml", env=gpu, gpus="simulated")
