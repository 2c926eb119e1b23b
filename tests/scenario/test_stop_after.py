import pytest

from faultlab.scenario import dump


@pytest.mark.parametrize(
    ("wrong", "right", "message"),
    [
        ("100", "{steps: 100}", "a count with its unit"),
        ("{}", "{iterations: 5}", "needs one of"),
        ("{steps: 0}", "{steps: 1}", "the least is 1"),
        ("{step: 5}", "{steps: 5}", "did you mean 'steps'"),
        ("{steps: 5, saves: 2}", "{saves: 2}", "cannot be combined"),
        ("{steps: 5, unless_short: true}", "{saves: 3, unless_short: true}", "only with `saves`"),
        ("{saves: 2, of_at_least: 9}", "{steps: 2, of_at_least: 9}", "only with `steps`"),
        ("{steps: 9, of_at_least: 9}", "{steps: 9, of_at_least: 10}", "must be more"),
    ],
)
def test_each_mistake_is_one_problem(problems, one, wrong, right, message):
    (problem,) = problems(f"run: train.py\nstop_after: {wrong}")
    assert message in str(problem)
    assert f"stop_after: {right}" in dump(one(f"run: train.py\nstop_after: {right}"))
