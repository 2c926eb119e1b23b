"""What faultlab holds between runs does not grow with their number. The tests count; none is timed."""

import contextlib
import gc
import os
from collections import Counter

import psutil
import pytest

import faultlab
from faultlab.harness.processes import process_tree


@pytest.fixture
def own_pool(monkeypatch):
    """Keep these trees apart from those of other tests, whose warm parents are costly to start again."""
    monkeypatch.setattr(process_tree, "_idle", [])
    yield
    process_tree.close_idle()


def keepers_for(*kinds):
    """Return the keepers that runs of these kinds get, if all of them go on at once."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(process_tree.borrowed(kind)).pid for kind in kinds]


def test_a_rare_kind_of_run_keeps_to_one_keeper(own_pool):
    usual = keepers_for("usual", "usual")
    rare = {keepers_for("usual", "rare")[1], keepers_for("rare", "usual")[0], keepers_for("rare")[0]}
    assert len(rare) == 1
    assert rare.isdisjoint(usual)
    assert set(keepers_for("usual", "usual")) == set(usual)


@pytest.mark.parametrize(("at_once", "most"), [(1, 1), (2, 3)])
def test_many_kinds_of_run_share_a_few_keepers(own_pool, at_once, most):
    keepers = {pid for kind in range(10) for pid in keepers_for(*[kind] * at_once)}
    assert len(keepers) == most


def holdings():
    """Count faultlab's objects by class, and the processes, descriptors and files of the idle trees."""
    for tree in process_tree._idle:
        # Until its next launch, a clock keeps its last sample, which has as many threads as were left then.
        tree.set_clock(virtual=False)
    gc.collect()
    kinds = (type(item) for item in gc.get_objects())
    counts = Counter(kind for kind in kinds if str(kind.__module__).startswith("faultlab."))
    keepers = [psutil.Process(tree.pid) for tree in process_tree._idle]
    below = [process for keeper in keepers for process in keeper.children(recursive=True)]
    counts["processes"] = len(keepers) + len(below)
    counts["descriptors"] = sum(process.num_fds() for process in (psutil.Process(), *keepers, *below))
    counts["files"] = sum(len(os.listdir(tree.folder)) for tree in process_tree._idle)
    return counts


@pytest.mark.slow
def test_later_runs_add_nothing(tmp_path):
    def run_each_kind():
        for keys in {}, {"faults": [{"do": "kill", "rank": 1, "at": "exit"}]}, {"clock": "virtual"}:
            faultlab.run(lambda: None, out=tmp_path, check=False, **keys)

    for _ in range(2):
        run_each_kind()
    before = holdings()
    for _ in range(3):
        run_each_kind()
    assert dict(holdings() - before) == {}
