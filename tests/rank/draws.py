"""Draws from every source of entropy, and records what each gave."""
# ruff: noqa: E402

import random

EARLY = random.random()
random.seed(7)  # This comes before torch is imported, and so before the process is observed.

import datetime
import multiprocessing
import os
import secrets
import sys
import tempfile
import threading
import time
import uuid

import numpy as np
import torch
import torch.distributed as dist

import faultlab


def seeded(seed):
    return seed


def draws():
    return {
        "time": seeded(time.time()),
        "pid": seeded(os.getpid() * 10**6 + datetime.datetime.now().microsecond),
        "secrets": seeded(secrets.randbits(48)),
        "urandom": seeded(int.from_bytes(os.urandom(6), "big")),
        "uuid": seeded(uuid.uuid4().int % 2**60),
        "Random": random.Random().random(),
        "SystemRandom": random.SystemRandom().random(),
        "default_rng": np.random.default_rng().random(),
        "Generator.seed": torch.Generator().seed(),
    }


def in_child(queue, method):
    inherited = {"numpy": np.random.rand(), "torch": torch.rand(1).item()} if method == "spawn" else {}
    queue.put(draws() | inherited | {"random": random.Random().random() if inherited else random.random()})


def main():
    dist.init_process_group("gloo")
    fixed = draws() | {"early": EARLY, "numpy": np.random.rand(), "torch": torch.rand(1).item()}
    faultlab.record("own", [random.random(), torch.Generator().initial_seed()])
    random.seed()
    np.random.seed()
    fixed |= {"seed()": random.random(), "numpy.seed()": np.random.rand(), "torch.seed()": torch.seed()}

    def in_thread(number):
        fixed[f"thread {number}"] = random.Random().random()

    threads = [threading.Thread(target=in_thread, args=(number,)) for number in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for method in sys.argv[1:]:
        context = multiprocessing.get_context(method)
        child = context.Process(target=in_child, args=(queue := context.SimpleQueue(), method))
        child.start()
        fixed |= {f"{method} {name}": value for name, value in queue.get().items()}
        child.join()
    faultlab.record("fixed", fixed)
    with tempfile.NamedTemporaryFile() as file:
        names = [os.path.basename(file.name), uuid.uuid4().hex, secrets.token_hex(4), os.urandom(32).hex()]
    password = "".join(secrets.choice("abcdefgh") for _ in range(20))
    numbers = [secrets.randbits(48), os.getpid(), time.time(), str(datetime.datetime.now())]
    faultlab.record("real", [*names, password, *numbers])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
