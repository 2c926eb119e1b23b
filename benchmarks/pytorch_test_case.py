"""The workload in PyTorch's own MultiProcessTestCase. Prints the seconds that the test took, last."""

import time
import unittest

import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase

from benchmarks.workload import RANKS, TIMEOUT, reduce_five_times


class Workload(MultiProcessTestCase):
    world_size = RANKS

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_one_rank_is_killed(self):
        store = dist.FileStore(self.file_name, RANKS)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=RANKS, timeout=TIMEOUT)
        reduce_five_times(kills_itself=True)


if __name__ == "__main__":
    started = time.perf_counter()
    result = unittest.TestResult()
    unittest.TestSuite([Workload("test_one_rank_is_killed")]).run(result)
    assert "by peer" in "".join(text for _, text in result.errors + result.failures), result
    print(time.perf_counter() - started)
