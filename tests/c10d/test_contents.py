"""What a saved file holds, in each format."""

import gzip
import json
import os
import pickle
import time
from unittest.mock import ANY

import numpy
import pytest
import torch

from faultlab.training import sizes
from faultlab.training.recording import contents, digests, sketches


def torch_state(changed=0.0):
    square = torch.arange(12.0).reshape(3, 4)
    square[2, 1] += changed
    return {
        "model": {"w": torch.nn.Parameter(square), "t": square.t(), "row": square[2]},
        "step": 3,
        "name": "a",
    }


def dumped(protocol):
    return lambda value, path: path.write_bytes(pickle.dumps(value, protocol))


def safetensors_file(value, path):
    pytest.importorskip("safetensors.torch").save_file({"w": value["model"]["w"].detach()}, path)


def as_array(write):
    def save(value, path):
        with path.open("wb") as file:
            write(file, value["model"]["w"].detach().numpy())

    return save


def gzipped(value, path):
    with gzip.open(path, "wb") as file:
        torch.save(value, file)


WRITERS = {
    "gzip": gzipped,
    "zip": torch.save,
    "legacy": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle": dumped(4),
    "safetensors": safetensors_file,
    "npy": as_array(numpy.save),
    "npz": as_array(lambda file, array: numpy.savez_compressed(file, w=array)),
    "array in torch": as_array(lambda file, array: torch.save({"w": array, "n": numpy.float32(1)}, file)),
    "array in pickle": as_array(lambda file, array: pickle.dump([array], file, 5)),
}


def content_of(tmp_path, write, value, name="file"):
    write(value, tmp_path / name)
    return contents.of_path(str(tmp_path / name))


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_tensors_decide_and_bytes_do_not(tmp_path, write):
    first, again = (content_of(tmp_path, write, torch_state(), name) for name in ("a", "another"))
    assert first == again
    assert (first.format, first.non_finite) == ("tensors", {})
    assert digests.of_array(numpy.arange(12, dtype="f4"), "float32").text in " ".join(first.tensors.values())
    assert sketches.of_tensor(torch.arange(12.0)) in first.sketches.values()
    changed = content_of(tmp_path, write, torch_state(float("nan")))
    assert all(changed.tensors[name] != text for name, text in first.tensors.items())
    assert set(changed.non_finite.values()) == {"NaN"}
    os.truncate(tmp_path / "a", (tmp_path / "a").stat().st_size - 30)
    assert contents.of_path(str(tmp_path / "a")).format in ("damaged", "binary")


def test_a_view_equals_its_copy(tmp_path):
    view = torch.arange(24.0).reshape(4, 6)[1:, ::2].t()
    tensors = content_of(
        tmp_path, torch.save, [view, view.contiguous(), torch.ones(0, 2), torch.tensor(1)]
    ).tensors
    assert tensors["0"] == tensors["1"]
    assert len(tensors) == 4


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"), 5)

    assert content_of(tmp_path, torch.save, {"x": Makes()}).numbers == {"x.1": "5"}
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "kind", "numbers"),
    [
        (json.dumps({"a": {"step": 2.0, "name": "x"}}), "numbers", {"a.step": "2"}),
        ("7\n", "numbers", {"number": "7"}),
        ("", "marker", {"bytes": ANY}),
        ('{"loss": 1}\n{"loss": 2}\n', "other", {"bytes": ANY}),
    ],
)
def test_text(tmp_path, text, kind, numbers):
    found = content_of(tmp_path, lambda value, path: path.write_text(value), text)
    assert (found.format, found.numbers) == (kind, numbers)


def test_the_time_of_day_is_left_out(tmp_path):
    state = {"at": round(time.time(), -3), "ns": time.time_ns(), "tokens": 10**9}
    assert content_of(tmp_path, torch.save, state).numbers == {"tokens": "1000000000"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_change_to_a_large_tensor_shows(dtype):
    values = torch.linspace(-1, 1, 300_001).to(dtype)
    variants = [values, -values, values.flip(0) * 0.5, values.roll(2048)]
    variants += [values.index_fill(0, torch.tensor([7]), value) for value in (0.5, -torch.inf, torch.nan)]
    found = [digests.of_tensor(variant) for variant in variants]
    assert len({digest.text for digest in found}) == len(found)
    assert len({digests.of_tensors(values, variant) for variant in variants}) == len(variants)
    assert [digest.non_finite for digest in found] == [None] * 5 + ["infinity", "NaN"]


def test_a_binary_file_has_the_same_digest_with_holes_as_with_zeros(tmp_path):
    def digest(offset, size=4 << 20, *, dense=False):
        with open(path := tmp_path / "tokens.bin", "wb") as file:
            file.write(bytes(size * dense))
            file.truncate(size)
            file.seek(offset)
            file.write(b"token")
        return contents.of_path(str(path)).numbers["bytes"]

    assert digest(1 << 20) == digest(1 << 20, dense=True)
    assert len({digest(1 << 20), digest(2 << 20), digest(1 << 20, size=5 << 20)}) == 3


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_a_saved_tensor_has_the_sketch_of_the_live_one(tmp_path, dtype):
    exact = torch.randn(601, 500, generator=torch.Generator().manual_seed(0))
    live = {"dense": exact.to(dtype), "view": exact.to(dtype).t(), "whole numbers": torch.arange(3)}
    found = content_of(tmp_path, torch.save, live).sketches
    assert found == {name: sketches.of_tensor(live[name]) for name in ("dense", "view")}
    assert sizes.relative_distance(found["dense"], sketches.of_tensor(exact)) < max(
        torch.finfo(dtype).eps, 1e-6
    )
    assert sizes.relative_distance(found["dense"], found["view"]) > 0.3


def test_tiny_numbers_and_long_lists_have_sketches(tmp_path):
    tiny = torch.full((100,), 1e-30)
    found = content_of(tmp_path, torch.save, {"tiny": tiny, "list": tiny.tolist(), "ids": list(range(99))})
    assert found.sketches.keys() == {"tiny", "list"}
    assert found.sketches["tiny"] == found.sketches["list"]
    assert found.sketches["tiny"][0] == pytest.approx(1e-29, rel=1e-6, abs=0)


def test_a_key_that_is_a_path_does_not_hold_the_folder_of_the_run(tmp_path):
    def names(folder):
        torch.save({"best": {f"{folder}/a/top.pt": 0.5, f"{folder}/b/top.pt": 0.25}}, tmp_path / "state.pt")
        return contents.of_path(str(tmp_path / "state.pt")).numbers

    assert names("/run-1") == names("/run-2") == {"best.0:top.pt": "0.5", "best.1:top.pt": "0.25"}
