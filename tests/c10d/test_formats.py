"""Nothing in a saved file goes unnoticed, and a library's private fields are not part of it."""

import array
import collections
import datetime
import decimal
import io
import pickle
import re
import types

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from faultlab.training import sizes
from faultlab.training.recording import contents, sketches

pytestmark = pytest.mark.filterwarnings("ignore")  # torch warns of each unusual kind of tensor.


@pytest.fixture
def read(tmp_path):
    def content_of(*values, write=torch.save):
        with open(path := tmp_path / "file", "wb") as file:
            for value in values:
                write(value, file)
        return contents.of_path(str(path))

    return content_of


def grid(x):
    return torch.tensor([[1.0, 0.0, 3.0], [0.0, x, 6.0]])


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        self._inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


class Tracker:
    def __init__(self, best):
        self._best = best


class Packed:
    """Is rebuilt from a storage by a function that faultlab does not know."""

    def __init__(self, x):
        self.storage = grid(x).untyped_storage()

    def __reduce__(self):
        return Packed, (self.storage, 2)


class MixedState:
    def __init__(self, x):
        self.x = x

    def __getstate__(self):
        return {"version": 1}, self.x


def per_channel(values, last_scale=0.5):
    scales, zero_points = torch.tensor([0.1, 0.25, last_scale]), torch.tensor([0, 3, 1])
    return torch.quantize_per_channel(values, scales, zero_points, 1, torch.quint8)


def scaler(x):
    made = torch.amp.GradScaler("cpu")
    made._init_growth_tracker = int(x)
    return made


def buffered(x):
    torch.save(grid(x), buffer := io.BytesIO())
    return buffer


READABLE = {
    "boolean": lambda x: x > 4,
    "numpy boolean": lambda x: numpy.bool_(x > 4),
    "complex": lambda x: numpy.complex64(x * 1j),
    "array": lambda x: array.array("f", [x]),
    "decimal": decimal.Decimal,
    "quantized": lambda x: torch.quantize_per_tensor(grid(x), 0.1, 0, torch.qint8),
    "scale": lambda x: torch.quantize_per_tensor(torch.zeros(2), x, 0, torch.qint8),
    "zero point": lambda x: torch._make_per_tensor_quantized_tensor(torch.ones(2).char(), 1, int(x)),
    "scale of a channel": lambda x: per_channel(torch.zeros(2, 3), x),
    "sparse": lambda x: grid(x).to_sparse(),
    "compressed": lambda x: grid(x).to_sparse_csr(),
    "nested": lambda x: torch.nested.nested_tensor([grid(x), grid(0)[:1]]),
    "jagged": lambda x: torch.nested.nested_tensor([grid(x), grid(0)[:1]], layout=torch.jagged),
    "beside an empty array": lambda x: [numpy.zeros((0, 2)), x],
    "subclass": lambda x: grid(x).as_subclass(Tagged),
    "wrapper": lambda x: Wrapper(grid(x)),
    "storage": lambda x: grid(x).untyped_storage(),
    "file in a buffer": buffered,
    "set of pairs": lambda x: {(1, x), (2, 0)},
    "pair as a key": lambda x: {(1, x): 0},
    "keys that print alike": lambda x: {1: x, "1": 0},
    "own private field": Tracker,
    "namespace": lambda x: types.SimpleNamespace(_best=x),
    "state of its own design": MixedState,
    "whole scaler": scaler,
    "state_dict": lambda x: scaler(x).state_dict(),
}
UNREADABLE = {
    "bytes": lambda x: bytes([1, int(x)]),
    "bytes that begin as a pickle": lambda x: b"\x80\x04K" + bytes([int(x)]),
    "bytearray": lambda x: bytearray([1, int(x)]),
    "unknown function": Packed,
    "four bits": lambda x: torch.quantize_per_tensor(grid(x)[:, :2], 1.0, 0, torch.quint4x2),
}


@pytest.mark.parametrize("kind", READABLE | UNREADABLE)
def test_a_change_shows_in_any_value(read, kind):
    first, again, changed = (read({"x": (READABLE | UNREADABLE)[kind](x)}) for x in (2.0, 2.0, 5.0))
    assert first == again
    assert (first.tensors, first.numbers) != (changed.tensors, changed.numbers)
    assert (first.format, bool(first.unreadable)) == ("tensors", kind in UNREADABLE)
    assert set(first.unreadable) <= first.numbers.keys()


def test_what_has_no_bytes_is_still_listed(read):
    found = read({"meta": torch.empty(2, device="meta"), "objects": {Tracker(1)}, "step": 1})
    assert (found.unreadable, found.numbers["step"]) == (["meta", "objects"], "1")


def test_a_deque_has_the_entries_of_a_list(read):
    assert read(collections.deque([7, 8], maxlen=5)).numbers == {"0": "7", "1": "8", "args.1": "5"}


def test_strings_and_dates_are_left_out(read):
    found = read(["a", {"b"}, numpy.array(["c"]), numpy.str_("d"), datetime.datetime.now(), None])
    assert (found.tensors, found.numbers, found.unreadable) == ({}, {}, [])


@pytest.mark.parametrize(
    "quantize", [per_channel, lambda x: torch.quantize_per_tensor(x, 0.1, 5, torch.qint8)]
)
def test_a_quantized_tensor_has_the_sketch_of_its_real_values(read, quantize):
    live = quantize(grid(2.0))
    assert sizes.relative_distance(read({"x": live}).sketches["x"], sketches.of_tensor(live)) < 1e-6


