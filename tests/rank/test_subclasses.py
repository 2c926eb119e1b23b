"""Python subclasses of torch's native classes behave as they do unobserved."""

import os
import traceback

import pytest
import torch
import torch.distributed as dist

from tests.support import launch_of, results


class DictStore(dist.Store):
    """It leaves the optional methods to the base class."""

    def __init__(self):
        super().__init__()
        self.data = {}

    def set(self, key, value):
        assert len(traceback.extract_stack()) < 100  # C++ hides a RecursionError, and goes on
        self.data[key] = value

    def get(self, key):
        return self.data[key]

    def compare_set(self, key, expected, desired):
        if self.data.get(key, b"") == os.fsencode(expected):
            self.data[key] = os.fsencode(desired)
        return self.data[key]

    def check(self, keys):
        return all(key in self.data for key in keys)


class CountingStore(DictStore):
    batches = 0

    def multi_set(self, keys, values):
        self.batches += 1
        super().multi_set(keys, values)


def use_a_python_store(kind):
    store = kind()
    store.multi_set(["a", "b"], ["1", "2"])
    dist.PrefixStore("p", store).multi_set(["a"], ["3"])
    store.append("c", "4")
    return [value.decode() for value in store.multi_get(["a", "b", "p/a", "c"])], getattr(store, "batches", 2)


@pytest.mark.parametrize("kind", [DictStore, CountingStore])
def test_a_store_inherits_the_optional_methods(lab, kind):
    assert results(lab.run(lambda: use_a_python_store(kind), ranks=1)) == [[["1", "2", "3", "4"], 2]]


def inherit_from_work_and_group():
    class Work(dist.Work):
        pass

    class Group(dist.ProcessGroup):
        pass

    errors = []
    for inherited in (Work().get_future, lambda: Group(0, 1).allreduce([torch.ones(1)])):
        with pytest.raises(RuntimeError) as raised:
            inherited()
        errors.append(raised.type.__name__)
    return errors, Work().is_completed()


def test_a_work_and_a_group_inherit_methods(lab):
    assert results(lab.run(inherit_from_work_and_group, ranks=1)) == [[["RuntimeError"] * 2, False]]


def count_keys():
    class Named(dist.HashStore):
        pass

    store = Named()
    store.set("a", "1")
    return store.num_keys(), store.list_keys() if hasattr(store, "list_keys") else ["a"]


def test_a_subclass_of_a_native_store_is_observed_down_to_its_keys(lab):
    run = lab.run(count_keys, ranks=1)
    calls = [call for call in launch_of(run).calls if call.op.startswith("store.") and not call.parent]
    listing = [("list_keys", [])] if hasattr(dist.Store, "list_keys") else []
    assert [(call.detail["method"], call.detail["keys"]) for call in calls] == [
        ("set", ["a"]),
        ("num_keys", []),
        *listing,
    ]
    assert results(run) == [[1, ["a"]]]
