"""Calls one callable of each kind, and checks that each still does what it did."""

import os
import time
from os import replace as move

import torch
import torch.distributed as dist


def save(name):
    with open(name, "w") as file:
        file.write("saved")
    move(name, name + ".done")


class Trainer:
    def fit(self):
        return "fitted"


def main():
    import shapes
    from shapes import factorial

    dist.init_process_group("gloo")
    for _ in range(2):
        save(f"state-{os.environ['RANK']}")
    time.sleep(0)
    assert Trainer().fit() == "fitted"
    assert [factorial(4), factorial(3)] == [24, 6]
    assert type(shapes.Crate.make()) is shapes.Crate
    box = shapes.Box(3)
    assert (box.grow(), box.twice(2), box.root(9)) == (4, 4, 3)
    assert shapes.Pair(1, 2).right == 2
    assert shapes.cached() == 7
    shapes.cached.cache_clear()
    torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    dist.barrier()
    dist.destroy_process_group()
    print("called all")


main()
