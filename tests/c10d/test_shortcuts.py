"""Each shortcut in recording gives what the plain way gives, and leaves the program as it was."""

import numpy
import pytest
import torch
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from faultlab.c10d.taps import rendezvous
from faultlab.training.recording import digests, rows, sampling, sketches


@pytest.mark.parametrize("read", [digests.of_tensor, sketches.of_tensor, sampling.sample, rows.Reading])
def test_a_tensor_that_was_read_can_still_be_resized(read):
    tensor = torch.ones(2, 2)
    read(tensor)
    assert tensor.resize_(100).numel() == 100


@pytest.mark.parametrize("tensor", [torch.arange(12.0).reshape(3, 4)[1:], torch.tensor(3), torch.ones(0, 2)])
def test_the_bytes_of_a_tensor_are_those_of_its_array(tensor):
    assert digests.bytes_of(tensor).tobytes() == tensor.numpy().tobytes()


@pytest.mark.parametrize("count", [1, 256, 257, 511, 512, 3000])
def test_a_sample_is_evenly_spaced_and_has_the_sketch_of_its_values(count):
    tensor = torch.arange(float(count), dtype=torch.float64)
    expected = tensor[:: (count // 256) | 1][:256]
    sample = sampling.sample(tensor.reshape(1, -1))()
    assert sample.tolist() == expected.tolist()
    sampling.sketch([sample]).clear()
    assert sampling.sketch([sample]) == sketches.of_tensor(expected)


def test_the_state_of_a_mersenne_twister_is_its_key_and_position():
    generator = numpy.random.MT19937(1)
    generator.random_raw(5)
    state = generator.state["state"]
    assert numpy.frombuffer(digests.numpy_state(generator), "u4").tolist() == [*state["key"], state["pos"]]


@pytest.mark.parametrize("kind", [numpy.random.MT19937, numpy.random.PCG64, numpy.random.SFC64])
def test_the_state_of_a_generator_changes_only_with_a_draw(kind):
    generator = kind(1)
    assert digests.numpy_state(generator) == digests.numpy_state(kind(1))
    generator.random_raw()
    assert digests.numpy_state(generator) != digests.numpy_state(kind(1))


@pytest.mark.parametrize("depth", [(), (1,), (10_000,)])
def test_the_rendezvous_logs_the_same_method(depth):
    def record(name_of):
        return name_of(*depth)

    assert record(rendezvous.method_name) == record(dynamic_rendezvous.get_method_name)
