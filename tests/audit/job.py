"""A small sound job with no optimizer, and so quick to start. Its arguments switch variations on."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

HAS = set(sys.argv[1:])
FOLDER = os.environ.get("SAVE_IN", "out")
STATE = f"{FOLDER}/state.pt"
told = []


def save(state):
    if dist.get_rank() == 0:
        os.makedirs(FOLDER, exist_ok=True)
        target = STATE if "overwrites" in HAS else f"{STATE}.tmp"
        try:
            torch.save(state | {"date": time.time()}, target)
            if "removes-first" in HAS and os.path.exists(STATE):
                os.remove(STATE)
            os.replace(target, STATE)
        except (OSError, RuntimeError):
            if "hides-save-error" not in HAS:
                raise
    if "waits-for-a-file" in HAS:
        open(f"done-{state['step']}-{dist.get_rank()}", "w").close()
        while not os.path.exists(f"done-{state['step']}-{1 - dist.get_rank()}"):
            time.sleep(5)
    if "reads-too-soon" not in HAS:
        dist.barrier()
    elif dist.get_rank() == 1:
        time.sleep(0.5)
        assert torch.load(STATE)["step"] == state["step"]


def train():
    is_told = "needs-flag" not in HAS or "--resume" in HAS
    loads = os.path.exists(STATE) and is_told and "never-loads" not in HAS
    state = torch.load(STATE) if loads else {"step": 0, "weights": torch.zeros(2)}
    first, steps = state["step"], int(os.environ.get("STEPS", 4))
    group = dist.new_group() if "default-timeout" in HAS else None
    while state["step"] < steps:
        gradient = state["weights"].cos() + dist.get_rank()
        if "unseeded" in HAS:  # Fixed entropy does not reach bytes that make no seed.
            gradient += int.from_bytes(os.urandom(4), "big") / 2**32
        dist.all_reduce(gradient, group=group)
        if not gradient.isfinite().all():
            raise FloatingPointError("the gradient is not finite")
        state = {"step": state["step"] + 1, "weights": state["weights"] + gradient}
        dist.all_reduce(stop := torch.tensor(len(told)))
        if stop and "exits-0" in HAS:
            return 0
        if stop or state["step"] % int(os.environ.get("SAVE_EVERY", 2)) == 0:
            is_rewound = "rewinds" in HAS and state["step"] < steps
            save(state | {"step": state["step"] - first} if is_rewound else state)
        if stop:
            return 143
    return 0


if "no-handler" not in HAS:
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
if "broken" in HAS:
    sys.exit({}["lr"])
if "fails-once" in HAS and dist.get_rank() == 0 and not os.path.exists(os.environ["MARK"]):
    os.mkdir(os.environ["MARK"])
    sys.exit("the first run fails")
try:
    status = train()
except RuntimeError as error:
    if "typo" in HAS:
        print(error.reason)
    if "asserts" in HAS:
        raise AssertionError("a peer is gone") from None
    while "polls" in HAS:
        time.sleep(30)
    if "swallows" not in HAS:
        raise
    status = 0
dist.destroy_process_group()
sys.exit(status)
