"""The checks `divergence` and `finite`."""

import pytest

from tests.checks.judging import only, passes, why_invalid
from tests.checks.training import TrainingStory, judged
from tests.history.builder import Story


def stepped(*weights):
    story = TrainingStory()
    for step, words in enumerate(weights, 1):
        story.step(step, weights=words)
    return story


def test_replicas_that_differ_are_named_with_the_step():
    finding = only(judged(stepped("aa", "bc", "de"), faults=(), replicas_agree=True), "divergence")
    assert "from step 2 on: Net.weight is not the same on rank 0 and rank 1" in finding.message


def test_replicas_that_are_averaged_in_the_end_agree():
    assert passes(judged(stepped("aa", "bc", "dd"), faults=(), replicas_agree=True))


@pytest.mark.parametrize("key", ["replicas_agree", "finite"])
def test_a_job_with_no_weights_is_not_tested(key):
    assert f"`{key}` was not tested" in why_invalid(judged(Story(), faults=(), **{key: True}))


def test_final_weights_must_be_finite_unless_the_job_fails():
    story, failing = TrainingStory().train(), TrainingStory().train()
    for each in (story, failing):
        each.step(5, non_finite="infinity")
    finding = only(judged(story, faults=(), finite=True), "finite")
    assert finding.detail == ("Net.weight on rank 0 was the first, after its step 5",)
    assert passes(judged(failing.killed(), finite=True))


@pytest.mark.parametrize(
    ("tensors", "non_finite", "verdict"),
    [
        ({"weight": "4", "running_var": "x"}, {"running_var": "NaN"}, "fail"),
        ({"weight": "4", "bias": "x"}, {"bias": "infinity"}, "pass"),
        ({"weight": "4", "losses": "x"}, {"losses": "NaN"}, "pass"),
        ({"batch": "x"}, {"batch": "NaN"}, "pass"),
    ],
)
def test_beside_finite_weights_only_a_nan_in_the_model_counts(tensors, non_finite, verdict):
    story = TrainingStory().train()
    story.write("out.pt", non_finite=non_finite, **tensors)
    assert judged(story, faults=(), finite=True).verdict == verdict
