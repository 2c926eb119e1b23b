"""A job that resumes only from what it is told. Its first argument lists its options, layout and bugs."""

import argparse
import glob
import os
import sys
import time

import torch
import torch.distributed as dist

HAS = sys.argv[1].removeprefix("has=").split(",")
parser = argparse.ArgumentParser()
parser.add_argument("--output", default="")
for word in HAS:
    if word.startswith("--"):
        name, _, kind = word.partition(":")
        keys = {"flag": {"action": "store_true"}, "int": {"type": int, "default": -1}}
        parser.add_argument(name, **keys.get(kind, {}))
args = {
    name: value
    for name, value in vars(parser.parse_args(sys.argv[2:])).items()
    if value not in (None, False, -1)
}

dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
sgd, done = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), 0
names = [f"runs/{time.time_ns()}" if "dated" in HAS else "out"]
dist.broadcast_object_list(names)
out = args.get("output") or (f"runs/{args['run_name']}" if "run_name" in args else names[0])
if "refuses" in HAS and os.path.exists(out) and "exist_ok" not in args:
    sys.exit(f"{out} exists")
dist.barrier()
os.makedirs(out, exist_ok=True)


def path_at(step):
    return f"{out}/last.pt" if "one-file" in HAS else f"{out}/step_{step}{'' if 'folders' in HAS else '.pt'}"


def write(value, path):
    torch.save(value, path if "in-place" in HAS else f"{out}/partial")
    if "in-place" not in HAS:
        os.replace(f"{out}/partial", path)


def save(step):
    state = {"net": net.state_dict(), "sgd": sgd.state_dict(), "step": step}
    if "folders" in HAS:
        os.makedirs(path_at(step), exist_ok=True)
        for name, value in state.items():
            write({name: value}, f"{path_at(step)}/{name}.pt")
    else:
        write(state, path_at(step))
    if "exports" in HAS:
        torch.save(net.state_dict(), f"{out}/model.tmp")
        os.replace(f"{out}/model.tmp", f"{out}/model.pt")


def load(path):
    files = [f"{path}/{name}.pt" for name in ("net", "sgd", "step")] if "folders" in HAS else [path]
    return {name: value for file in files for name, value in torch.load(file).items()}


source = args.get("resume") or args.get("carry_on") or args.get("ckpt")
if "resume_step" in args:
    source = path_at(args["resume_step"])
elif source is True or "by-itself" in HAS:
    source = max(glob.glob(path_at("*")), default=None)
if weights := args.get("init_from") or args.get("checkpoint") or args.get("eval"):
    net.load_state_dict(load(weights)["net"])
if "pretrained" in args:
    net.load_state_dict(torch.load(args["pretrained"]))
if source and os.path.isdir(source) and "folders" not in HAS:
    source = max(glob.glob(f"{source}/step_*"))
if source:
    state = load(source)
    net.load_state_dict(state["model" if "typo" in HAS else "net"])
    if "forgets-optimizer" not in HAS or "load_optimizer" in args:
        sgd.load_state_dict(state["sgd"])
    if "forgets-step" not in HAS:
        done = state["step"]
for step in range(done + 1, 1 if "eval" in args else 8 if "meets-in-save" in HAS else 7):
    sgd.zero_grad()
    net(torch.full((1, 4), float(step))).sum().backward()
    sgd.step()
    if step % 2 == 0 and "meets-in-save" in HAS:  # A rank that loses its peer here leaves half a file.
        with open(path_at(step) if dist.get_rank() == 0 else os.devnull, "wb") as file:
            file.write(b"PK\3\4")
            file.seek(0)
            dist.barrier()
            torch.save({"net": net.state_dict(), "sgd": sgd.state_dict(), "step": step}, file)
    elif step % 2 == 0:
        if dist.get_rank() == 0:
            save(step)
        dist.barrier()
dist.destroy_process_group()
