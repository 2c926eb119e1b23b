"""The virtual clock under real gloo, with nothing of faultlab in the ranks."""

import re
import textwrap

import pytest

from tests.harness.clock.driving import drive

pytestmark = pytest.mark.slow

RANKS = """
import torch, torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
def main(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
{}
for rank in range(3):
    if os.fork() == 0:
        main(rank)
        os._exit(0)
assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
"""


def in_three_ranks(folder, body):
    return drive(folder, RANKS.format(textwrap.indent(textwrap.dedent(body), "    ")))


def test_the_default_timeout_comes_after_half_an_hour(tmp_path):
    body = """
        began = time.monotonic()
        if rank == 1:
            return time.sleep(5000)
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError as error:
            os.write(1, f"after {time.monotonic() - began} s: {error}\\n".encode())
    """
    output = in_three_ranks(tmp_path, body).output
    assert "Timed out waiting 1800000ms" in output
    assert list(map(float, re.findall(r"after (\S+) s:", output))) == pytest.approx([1800, 1800], abs=20)


def test_no_timer_fires_while_groups_come_and_go(tmp_path):
    """Destroying a group waits for a turn of gloo's loop, while every thread is asleep."""
    body = """
        threading.Thread(target=lambda: (time.sleep(600), os._exit(1)), daemon=True).start()
        for _ in range(30):
            group = dist.new_group()
            dist.all_reduce(torch.ones(100_000), group=group)
            dist.destroy_process_group(group)
            del group
    """
    assert in_three_ranks(tmp_path, body).skipped_s < 60
