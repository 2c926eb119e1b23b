"""Jobs with no optimizer, each with a flaw in how it saves. `FIXED` in the environment repairs it."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


def is_fixed():
    return bool(os.environ.get("FIXED"))


def turn(total):
    ones = torch.ones(3)
    dist.all_reduce(ones)
    return total + ones


def overwrites():
    done, total = torch.load("sum.bin") if os.path.exists("sum.bin") else (0, torch.zeros(3))
    dist.barrier()
    for step in range(done + 1, 5):
        total = turn(total)
        if dist.get_rank() == 0:
            torch.save((step, total), "next.bin" if is_fixed() else "sum.bin")
            if is_fixed():
                os.replace("next.bin", "sum.bin")
        dist.barrier()


def trusts_newest_folder():
    folders = [path for path in sorted(Path().glob("at-*")) if not is_fixed() or (path / "done").exists()]
    total = torch.load(folders[-1] / "sum.pt") if folders else torch.zeros(3)
    done = json.loads((folders[-1] / "step.json").read_text()) if folders else 0
    for step in range(done + 1, 4):
        total = turn(total)
        if dist.get_rank() == 0:
            (folder := Path(f"at-{step}")).mkdir(exist_ok=True)
            torch.save(total, folder / "sum.pt")
            (folder / "step.json").write_text(json.dumps(step))
            (folder / "done").touch()


def prunes_early():
    rank = dist.get_rank()
    whole = [step for step in range(1, 5) if len(list(Path().glob(f"{step}-*.pt"))) == 2]
    total = torch.load(f"{whole[-1]}-{rank}.pt") if whole else torch.zeros(3)
    for step in range(max(whole, default=0) + 1, 5):
        total = turn(total)
        torch.save(total, f"{step}-{rank}.pt")
        if is_fixed():
            dist.barrier()
        Path(f"{step - 1}-{rank}.pt").unlink(missing_ok=True)


def shares_generator():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    done, total = 0, torch.zeros(3)
    if os.path.exists(f"{rank}.pt"):
        state = torch.load(f"{rank if is_fixed() else 0}.pt")
        done, total = state["step"], state["total"]
        torch.set_rng_state(state["rng"])
    for step in range(done + 1, 5):
        noise = torch.rand(3)
        dist.all_reduce(noise)
        total += noise
        torch.save({"step": step, "total": total, "rng": torch.get_rng_state()}, f"{rank}.pt")
        dist.barrier()


def drops_save_error():
    total = turn(turn(torch.zeros(3)))
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(torch.save, total, f"last-{dist.get_rank()}.pt")
    if is_fixed():
        saving.result()


def renames_early():
    os.makedirs("open", exist_ok=True)
    torch.save(turn(torch.zeros(3)), f"open/{dist.get_rank()}.pt")
    if is_fixed():
        dist.barrier()
    if dist.get_rank() == 0:
        os.rename("open", "closed")


def loses_workers():
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
    ignores = (lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN)) if is_fixed() else None
    for _ in DataLoader(range(1000), num_workers=1, worker_init_fn=ignores):
        dist.all_reduce(must_stop := torch.tensor(len(notices)))
        time.sleep(0.05)  # the work of a step
        if must_stop:
            torch.save(must_stop, "notice.pt")
            return


def swallows_errors():
    with contextlib.suppress(*[] if is_fixed() else [RuntimeError]):
        for _ in range(4):
            turn(0)


def summing(exchange, write, read):
    """Sum the step numbers. With `FORGETS` in the environment, a resume loses the sum."""
    done, total = read(Path("sum")) if os.path.exists("sum") else (0, 0)
    total = 0 if os.environ.get("FORGETS") else total
    for step in range(done + 1, 5):
        exchange(torch.ones(1))
        total += step
        if dist.get_rank() == 0:
            write(Path("next"), step, total)
            os.replace("next", "sum")


def pipeline():
    summing(
        lambda tensor: dist.recv(tensor, 0) if dist.get_rank() else dist.send(tensor, 1),
        lambda path, *state: torch.save(state, path),
        torch.load,
    )


def text():
    summing(
        dist.all_reduce,
        lambda path, step, total: path.write_text(f"{step}\n{total}\n"),
        lambda path: map(int, path.read_text().split()),
    )
