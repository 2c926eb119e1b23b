"""A sound DDP trainer, into which `--bug NAME` plants one mistake.

It has dropout, a scheduler, a sampler, a guard against NaN, rotating checkpoints and a SIGTERM handler. Only
rank 0 uses the disk, and the global batch is fixed, so it runs on any storage and resumes at any world size.
`benchmarks/planted_bugs.py` lists the bugs, and explains the comments that begin "mark:".
"""

import argparse
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--save-every", type=int, default=2)
parser.add_argument("--out", type=Path, default=Path("checkpoints"))
parser.add_argument("--bug")
args = parser.parse_args()
BUG, KEEP, GLOBAL_BATCH, TIMEOUT = args.bug, 2, 8, timedelta(seconds=60)


class Trainer:
    def __init__(self):
        self.rank, self.step, self.told_to_stop = dist.get_rank(), 0, False
        self.world, local_rank = dist.get_world_size(), int(os.environ["LOCAL_RANK"])
        self.is_main = (local_rank if BUG == "every_node_saves" else self.rank) == 0  # mark: every_node_saves
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(40, 16), torch.randn(40, 1))
        share = local_rank if BUG == "samples_by_local_rank" else self.rank  # mark: samples_by_local_rank
        self.sampler = DistributedSampler(data, rank=share, seed=1)  # mark: samples_by_local_rank
        size = 4 if BUG == "position_in_steps" else GLOBAL_BATCH // self.world
        self.loader = DataLoader(data, batch_size=size, sampler=self.sampler, generator=torch.Generator())
        network = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))
        self.model = DistributedDataParallel(network)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=3, gamma=0.5)
        timeout = None if BUG == "group_without_timeout" else TIMEOUT
        self.metrics_group = dist.new_group(timeout=timeout)  # mark: group_without_timeout
        torch.manual_seed(100 + self.rank)
        signal.signal(signal.SIGTERM, self.on_sigterm)
        if BUG == "typo_on_sigusr1":
            signal.signal(signal.SIGUSR1, self.on_sigusr1)

    def on_sigusr1(self, *_):
        print(f"asked for a checkpoint at step {self.steps}")  # mark: typo_on_sigusr1

    def on_sigterm(self, *_):  # mark: saves_inside_handler
        self.told_to_stop = True
        if BUG == "saves_inside_handler":
            self.save()  # mark: saves_inside_handler
            sys.exit(143)

    def checkpoints(self):
        found = list(args.out.glob("step-*"))  # mark: each_rank_looks
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def prune(self, keep):
        for old in self.checkpoints()[: -keep or None]:
            shutil.rmtree(old)  # mark: prunes_before_saving

    def save(self):
        final = args.out / f"step-{self.step}"
        staging = final if BUG == "saves_in_place" else args.out / "staging"  # mark: saves_in_place
        if BUG == "checks_after_barrier" and final.exists():  # mark: checks_after_barrier
            print(f"replacing {final}")
        dist.all_gather_object(generators := [None] * self.world, torch.get_rng_state())
        if self.rank == 0:
            if BUG == "prunes_before_saving":
                self.prune(0)  # mark: prunes_before_saving
            if BUG != "stale_staging_folder":
                shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)  # mark: saves_in_place, stale_staging_folder
        dist.barrier()
        for rank, generator in enumerate(generators):
            if self.rank == (rank if BUG == "renames_before_peers_finish" else 0):
                torch.save(generator, staging / f"rng-{rank}.pt")  # mark: save, saves_in_place
        if self.is_main:
            self.write(staging / "state.pt")
        if BUG != "renames_before_peers_finish":
            dist.barrier()
        if self.rank == 0:
            staging.rename(final)  # mark: renames_before_peers_finish
            if BUG == "marker_in_temporary_folder":
                Path(tempfile.gettempdir(), "has-saved").touch()  # mark: marker_in_temporary_folder
            self.prune(KEEP)
        dist.barrier()
        if BUG == "checks_after_barrier" and not final.exists():  # mark: checks_after_barrier
            raise RuntimeError(f"{final} was not saved")

    def write(self, path):
        state = {
            "step": self.step - (BUG == "step_off_by_one"),  # mark: step_off_by_one
            "world": self.world,
            "model": self.model.module.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
        }
        try:
            torch.save(state, path)  # mark: save, saves_in_place, every_node_saves
        except (OSError, RuntimeError) as error:  # mark: save_error_only_logged
            if BUG != "save_error_only_logged":
                raise
            print("could not save:", error)  # mark: save_error_only_logged

    def read(self):
        marker = Path(tempfile.gettempdir(), "has-saved")
        if BUG == "marker_in_temporary_folder" and not marker.exists():  # mark: marker_in_temporary_folder
            return None
        if not (found := self.checkpoints()):
            return None
        state = torch.load(found[-1] / "state.pt")  # mark: load, generator_for_each_rank
        paths = (found[-1] / f"rng-{rank}.pt" for rank in range(state["world"]))
        return state | {"generators": [torch.load(path) for path in paths]}  # mark: load

    def load(self):
        box = [self.read() if self.rank == 0 or BUG == "each_rank_looks" else None]  # mark: each_rank_looks
        if BUG != "each_rank_looks":
            dist.broadcast_object_list(box)
        if not (state := box[0]):
            return
        self.step = state["step"]
        self.model.module.load_state_dict(state["model"])
        is_left_out = BUG == "optimizer_tied_to_size" and state["world"] != self.world
        is_left_out |= BUG == "optimizer_not_loaded" or (BUG == "optimizer_on_rank_0_only" and self.rank > 0)
        if not is_left_out:  # mark: optimizer_tied_to_size
            self.optimizer.load_state_dict(state["optimizer"])  # mark: optimizer_on_rank_0_only
        if BUG != "scheduler_not_loaded":
            self.scheduler.load_state_dict(state["scheduler"])
        has_generator = self.rank < state["world"] or BUG == "generator_for_each_rank"
        if BUG != "rng_not_loaded" and has_generator:
            owner = 0 if BUG == "rng_of_rank_0" else self.rank  # mark: rng_of_rank_0
            torch.set_rng_state(state["generators"][owner])  # mark: rng_of_rank_0, generator_for_each_rank

    def batches(self):
        first, done = divmod(self.step, len(self.loader))
        for epoch in itertools.count(0 if BUG == "epoch_forgotten" else first):  # mark: epoch_forgotten
            self.sampler.set_epoch(epoch)  # mark: epoch_forgotten
            skip = 0 if BUG == "epoch_starts_over" else done  # mark: epoch_starts_over
            yield from itertools.islice(self.loader, skip, None)  # mark: epoch_starts_over
            done = 0

    def train_step(self, inputs, targets):
        self.optimizer.zero_grad()
        model = self.model.module if BUG == "bypasses_ddp" else self.model  # mark: bypasses_ddp
        loss = nn.functional.mse_loss(model(inputs), targets)  # mark: bypasses_ddp
        if BUG == "skips_nan_alone" and not loss.isfinite():  # mark: skips_nan_alone
            return  # mark: skips_nan_alone
        loss.backward()
        if BUG == "rate_from_local_loss":
            self.optimizer.param_groups[0]["lr"] *= 0.9 if loss > 1 else 1.0  # mark: rate_from_local_loss
        if nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            self.optimizer.step()
        self.scheduler.step()
        dist.all_reduce(total := loss.detach().clone(), group=self.metrics_group)
        if self.rank == 0:
            with open("train.log", "a") as log:
                print(time.time(), self.step, total.item(), file=log)

    def must_stop(self):
        if BUG == "stops_without_agreement":
            return self.told_to_stop  # mark: stops_without_agreement
        dist.all_reduce(told := torch.tensor(int(self.told_to_stop)))
        return bool(told)

    def fit(self):
        """Gives the exit status."""
        self.load()
        for batch in itertools.islice(self.batches(), args.steps - self.step):
            self.train_step(*batch)
            self.step += 1
            stopping = self.must_stop()
            if stopping and BUG == "exits_0_on_sigterm":
                return 0  # mark: exits_0_on_sigterm
            if stopping and BUG == "slow_upload_first":
                time.sleep(45)  # mark: slow_upload_first
            if stopping or self.step % args.save_every == 0 or self.step == args.steps:
                self.save()
            if stopping:
                return 143
        return 0


def main():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    monitor = None
    if BUG == "leaves_its_monitor":
        monitor = subprocess.Popen(["sleep", "1000"], start_new_session=True)  # mark: leaves_its_monitor
    try:
        trainer = Trainer()
        status = trainer.fit()
    except Exception as error:  # mark: swallows_errors
        if BUG == "handler_has_a_typo":
            print(f"failed at step {trainer.global_step}")  # mark: handler_has_a_typo
        if BUG == "crash_folder_of_rank_0":
            if dist.get_rank() == 0:
                os.makedirs("crashes", exist_ok=True)
            Path("crashes", str(dist.get_rank())).write_text(repr(error))  # mark: crash_folder_of_rank_0
        if BUG == "waits_for_a_replacement":
            while not os.path.exists("replacement-ready"):  # mark: waits_for_a_replacement
                time.sleep(10)  # mark: waits_for_a_replacement
        if BUG != "swallows_errors":
            raise
        print("training failed:", error)
        status = 0  # mark: swallows_errors
    if monitor:
        monitor.terminate()
        monitor.wait()
    dist.destroy_process_group()
    return status


sys.exit(main())
