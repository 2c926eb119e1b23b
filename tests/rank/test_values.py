"""Values on their way from a rank to result.json."""

import json
import math

import numpy as np
import pytest
import torch

from faultlab.protocol.events import UNREADABLE
from faultlab.rank.recording.values import plain

LARGE = 100_001


def test_a_value_of_up_to_100000_items_is_listed():
    value = {"a": torch.ones(60_000), "b": [np.zeros((2, 20_000))]}
    assert plain(value) == {"a": [1.0] * 60_000, "b": [[[0.0] * 20_000] * 2]}
    assert plain((torch.tensor(math.nan), np.int8(3), b"x", {2, 1})) == ["nan", 3, "b'x'", [1, 2]]


def test_a_state_dict_of_many_tensors_keeps_only_its_small_ones():
    state = {f"w{n}": torch.full((90_000,), float(n)) for n in range(20)} | {"bias": torch.ones(20)}
    data = plain(state)
    assert data["bias"] == [1.0] * 20
    assert len({data[f"w{n}"] for n in range(20)}) == 20
    assert len(json.dumps(data)) < 3000
    assert plain(dict(reversed(state.items()))) == data


def test_equal_numbers_have_one_digest():
    numbers = (torch.arange(2 * LARGE) % 100).reshape(2, LARGE)
    strided = numbers.T.contiguous().T
    same = [numbers.bfloat16(), numbers.float().requires_grad_(), strided, strided.numpy()]
    assert {plain(value) for value in same} == {plain(numbers)}
    for special in (0.0, math.nan):
        assert plain(torch.full((LARGE,), special)) == plain(-torch.full((LARGE,), special))


@pytest.mark.parametrize(
    ("base", "last"),
    [
        (torch.ones(LARGE, dtype=torch.float64), 1 + 2**-52),
        (torch.full((LARGE,), 2**60), 2**60 + 1),
        (torch.ones(LARGE, dtype=torch.complex64), 1 + 1j),
        (torch.ones(LARGE, dtype=torch.bool), False),
        (np.full(LARGE, "a"), "b"),
        (np.ma.ones(LARGE), np.ma.masked),
        (bytearray(LARGE), 1),
    ],
    ids=["float64", "int64", "complex", "bool", "text", "masked", "bytes"],
)
def test_the_least_difference_changes_the_digest(base, last):
    before = plain(base)
    base[-1] = last
    assert (before[:7], plain(base)[:7], plain(base) == before) == ("sha256:", "sha256:", False)


def test_the_shape_counts_and_what_cannot_be_read_has_no_digest():
    assert plain(torch.ones(2, LARGE)) != plain(torch.ones(LARGE, 2))
    for value in (torch.ones(LARGE, device="meta"), np.full(LARGE, object())):
        assert plain(value).startswith(UNREADABLE)


def test_result_json_is_strict_json(lab):
    run = lab.run(lambda: print("a=nan b=-inf"), ranks=1, values={"a": r"a=(\S+)", "b": r"b=(\S+)"})
    stored = json.loads((run.dir / "result.json").read_text(), parse_constant=pytest.fail)
    assert stored["ranks"][0]["values"] == {"result": None, "a": "nan", "b": "-inf"}


def test_an_async_generator_does_not_pass(lab):
    async def program():
        yield

    assert "is a generator" in lab.run(program, ranks=1, check=False).ranks[0].error.message