def test_the_layout_of_the_elements_changes_nothing(read):
    values = torch.arange(24.0).reshape(2, 3, 4)
    as_array = values.numpy()
    permuted = as_array.transpose(1, 0, 2).copy().transpose(1, 0, 2)
    view = torch.cat([values, values], 2)[..., 4:]
    for value in (view, numpy.asfortranarray(as_array), as_array.astype(">f4"), permuted):
        assert read(value, write=lambda value, file: pickle.dump(value, file, 5)) == read(values)


PART_WRITERS = {
    "pickle": pickle.dump,
    "npy": lambda value, file: numpy.save(file, value),
    "legacy": lambda value, file: torch.save(value, file, _use_new_zipfile_serialization=False),
    "zip": torch.save,
}


@pytest.mark.parametrize("write", PART_WRITERS.values(), ids=PART_WRITERS)
def test_each_part_of_a_file_is_read(read, tmp_path, write):
    found = read(grid(1), grid(2), grid(3), write=write)
    assert found.sketches == {
        name: sketches.of_tensor(grid(x)) for x, name in enumerate(["", "part 2", "part 3"], 1)
    }
    assert not found.unreadable
    whole = (path := tmp_path / "file").read_bytes()
    path.write_bytes(whole + b"\x01\x02")
    longer = contents.of_path(str(path))
    assert (longer.tensors, longer.unreadable) == (found.tensors, ["trailing bytes"])
    path.write_bytes(whole[:-9])
    assert contents.of_path(str(path)).format == "damaged"


def test_a_whole_pickle_that_cannot_be_loaded_is_not_damaged(read):
    inline = pickle.dumps([1], 2)[:-1] + b"\xff\x00 raw bytes, as joblib writes them."
    found = read(inline, write=lambda data, file: file.write(data))
    assert (found.format, found.unreadable) == ("binary", ["bytes"])


def test_a_class_that_is_pickled_by_value_is_read(read):
    class Local:
        def __init__(self):
            self.step = 3

    assert read(Local(), write=pytest.importorskip("dill").dump).numbers == {"step": "3"}


def test_both_formats_of_a_distributed_checkpoint_hold_the_same(tmp_path):
    pytest.importorskip("safetensors")
    state, found = {"ema": grid(2).bfloat16(), "count": torch.tensor(3).int(), "step": 4}, []
    for kind in SerializationFormat:
        writer = dcp.FileSystemWriter(tmp_path / kind.name, sync_files=False, serialization_format=kind)
        dcp.save(state, storage_writer=writer, no_dist=True)
        found.append(contents.of_path(str(tmp_path / kind.name / ".metadata")))
    assert found[0] == found[1]
    assert (found[0].tensors.keys(), found[0].numbers) == ({"ema", "count"}, {"step": "4"})


def test_a_shard_on_another_disk_does_not_make_the_metadata_damaged(tmp_path):
    dcp.save({"ema": grid(2)}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / "__0_0.distcp").unlink()
    found = contents.of_path(str(tmp_path / ".metadata"))
    assert (found.format, found.unreadable) == ("tensors", ["__0_0.distcp"])


def test_the_private_fields_of_a_library_are_not_state(read, monkeypatch):
    monkeypatch.setattr("torch.distributed.device_mesh.get_rank", lambda: 0)

    def mesh(cached):
        made = DeviceMesh("cpu", [0], _init_backend=False)
        made._hash = cached
        return made

    assert read(mesh(1)) == read(mesh(2))
    local = grid(2)
    spec = DTensorSpec(mesh(1), (Shard(0),), TensorMeta(local.shape, local.stride(), local.dtype))
    assert read({"w": DTensor(local, spec, requires_grad=False)}) == read({"w": local})


@pytest.mark.parametrize("dtype", [name for name in dir(torch) if name.startswith("float8_")])
def test_exactly_the_bytes_that_torch_calls_nan_or_infinity_are_seen_in_8_bits(read, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    found = read(
        {str(byte): torch.full((2,), byte, dtype=torch.uint8).view(values.dtype) for byte in range(256)}
    ).non_finite
    wide = {str(byte): value for byte, value in enumerate(values.float()) if not value.isfinite()}
    assert found == {byte: "NaN" if value.isnan() else "infinity" for byte, value in wide.items()}


@pytest.mark.parametrize(
    "dtype", [getattr(torch, name) for name in dir(torch) if re.search(r"complex\d", name)], ids=str
)
def test_a_nan_is_seen_in_either_part_of_a_complex_number(read, dtype):
    numbers = {"real": complex("nan+1j"), "imaginary": complex("1+nanj"), "finite": -1 - 1j}
    found = read({name: torch.tensor([1, number]).to(dtype) for name, number in numbers.items()}).non_finite
    assert found == {"real": "NaN", "imaginary": "NaN"}


def test_a_nan_is_seen_in_the_8_bit_floats_of_safetensors(read):
    weights = {"bad": torch.tensor([1, torch.nan]), "good": torch.tensor([1, -448.0])}
    narrow = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()}
    content = read(narrow, write=lambda value, file: file.write(safetensors.torch.save(value)))
    assert content.non_finite == {"bad": "NaN"}


def test_a_pickled_traceback_is_a_log_and_a_pickled_counter_is_state(read):
    assert (
        read("Traceback (most recent call last):\n  ...\nKeyboardInterrupt", write=pickle.dump).format
        == "other"
    )
    assert (
        read({"step": 3}, write=pickle.dump).format == read("step", 3, write=pickle.dump).format == "tensors"
    )
