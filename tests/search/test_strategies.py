import pytest
from hypothesis import find, given, settings

import faultlab
from faultlab import ScenarioError

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=50)


@SEEDED
@given(faultlab.strategies.schedules(ranks=3, at=["barrier", "step"], do=["timeout", "latency"], max_nth=4))
def test_schedules_are_valid_and_within_their_bounds(faults):
    assert 1 <= len(faultlab.Scenario(run="a.py", ranks=3, faults=faults).faults) <= 3
    assert all(fault.nth <= 4 and (fault.do, fault.at) != ("timeout", "step") for fault in faults)


def test_a_fault_shrinks_to_the_simplest():
    simplest = find(faultlab.strategies.faults(ranks=4, max_nth=9), lambda f: f.nth > 2, settings=SEEDED)
    assert simplest.describe() == "{do: kill, rank: 0, at: collective, nth: 3}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"do": "kil"}, "did you mean 'kill'"),
        ({"ranks": 0}, "ranks is 0"),
        ({"do": "timeout", "at": "step"}, "no action"),
    ],
)
def test_bad_arguments(keys, message):
    with pytest.raises(ScenarioError, match=message):
        faultlab.strategies.faults(**{"ranks": 2} | keys)
