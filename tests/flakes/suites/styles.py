"""Correct tests, one for each way to start ranks or to end."""

import multiprocessing
import os
import pathlib
import sys
import unittest

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from ranks import launch


def meet(rank, folder):
    dist.barrier()


def test_spawned(tmp_path):
    launch(meet, tmp_path, method="spawn")


def test_after_a_group_in_pytests_process(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    launch(meet, tmp_path, method="spawn")


def by_hand(rank, folder):
    group = dist.ProcessGroupGloo(dist.FileStore(f"{folder}/store", 2), rank, 2)
    group.allreduce([torch.ones(1)]).wait()


def test_hand_built(tmp_path):
    mp.start_processes(by_hand, (tmp_path,), nprocs=2, start_method="fork")


def join(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)


def test_pool(tmp_path):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(join, [(0, tmp_path), (1, tmp_path)])


def raising(rank, folder):
    dist.barrier()
    raise ValueError("expected")


def test_expected_exception(tmp_path):
    with pytest.raises(mp.ProcessRaisedException, match=r"expected|by peer"):
        launch(raising, tmp_path)


def test_skipped(tmp_path):
    pytest.skip("needs 2 GPUs")


@pytest.mark.xfail(reason="known")
def test_xfailed(tmp_path):
    launch(raising, tmp_path)


@pytest.mark.parametrize("text", ["a b::c[1] 'é' ${x} $HOME.py"])
def test_odd_id(text, record_property):
    record_property("own", "kept")
    assert text


class Classic(unittest.TestCase):
    def test_subtests(self):
        for number in range(2):
            with self.subTest(number=number):
                if number:
                    self.skipTest("only a part")


def test_writes_to_the_current_folder(tmp_path):
    pathlib.Path("made").mkdir()
    launch(meet, tmp_path)


def test_writes_beside_itself(tmp_path):
    pathlib.Path(__file__).with_name("beside").mkdir()
    launch(meet, tmp_path)


def test_objects_to_being_observed():
    assert "FAULTLAB_LAUNCH" not in os.environ


def test_ends_pytest():
    sys.stdout.flush()
    os._exit(0)
