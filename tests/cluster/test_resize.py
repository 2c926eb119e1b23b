"""A relaunch with another world size."""

import numpy
import pytest
import torch

from faultlab.audit.profile import FAULT_FREE, Profile
from faultlab.audit.questions import resize
from faultlab.findings import Untested
from faultlab.runner.case import judged
from faultlab.scenario import Scenario
from faultlab.training.recording.wholes import _piece
from faultlab.training.resizing import _is_same
from tests.cluster.conftest import TORCHRUN, found
from tests.history.builder import Story

WHOLE = torch.from_numpy(numpy.random.default_rng(0).normal(size=(12, 5)))


def shards(tensor, count, dim=0):
    parts = tensor.chunk(count, dim)
    starts = numpy.cumsum([0, *(part.shape[dim] for part in parts)])
    return [
        _piece([int(s) * (dim == 0), int(s) * (dim == 1)], p) for s, p in zip(starts, parts, strict=False)
    ]


def plain(*tensors):
    return [_piece(None, tensor) for tensor in tensors]


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        (shards(WHOLE, 2), shards(WHOLE, 3), True),
        (shards(WHOLE, 2), shards(WHOLE, 2, dim=1) * 2, True),
        (shards(WHOLE, 2), plain(WHOLE), True),
        (plain(WHOLE, WHOLE), plain(*[WHOLE] * 4), True),
        (plain(*WHOLE.chunk(2)), plain(*WHOLE.chunk(4)), True),
        (plain(*torch.ones(8).chunk(2)), plain(*torch.ones(8).chunk(4)), True),
        (shards(WHOLE, 2), shards(WHOLE.roll(6, 0), 4), False),
        (shards(WHOLE, 2), shards(WHOLE * 1.0001, 4), False),
        (plain(WHOLE, WHOLE), plain(WHOLE, WHOLE, WHOLE * 0), False),
        (plain(*WHOLE.chunk(2)), plain(*WHOLE.chunk(2) * 2, WHOLE[:6] + 1), None),
        (plain(*WHOLE.chunk(2)), plain(WHOLE[:6].repeat(2, 1)), False),
    ],
)
def test_whole_tensors_are_compared_whatever_their_sharding(old, new, is_same):
    assert _is_same(old, new) is is_same


def test_a_run_that_ends_before_its_relaunch_tests_nothing(tmp_path):
    run = judged(Scenario(run=["train.py"]), Story().history(), tmp_path, 0, 0)
    (reason,) = resize.judge(Profile({FAULT_FREE: run}, ()), run)
    assert (type(reason), reason.code) == (Untested, "not-relaunched")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "expected", "text"),
    [
        ("", [], ""),
        ("swaps-shards", ["failure state-not-restored"], "0.weight"),
        ("drops-moments", ["failure state-not-restored"], "exp_avg of FSDPSequential.2.bias"),
        ("named-by-size", ["failure checkpoint-lost"], "started over, although state-2.pt was saved whole"),
        ("counts-steps", ["warning samples-after-resize"], "samples, by index"),
        ("refuses", ["warning resize-fails"], "the number of ranks has changed"),
    ],
)
def test_the_question(audited, mistake, expected, text):
    audit = audited("resize", run=f"sharded.py {mistake}")
    assert found(audit) == expected
    assert all(text in bug.symptom.message for bug in audit.bugs)


@pytest.mark.slow
def test_a_size_at_which_the_job_never_runs_is_not_tested(audited):
    (answer,) = audited("resize", run="sharded.py needs-two").answers()
    assert (answer.status, answer.is_open) == ("not tested", False)
    assert "the job does not start with 4 ranks" in answer.detail


@pytest.mark.slow
def test_torchrun_is_made_to_start_another_number_of_ranks(lab, home):
    faults = [{"do": "kill", "rank": 1, "at": "step", "nth": 5}]
    run = lab.run(command=f"{TORCHRUN} {home}/job.py", faults=faults, expect={"resumes": {"ranks": 4}})
    assert len(run.ranks) == 4
    assert "the weights and the optimizer state at another world size" in run.judgement.checked
