"""A sound DDP fine-tuning script, into which `--bug NAME` plants one mistake that others have reported.

It has gradient accumulation, batch normalization, a gradient scaler, a moving average and early stopping.
`benchmarks/planted_bugs.py` lists the bugs and their reports, and explains the comments that begin "mark:".
"""

import argparse
import itertools
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--max-steps", type=int, default=16)
parser.add_argument("--save-every", type=int, default=2)
parser.add_argument("--out", type=Path, default=Path("checkpoints"))
parser.add_argument("--bug")
args = parser.parse_args()
BUG, ACCUMULATE = args.bug, 2
PATIENCE, MIN_GAIN = 5, 0.5  # The targets are noise, so no evaluation beats the first: it stops at step 12.


class EarlyStopping:
    def __init__(self):
        self.best, self.waited = float("inf"), 0

    def on_train_start(self):
        if BUG == "patience_reset":
            self.waited = 0  # mark: patience_reset

    def update(self, loss):
        if loss < self.best - MIN_GAIN:
            self.best, self.waited = loss, 0
        else:
            self.waited += 1


dist.init_process_group("gloo", timeout=timedelta(seconds=60))
torch.manual_seed(0)
data, held_out = TensorDataset(torch.randn(48, 16), torch.randn(48, 1)), torch.randn(32, 17).split(16, dim=1)
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch_size=4, sampler=sampler, generator=torch.Generator())
network = nn.Sequential(nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
model = DistributedDataParallel(network)
average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.8))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)
stopping = EarlyStopping()


def write(state, name):
    if dist.get_rank() == 0:
        args.out.mkdir(exist_ok=True)
        torch.save(state, args.out / "partial")  # mark: save
        (args.out / "partial").replace(args.out / name)
    dist.barrier()


def to_half(moments):
    return {name: value.half() for name, value in moments.items()}  # mark: moments_saved_as_half


def save(step):
    state = {
        "step": step,
        "model": network.state_dict(),
        "average": average.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "stopping": {"best": stopping.best, "waited": stopping.waited},
    }
    if BUG != "scaler_not_saved":
        state["scaler"] = scaler.state_dict()
    if BUG == "keys_match_nothing":
        state["model"] = model.state_dict()  # mark: keys_match_nothing
    if BUG == "buffers_not_saved":
        state["model"] = dict(network.named_parameters())  # mark: buffers_not_saved
    if BUG == "moments_saved_as_half":
        state["optimizer"]["state"] = {key: to_half(one) for key, one in state["optimizer"]["state"].items()}
    write(state, f"step-{step}.pt")  # mark: save


def load():
    """Gives the step to go on from."""
    if not (found := list(args.out.glob("step-*.pt"))):
        return 0
    if BUG == "newest_by_name":
        newest = max(found)  # mark: newest_by_name
    else:
        newest = max(found, key=lambda path: int(path.stem.removeprefix("step-")))
    state = torch.load(newest)  # mark: load
    average.load_state_dict(state["average"])
    if BUG in ("keys_match_nothing", "buffers_not_saved"):
        network.load_state_dict(state["model"], strict=False)  # mark: keys_match_nothing, buffers_not_saved
    elif BUG == "resumes_from_average":
        network.load_state_dict(average.module.state_dict())  # mark: resumes_from_average
    else:
        network.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    if BUG != "scaler_not_saved":
        scaler.load_state_dict(state["scaler"])
    stopping.best, stopping.waited = state["stopping"]["best"], state["stopping"]["waited"]
    return state["step"]


def batches_after(step):
    consumed = step if BUG == "accumulation_ignored" else step * ACCUMULATE  # mark: accumulation_ignored
    first, done = divmod(consumed, len(loader))
    for epoch in itertools.count(first):
        sampler.set_epoch(epoch)
        skip = done if epoch == first or BUG == "skips_in_every_epoch" else 0  # mark: skips_in_every_epoch
        yield from itertools.islice(loader, skip, None)  # mark: skips_in_every_epoch


def train_step(batches):
    for index in range(ACCUMULATE):
        inputs, targets = next(batches)
        with model.no_sync() if index < ACCUMULATE - 1 else nullcontext():
            scaler.scale(nn.functional.mse_loss(model(inputs), targets) / ACCUMULATE).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    average.update_parameters(network)


@torch.no_grad()
def evaluate():
    """Gives rank 0's loss, as each rank has running statistics of its own until the next forward pass."""
    network.eval()
    dist.broadcast(loss := nn.functional.mse_loss(network(held_out[0]), held_out[1]), 0)
    network.train()
    return loss.item()


def fit():
    step = load()
    batches = batches_after(step)
    stopping.on_train_start()
    while step < args.max_steps and stopping.waited < PATIENCE:
        train_step(batches)
        step += 1
        if BUG != "saves_before_scheduler":
            scheduler.step()
        if step % args.save_every == 0:
            stopping.update(evaluate())
            save(step)
        if BUG == "saves_before_scheduler":
            scheduler.step()  # mark: saves_before_scheduler
    write(average.module.state_dict(), "model.pt")


fit()
dist.destroy_process_group()
