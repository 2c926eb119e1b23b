import pytest

from faultlab.scenario.vocabulary import parse_duration, parse_rate, parse_size


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (parse_duration, ["2s", "2 s", " 2 Seconds ", "2\xa0s", "2000ms", "2", 2, 2.0, "2e0"], 2.0),
        (parse_duration, ["1.5 min", "1.5m", "0.025h"], 90.0),
        (parse_duration, ["9ms", ".009", "9000us"], 0.009),
        (parse_size, ["64KB", "64 kb", 64000, "64000"], 64000),
        (parse_size, ["1MiB", "1024 KiB"], 2**20),
        (parse_rate, ["1MB/s", "1MB", "1 mb/s", "1MBps", "8Mbit/s", "8Mbps", "8 Mb/s", 1e6], 1e6),
    ],
)
def test_spellings(parse, spellings, value):
    assert [parse(spelling) for spelling in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (parse_duration, "2 secnds", "did you mean '2seconds'"),
        (parse_duration, "-1s", "negative"),
        (parse_duration, "1,5s", "with a point"),
        (parse_duration, True, "not a duration"),
        (parse_duration, float("nan"), "not a duration"),
        (parse_duration, "1e99", "the limit is 168 h"),
        (parse_size, 1.5, "whole number"),
        (parse_size, "1s", "not a size"),
        (parse_rate, 0, "use partition"),
    ],
)
def test_refusals(parse, value, message):
    with pytest.raises(ValueError, match=message):
        parse(value)
