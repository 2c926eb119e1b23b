"""The search for variables finds what the program holds, and leaves the program as it was."""

import sys
import weakref
from dataclasses import dataclass

import torch

from faultlab.training.recording import assignments, reachable, sampling


def search(groups=()):
    return {found.name: found.value for found in reachable.search(sys._getframe(1), set(), groups)}


def in_own_file(source):
    """Run `main` from the source as the user's code, and return its result."""
    names = {
        "search": search,
        "torch": torch,
        "weakref": weakref,
        "dataclass": dataclass,
        "__name__": "__main__",
    }
    exec(compile(source, "<stdin>", "exec"), names)
    return names["main"]()


def test_slots_are_read_and_hyperparameters_keep_their_names():
    found = in_own_file("""
class State:
    __slots__ = ("best", "unset")
def main():
    state, group = State(), {"lr": 0.1}
    state.best = 3
    return search([group])
""")
    assert (found["main:state.best"], found["param_groups.0.lr"]) == (3, 0.1)


def test_a_deleted_tensor_is_freed_and_a_dict_of_the_variables_is_kept():
    assert in_own_file("""
def deleting():
    tensor = torch.ones(2)
    watcher = weakref.ref(tensor)
    search()
    del tensor
    return watcher()
def holding(rate=0.1):
    config = vars()
    search()
    return config["rate"]
def main():
    return deleting(), holding()
""") == (None, 0.1)


def test_a_tensor_is_sampled_alike_in_any_layout_and_is_never_copied_whole():
    tensor = torch.arange(3000.0).reshape(50, 60).T
    assert sampling.sample(tensor)().tolist() == sampling.sample(tensor.contiguous())().tolist()
    assert sampling.sample(torch.ones(2).expand(2**50, 2))().size == 256


def test_a_source_file_that_is_too_deep_to_walk_gives_no_kinds(tmp_path):
    (tmp_path / "deep.py").write_text("a = f(" + " + ".join(["b"] * 900) + ")")
    assert assignments.kinds_in(str(tmp_path / "deep.py")) == {}
