import pytest

from faultlab.search.experiments import bound, describe_rate, interval


@pytest.mark.parametrize(
    ("failures", "runs", "expected"),
    [(81, 263, (0.2553, 0.3662)), (1, 29, (0.0061, 0.1718)), (0, 20, (0, 0.1611)), (10, 10, (0.7225, 1))],
)
def test_the_interval_is_wilsons(failures, runs, expected):
    assert interval(failures, runs) == pytest.approx(expected, abs=1e-4)


def test_at_the_bound_a_clean_series_happens_five_times_in_a_hundred():
    assert (1 - bound(300)) ** 300 == pytest.approx(0.05)


def test_rates_in_words():
    assert describe_rate(3, 10) == "3 of 10 runs failed: 30% (95% interval: 11% to 60%)"
    assert describe_rate(0, 100) == "0 of 100 runs failed: the failure rate is below 3% (95% confidence)"
    assert "0.01% (95% interval: 0.0018% to 0.057%)" in describe_rate(1, 10_000)
