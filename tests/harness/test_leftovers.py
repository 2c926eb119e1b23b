"""Reading what a launch has left on disk."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch.distributed as dist

from faultlab.harness.leftovers import dump_state, is_released


def test_a_file_store_counts_as_released_only_once_all_its_ranks_have(tmp_path):
    """Stores that are told of a third rank keep their file, as those that race each other do."""
    path = str(tmp_path / "store")
    stores = [dist.FileStore(path, 3) for _ in range(2)]
    stores[0].set("key", "value")
    stores.pop()
    assert not is_released(path, 2)
    stores.pop()
    assert (is_released(path, 2), is_released(path, 3)) == (True, False)


@pytest.mark.parametrize("encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()])
def test_a_dump_is_whole_torn_or_missing(tmp_path, encode):
    path, whole = tmp_path / "dump", encode({"entries": [1, 2]})
    states = [dump_state(str(path))]
    for data in (whole, whole[:-1], b"", encode({"other": 1})):
        path.write_bytes(data)
        states.append(dump_state(str(path)))
    assert states == ["missing", "whole", "torn", "torn", "torn"]


def test_a_dump_counts_only_for_the_launch_that_wrote_it(lab):
    def dump_once():
        if not os.path.exists("dump"):
            Path("dump").write_text('{"entries": []}')

    expect = {"ranks": {0: {"dump": "dump"}}}
    [finding] = lab.run(dump_once, ranks=1, expect=expect, then=[{"expect": expect}], check=False).findings
    assert (finding.launch, "from before this launch" in finding.message) == (2, True)
