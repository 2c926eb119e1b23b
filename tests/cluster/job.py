"""A trainer that is sound on any cluster. Its arguments switch on mistakes, and other ways to be right."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

HAS, STATE, told = set(sys.argv[1:]), "out/state.pt", []


def read():
    if "lists-own-folder" in HAS:
        os.makedirs("out", exist_ok=True)
        return torch.load(STATE) if "state.pt" in os.listdir("out") else None
    if "lists-first" in HAS:
        os.listdir(".")
        os.listdir("out") if os.path.isdir("out") else None
    return torch.load(STATE) if os.path.exists(STATE) else None


def newest(rank):
    if "own-files" in HAS:  # Each rank has a file of its own, and rank 0 says at which step the job is.
        dist.broadcast_object_list(step := [(state := read()) and state["step"]])
        assert state or not step[0] or "checks-own-file" not in HAS, "this rank's file is missing"
        return state or (step[0] and {"step": step[0]})
    if HAS & {"each-looks", "lists-first", "lists-own-folder", "retries"}:
        return read()
    dist.broadcast_object_list(box := [read() if rank == 0 else None])
    return box[0]


def save(rank, state):
    is_local_first = os.environ.get("LOCAL_RANK") == "0"
    writers = {"each-node-writes": is_local_first, "each-node-renames": is_local_first, "takes-turns": True}
    writers["own-files"] = True
    for turn in range(dist.get_world_size()) if "takes-turns" in HAS else [rank]:
        if turn == rank and next((writers[name] for name in HAS & writers.keys()), rank == 0):
            os.makedirs("out", exist_ok=True)
            path = STATE if "each-node-writes" in HAS else f"out/next-{rank * ('takes-turns' not in HAS)}.pt"
            torch.save(state, path)
            os.replace(path, STATE)
        dist.barrier()


def train(rank, world):
    assert "two-per-node" not in HAS or os.environ["LOCAL_WORLD_SIZE"] == "2", "a node needs two ranks"
    signal.signal(signal.SIGUSR1 if "usr1" in HAS else signal.SIGTERM, lambda *_: told.append(True))
    world = 2 if "fixed-world" in HAS else world
    dist.init_process_group("gloo", rank=rank, world_size=world, timeout=timedelta(seconds=120))
    torch.manual_seed(0)
    data, model = torch.randn(96, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    optimizer, done = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), 0
    if state := newest(rank):
        if "model" in state:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    share = int(os.environ["LOCAL_RANK"]) if "local-samples" in HAS else rank
    for step in range(done + 1, 9):
        optimizer.zero_grad()
        model(data[step * 8 : step * 8 + 8][share::world]).square().mean().backward()
        optimizer.step()
        dist.all_reduce(stop := torch.tensor(len(told)))
        if stop and "typo" in HAS:
            print(optimizer.steps)
        if stop or step % 3 == 0 or step == 8:
            save(rank, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
        if stop and "requeues" in HAS and rank == 0:
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
        if stop and "only-saves" not in HAS:
            sys.exit(0 if "exits-0" in HAS else 143)
        del told[: int(stop)]
    while "retries" in HAS and not read():
        time.sleep(5)
    assert newest(rank)["step"] == 8
    dist.destroy_process_group()


def main(rank, world):
    try:
        train(rank, world)
    except RuntimeError as error:
        if "crash-file" in HAS:
            os.makedirs("crashes", exist_ok=True) if rank == 0 else None
            with open(f"crashes/{rank}", "w") as file:
                file.write(str(error))
        raise


if __name__ == "__main__" and "spawn" in HAS:
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    ranks = torch.multiprocessing.spawn(main, (2,), nprocs=2, join=False)
    if "forwards" in HAS:
        signal.signal(signal.SIGTERM, lambda number, _: [os.kill(pid, number) for pid in ranks.pids()])
    while not ranks.join(grace_period=20):
        pass
elif __name__ == "__main__" and "SLURM_PROCID" in os.environ and "RANK" not in os.environ:
    main(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]))
elif __name__ == "__main__":
    main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
