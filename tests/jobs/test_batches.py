"""The record of the batches that each step trained on, in real processes."""

import importlib.util

import pytest

from tests.jobs.helpers import PROGRAMS, launch_of

slow = pytest.mark.slow


def needs(library):
    is_missing = importlib.util.find_spec(library) is None
    return pytest.param(library, marks=[slow, pytest.mark.skipif(is_missing, reason=f"needs {library}")])


@pytest.mark.parametrize(
    "loop",
    [
        "loaders",
        pytest.param("compiled", marks=slow),
        pytest.param("compiled_in_place", marks=slow),
        needs("accelerate"),
        needs("lightning"),
    ],
)
def test_each_step_has_the_indices_that_it_trained_on(lab, loop):
    run = lab.run(
        f"{PROGRAMS}/loading.py:{loop}", ranks=1, preload=["torch._dynamo"], expect={"finite": True}
    )
    [rank] = launch_of(run).ranks
    steps = [rank.state.batches.get(weights, ()) for weights in rank.state.weights if weights.step]
    assert [[list(batch["indices"]) for batch in step] for step in steps] == rank.values["result"]
    assert not any(batch.get("is_ambiguous") for batch in steps[0])
